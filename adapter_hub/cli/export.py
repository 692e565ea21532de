"""The command that takes an adapter out of a running hub."""

import dataclasses
from pathlib import Path
from typing import Annotated, Literal

import typer

from adapter_hub.cli.options import DEFAULT_URL, AsJson, Key, Name, Url, connect
from adapter_hub.cli.output import errors, out, print_json

_MERGED = "With --format merged"


def export(
    name: Name,
    destination: Annotated[Path, typer.Argument(metavar="DEST", help="A new or empty folder, or a new .gguf file.")],
    kind: Annotated[
        Literal["peft", "gguf", "merged"] | None,
        typer.Option("--format", help="Default: gguf for a DEST that ends in .gguf, or else peft."),
    ] = None,
    onto: Annotated[
        Literal["served", "original"] | None,
        typer.Option(
            help="The base as the hub serves it (default), or before it was quantized.", rich_help_panel=_MERGED
        ),
    ] = None,
    base: Annotated[
        str | None, typer.Option(help="Where this machine finds those weights.", rich_help_panel=_MERGED)
    ] = None,
    dtype: Annotated[
        Literal["bfloat16", "float16"] | None, typer.Option(help="Default: as the base.", rich_help_panel=_MERGED)
    ] = None,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Write an adapter for PEFT or for llama.cpp, or merge it into its base."""
    from adapter_hub.export.download import export_adapter, format_of

    client, destination = connect(url, key), destination.expanduser()
    kind, notes = format_of(destination, kind), []
    if kind == "merged":
        from adapter_hub.logs import quiet_libraries

        quiet_libraries()
        with errors.status("Merging"):
            from adapter_hub.export.distance import in_words
            from adapter_hub.export.merged import export_merged

            exported = export_merged(client, name, destination, onto or "served", base, dtype)
        notes.append(in_words(exported.merge or {}))
    elif onto or base or dtype:
        raise typer.BadParameter("--onto, --base and --dtype are for --format merged.")
    else:
        exported = export_adapter(client, name, destination, kind)
    if as_json:
        return print_json({"folder": str(destination), "format": kind} | dataclasses.asdict(exported))
    out.print(f"Wrote {exported.model} to {destination}.", soft_wrap=True)
    if destination.is_file():
        notes.append(f"Its model card is {destination.with_suffix('.md')}.")
    for note in notes + [f"Not in it: {note}" for note in exported.left_out]:
        out.print(note, soft_wrap=True)
