"""Commands that read and change a running hub's catalog."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer

from adapter_hub.cli.options import DEFAULT_URL, AsJson, Checkpoints, Key, Url, connect, parse_settings
from adapter_hub.cli.output import (
    errors,
    mebibytes,
    out,
    print_facts,
    print_json,
    print_table,
    weight_facts,
    when,
)
from adapter_hub.errors import BadRequest

if TYPE_CHECKING:
    from adapter_hub.client import Client

Json = dict[str, Any]
Name = Annotated[str, typer.Argument(help="An adapter, or one version as NAME@2.")]


def _path(reference: str, action: str = "") -> str:
    from adapter_hub.client import adapter_path

    return adapter_path(reference, action)


def _print_report(report: Json) -> None:
    form, probe = report["format"], report["probe"]
    facts = weight_facts(report) | {
        "base": f"{report['base']} (name: {report['base_match']})",
        "tensors": f"{report['tensors_applied']} applied of {report['tensors_found']} found",
        "tokenizer": f"from the {form['tokenizer_from']}",
        "template": f"from the {form['template_from']}" if form["template_from"] else "none",
        "end tokens": ", ".join(f"{token} ({origin})" for token, origin in form["end_tokens"].items()),
        "think": f"{form['think']} ({form['think_from']})",
        "probe": f"moves a logit by up to {probe['max_logit_shift']:.3g}; KL {probe['kl_divergence']:.3g}",
    }
    print_facts(facts, report["warnings"])


def upload_with_progress(client: "Client", files: dict[str, Path], fields: Json) -> Json:
    from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

    columns = ("Uploading", BarColumn(), DownloadColumn(), TransferSpeedColumn())
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as progress:
        total = sum(path.stat().st_size for path in files.values())
        task = progress.add_task("", total=total)
        return client.upload(files, fields, lambda sent: progress.advance(task, sent))


def add(
    name: Annotated[str, typer.Argument(help="What requests will give as `model`.")],
    source: Annotated[
        str, typer.Argument(help="A folder or archive here, or a Hugging Face repository (hf:owner/name).")
    ],
    checkpoints: Checkpoints = None,
    revision: Annotated[str | None, typer.Option(help="The repository's branch, tag or commit.")] = None,
    subfolder: Annotated[str, typer.Option(help="Where the adapter lies inside the source.")] = "",
    on_server: Annotated[bool, typer.Option("--on-server", help="SOURCE is a path on the hub's machine.")] = False,
    current: Annotated[bool, typer.Option(help="Make the new version current.")] = True,
    setting: Annotated[
        list[str] | None, typer.Option("--set", metavar="SETTING=VALUE", help="Such as think=empty.")
    ] = None,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Register an adapter, or a new version of one."""
    from adapter_hub.client import files_to_upload
    from adapter_hub.folders.search import WANTED_FILES, find_adapters

    client, path, skipped = connect(url, key), Path(os.path.abspath(os.path.expanduser(source))), list[str]()
    fields = parse_settings(setting) | {"name": name, "current": current, "checkpoints": checkpoints}
    fields |= {"subfolder": subfolder, "revision": revision}
    path = path.parent if path.name in WANTED_FILES else path
    if on_server:
        record = client.post("/admin/adapters", path=source, **fields)
    elif path.is_file():
        record = upload_with_progress(client, {"upload.zip": path}, fields | {"origin": str(path)})
    elif (path / subfolder).is_dir():
        candidates, skipped = find_adapters(path / subfolder, checkpoints)
        chosen = {"checkpoints": "all", "subfolder": "", "origin": str(path / subfolder)}
        record = upload_with_progress(client, files_to_upload(candidates), fields | chosen)
    elif source.startswith("hf:") or (re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not path.parent.is_dir()):
        record = client.post("/admin/adapters", repo=source.removeprefix("hf:"), **fields)
    else:
        raise BadRequest(
            f"There is no {path / subfolder} here. For the hub's machine add --on-server; for a repository, hf:"
        )
    record["report"]["warnings"] += skipped
    if as_json:
        return print_json(record)
    added = ", ".join(f"{name}@{version}" for version in record["added"])
    state = f"{name}@{record['current']} is current" if record["current"] else "no version is current"
    out.print(f"{f'Added {added}' if added else 'Nothing new'}; {state}.", style="bold")
    _print_report(record["report"])


