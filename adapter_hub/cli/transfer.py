"""The command that takes adapters into a running hub."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from adapter_hub.cli.adapters import print_report
from adapter_hub.cli.options import (
    DEFAULT_URL,
    AsJson,
    Checkpoints,
    Expect,
    Key,
    Url,
    connect,
    guard,
    parse_settings,
)
from adapter_hub.cli.output import Json, errors, out, print_json, what_is_current
from adapter_hub.errors import BadRequest

if TYPE_CHECKING:
    from adapter_hub.client import Client


def _upload(client: "Client", files: dict[str, Path], fields: Json) -> Json:
    from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

    columns = ("Uploading", BarColumn(), DownloadColumn(), TransferSpeedColumn())
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as progress:
        total = sum(path.stat().st_size for path in files.values())
        task = progress.add_task("", total=total)
        return client.upload(files, fields, lambda sent: progress.advance(task, sent))


def add(
    name: Annotated[str, typer.Argument(help="What requests will give as `model`.")],
    source: Annotated[
        str, typer.Argument(help="A folder, archive or GGUF file here, or a Hugging Face repository (hf:owner/name).")
    ],
    checkpoints: Checkpoints = None,
    revision: Annotated[str | None, typer.Option(help="The repository's branch, tag or commit.")] = None,
    subfolder: Annotated[str, typer.Option(help="Where the adapter lies inside the source.")] = "",
    on_server: Annotated[bool, typer.Option("--on-server", help="SOURCE is a path on the hub's machine.")] = False,
    current: Annotated[bool, typer.Option(help="Make the new version current.")] = True,
    setting: Annotated[
        list[str] | None, typer.Option("--set", metavar="SETTING=VALUE", help="Such as think=empty.")
    ] = None,
    expect: Expect = None,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Register an adapter, or a new version of one."""
    from adapter_hub.folders.files import WANTED_FILES
    from adapter_hub.folders.inventory import files_to_upload
    from adapter_hub.folders.search import find_adapters, find_gguf

    client, path, skipped = connect(url, key), Path(os.path.abspath(os.path.expanduser(source))), list[str]()
    fields = parse_settings(setting) | {"name": name, "current": current, "checkpoints": checkpoints}
    fields |= {"subfolder": subfolder, "revision": revision} | guard(expect)
    path = path.parent if path.name in WANTED_FILES else path
    if not on_server and (gguf := find_gguf(path, subfolder)):
        path, fields = gguf, fields | {"subfolder": ""}
    if on_server:
        record = client.post("/admin/adapters", path=source, **fields)
    elif path.is_file():
        record = _upload(client, {path.name: path}, fields | {"origin": str(path)})
    elif path.is_dir():
        candidates, skipped = find_adapters(path, checkpoints, subfolder)
        chosen = {"checkpoints": "all", "subfolder": "", "origin": str(path / subfolder)}
        record = _upload(client, files_to_upload(candidates), fields | chosen)
    elif source.startswith("hf:") or (re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not path.parent.is_dir()):
        record = client.post("/admin/adapters", repo=source.removeprefix("hf:"), **fields)
    else:
        raise BadRequest(f"There is no {path} here. For the hub's machine add --on-server; for a repository, hf:")
    record["report"]["warnings"] += skipped
    if as_json:
        return print_json(record)
    added = ", ".join(f"{name}@{version}" for version in record["added"])
    known = f"Nothing new: these files are {name}@{record['version']}"
    out.print(f"{f'Added {added}' if added else known}; {what_is_current(record)}.", style="bold")
    print_report(record["report"])
