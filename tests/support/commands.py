"""The command, run in this process against a hub: a subprocess costs far more than the command does."""

from typer.testing import CliRunner

from adapter_hub.cli.app import app


def command(hub, *arguments, expect=0):
    """Raises the HubError that `main` would print."""
    result = CliRunner().invoke(app, [*map(str, arguments), "--url", hub.url], catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return result
