"""Arguments in, text out. Nothing heavy is imported until a command needs it."""

import io
import sys


def main() -> None:
    from adapter_hub.cli.app import app
    from adapter_hub.cli.output import REFUSED, UNREACHABLE, errors
    from adapter_hub.errors import HubError

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model can write what the terminal cannot encode
    try:
        app(prog_name="adapter-hub")
    except HubError as error:
        errors.print(f"error: {error}", style="red", soft_wrap=True)
        sys.exit(UNREACHABLE if error.code == "unreachable" else REFUSED)
    except OSError as error:
        errors.print(f"error: {error}", style="red", soft_wrap=True)
        sys.exit(REFUSED)
