"""Arguments in, text out. Nothing heavy is imported until a command needs it."""

import sys


def main() -> None:
    from adapter_hub.cli.app import app
    from adapter_hub.cli.output import REFUSED, UNREACHABLE, errors
    from adapter_hub.errors import HubError

    try:
        app(prog_name="adapter-hub")
    except HubError as error:
        errors.print(f"error: {error}", style="red", soft_wrap=True)
        sys.exit(UNREACHABLE if error.code == "unreachable" else REFUSED)
    except OSError as error:
        errors.print(f"error: {error}", style="red", soft_wrap=True)
        sys.exit(REFUSED)