def list_adapters(url: Url = DEFAULT_URL, key: Key = None, as_json: AsJson = False) -> None:
    """List the catalog."""
    listing = connect(url, key).get("/admin/adapters")
    if as_json:
        return print_json(listing)
    if not listing["data"]:
        return out.print("No adapters yet. Register one with: adapter-hub add NAME FOLDER")
    rows = []
    for adapter in listing["data"]:
        state = "for another base" if not adapter["base"] else "on the device" if adapter["resident"] else "on disk"
        state += ", pinned" * adapter["settings"]["pinned"]
        brief = (adapter["current"] or "none", len(adapter["versions"]), (adapter["digest"] or "")[:12])
        rows.append((adapter["name"], *brief, state, ", ".join(adapter["aliases"])))
    print_table(("name", "current", "versions", "digest", "state", "aliases"), rows)


def _chosen_settings(record: Json) -> Json:
    import msgspec

    from adapter_hub.core.models import ModelSettings

    defaults = msgspec.to_builtins(ModelSettings())
    return {name: repr(value) for name, value in record["settings"].items() if value != defaults.get(name)}


def show(name: Name, url: Url = DEFAULT_URL, key: Key = None, as_json: AsJson = False) -> None:
    """Show an adapter's report, settings, versions and history."""
    record = connect(url, key).get(_path(name))
    if as_json:
        return print_json(record)
    out.print(
        record["name"] + (f"@{record['version']}  {record['digest']}" if record.get("digest") else ""),
        style="bold",
    )
    if "report" in record:
        _print_report(record["report"])
    print_facts(_chosen_settings(record))
    if not record["versions"]:
        return
    rows = []
    for version in record["versions"]:
        number = version["version"]
        marks = ["current"] * (number == record["current"])
        marks += [alias for alias, target in record["aliases"].items() if (target or record["current"]) == number]
        sized = (version["digest"][:12], mebibytes(version["size"]), when(version["created_at"]))
        rows.append((number, version["step"], *sized, ", ".join(marks)))
    out.print()
    print_table(("version", "step", "digest", "size", "added", ""), rows)
    out.print()
    print_table(
        ("since", "current", "by"),
        [(when(h["at"]), h["version"] or "none", h["action"]) for h in record["history"]],
    )


def set_settings(
    name: Annotated[str, typer.Argument(help="An adapter, or `base`.")],
    settings: Annotated[list[str], typer.Argument(metavar="SETTING=VALUE...", help="null restores a default.")],
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Change a model's settings, such as think=empty or pinned=true."""
    record = connect(url, key).call("PATCH", _path(name), parse_settings(settings))
    print_json(record) if as_json else print_facts(_chosen_settings(record) or {"settings": "all default"})


def remove(name: Name, url: Url = DEFAULT_URL, key: Key = None, as_json: AsJson = False) -> None:
    """Delete an adapter with all its versions, or one version."""
    connect(url, key).call("DELETE", _path(name))
    print_json({"deleted": name}) if as_json else out.print(f"Deleted {name}.")


def alias(
    alias: Annotated[str | None, typer.Argument(help="Such as local or bfm@prod. Leave out to list all.")] = None,
    target: Annotated[str | None, typer.Argument(help="NAME follows the current version; NAME@2 stays.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the alias.")] = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Set, move, remove or list aliases."""
    client = connect(url, key)
    if bool(alias) != bool(target or remove) or (target and remove):
        raise typer.BadParameter("Give ALIAS and TARGET, or ALIAS and --remove, or nothing.")
    if alias:
        client.call("DELETE" if remove else "PUT", f"/admin/aliases/{quote(alias)}", {"target": target})
    listing = client.get("/admin/aliases")
    print_json(listing) if as_json else print_table(("alias", "target"), listing["aliases"].items())


def _print_current(record: Json, as_json: bool) -> None:
    print_json(record) if as_json else out.print(f"{record['name']}@{record['current']} is current.")


def promote(
    name: Name,
    version: Annotated[int | None, typer.Argument(help="Instead of @N. With neither, the newest.")] = None,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Make a version current. Running requests keep the weights that they began with."""
    _print_current(connect(url, key).post(_path(name, "/promote"), version=version), as_json)


def rollback(name: Name, url: Url = DEFAULT_URL, key: Key = None, as_json: AsJson = False) -> None:
    """Go back to the version that was current before."""
    _print_current(connect(url, key).post(_path(name, "/rollback")), as_json)


def export(
    name: Name,
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Write an adapter to a folder that PEFT loads."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BadRequest(f"{folder} is not an empty folder, and was left alone. Name a new one.")
    connect(url, key).export(name, folder)
    print_json({"folder": str(folder)}) if as_json else out.print(f"Wrote {name} to {folder}.")
