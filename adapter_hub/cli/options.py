"""Options that several commands share."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from adapter_hub.core import sizes
from adapter_hub.settings import default_data_dir

if TYPE_CHECKING:
    from adapter_hub.client import Client
    from adapter_hub.sdk.connection import Connection

DEFAULT_URL = "http://127.0.0.1:8000"
_NO_SERVER = "With no server"
_TEXT_SETTINGS = ("think", "prefill", "system", "chat_template", "decision_system", "description")


def complete_model(ctx: typer.Context, incomplete: str) -> list[str]:
    """For the shell, which must not be kept waiting or shown an error."""
    import httpx

    try:
        client = connect(ctx.params.get("url") or os.environ.get("ADAPTER_HUB_URL", DEFAULT_URL), ctx.params.get("key"))
        options: dict[str, Any] = client.http_options | {"timeout": 1}
        listed = httpx.get(f"{client.url}/v1/models", **options).json()["data"]
        return [model["id"] for model in listed if model["id"].startswith(incomplete)]
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError, TypeError):
        return []


Url = Annotated[str, typer.Option(envvar="ADAPTER_HUB_URL", help="The running hub.")]
Key = Annotated[
    str | None,
    typer.Option("--key", "--admin-key", "--api-key", help="Default: ADAPTER_HUB_ADMIN_KEY, then ADAPTER_HUB_API_KEY."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
DataDir = Annotated[
    Path | None, typer.Option(envvar="ADAPTER_HUB_DATA_DIR", help="Default: the platform's user data folder.")
]
Name = Annotated[str, typer.Argument(help="An adapter, or one version as NAME@2.", autocompletion=complete_model)]
Expect = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FIELD=VALUE",
        help="Change nothing unless this still holds: current=2, current=null, digest=HEX, current_digest=HEX, "
        "version_count=0, settings.think=auto, or an alias's target=NAME.",
    ),
]
Checkpoints = Annotated[
    Literal["last", "best", "all"] | None,
    typer.Option(help="Which of a training run's checkpoints. Default: its final save, or else the last."),
]
Base = Annotated[str | None, typer.Option(help="Load this base here, and use no server.", rich_help_panel=_NO_SERVER)]
HubOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--option",
        metavar="FLAG=VALUE",
        help="With --base, a flag of `serve`, such as max-seq=4096.",
        rich_help_panel=_NO_SERVER,
    ),
]
Adapters = Annotated[
    list[str] | None,
    typer.Option("--adapter", metavar="NAME=PATH", help="With --base, register first.", rich_help_panel=_NO_SERVER),
]


def connect(url: str, key: str | None) -> "Client":
    from adapter_hub.client import Client, key_or_default

    def say_loading() -> None:
        print("The hub is loading its base. Waiting for it.", file=sys.stderr)

    return Client(url, key_or_default(key), on_loading=say_loading)


@contextmanager
def open_hub(
    url: str,
    key: str | None,
    base: str | None,
    data_dir: Path | None,
    adapters: list[str] | None,
    options: list[str] | None,
) -> Iterator["Connection"]:
    """The hub at `url`, or with `base` one in this process. Either has a `client`."""
    from adapter_hub.sdk.connection import Connection

    if base is None:
        if adapters or options or (data_dir and data_dir != Path(os.environ.get("ADAPTER_HUB_DATA_DIR", ""))):
            raise typer.BadParameter("--adapter, --option and --data-dir need --base. A running hub has its own.")
        connection = Connection.over_http(connect(url, key))
    else:
        from adapter_hub.sdk.options import settings_from

        if url not in (DEFAULT_URL, os.environ.get("ADAPTER_HUB_URL")):
            raise typer.BadParameter("Give --url for a running hub, or --base to load one here, and not both.")
        pairs = (split_pair(pair, "FLAG=VALUE") for pair in options or [])
        flags = {flag.lstrip("-").replace("-", "_"): value for flag, value in pairs}
        connection = Connection.in_process(settings_from(base, {"data_dir": data_dir, "adapter": adapters} | flags))
    with closing(connection):
        yield connection


def data_dir_or_default(given: Path | None) -> Path:
    return (given or default_data_dir()).expanduser().absolute()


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


def guard(pairs: list[str] | None) -> dict[str, Any]:
    """`--expect`, as the fields to add to a request."""
    expect: dict[str, Any] = {}
    for field, text in (split_pair(pair, "FIELD=VALUE") for pair in pairs or []):
        if field.startswith("settings."):
            expect.setdefault("settings", {}).update(parse_settings([f"{field.removeprefix('settings.')}={text}"]))
        elif field in ("current", "version_count") and text.removeprefix("@").isdecimal():
            expect[field] = int(text.removeprefix("@"))
        else:  # never read as JSON, since a digest can look like a number
            expect[field] = None if text == "null" else text
    return {"expect": expect} if expect else {}


def parse_size(text: str | int) -> int:
    try:
        return sizes.parse_size(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
