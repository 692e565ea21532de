"""Options that several commands share."""

import json
import os
import re
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

if TYPE_CHECKING:
    from adapter_hub.client import Client

DEFAULT_URL = "http://127.0.0.1:8000"
_TEXT_SETTINGS = ("think", "prefill", "system", "chat_template", "decision_system", "description")

Url = Annotated[str, typer.Option(envvar="ADAPTER_HUB_URL", help="The running hub.")]
Key = Annotated[
    str | None,
    typer.Option("--key", "--admin-key", "--api-key", help="Default: ADAPTER_HUB_ADMIN_KEY, then ADAPTER_HUB_API_KEY."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
Checkpoints = Annotated[
    Literal["last", "best", "all"] | None,
    typer.Option(help="Which of a training run's checkpoints. Default: its final save, or else the last."),
]


def connect(url: str, key: str | None) -> "Client":
    from adapter_hub.client import Client

    return Client(url, key or os.environ.get("ADAPTER_HUB_ADMIN_KEY") or os.environ.get("ADAPTER_HUB_API_KEY"))


def split_pair(text: str, shape: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise typer.BadParameter(f"{text!r} is not {shape}.")
    return name, value


def parse_settings(pairs: list[str] | None) -> dict[str, Any]:
    """A value is JSON where it parses as such, so that a quoted one can hold \\n."""
    settings = {}
    for name, text in (split_pair(pair, "SETTING=VALUE") for pair in pairs or []):
        try:
            value = json.loads(text)
        except ValueError:
            value = text
        settings[name] = text if name in _TEXT_SETTINGS and not isinstance(value, str | None) else value
    return settings


def parse_size(text: str | int) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt]?)(?:i?b)?", str(text).lower())) or not float(match[1]):
        raise typer.BadParameter(f"{text!r} is not a size, such as 512MiB or 2GiB.")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))
