"""Listing and clearing what first starts have prepared."""

from pathlib import Path
from typing import Annotated

import typer

from adapter_hub.cli.options import AsJson
from adapter_hub.cli.output import mebibytes, out, print_json, print_table, when
from adapter_hub.errors import NotFound
from adapter_hub.settings import Settings, default_cache_dir


def cache(
    base: Annotated[str | None, typer.Argument(help="Only this base's entries, as the list names it.")] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Remove them. Running hubs go on serving.")] = False,
    cache_dir: Annotated[
        Path | None, typer.Option(envvar="ADAPTER_HUB_CACHE_DIR", help="Default: the platform's user cache folder.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List or clear the packed weights and tokenizers that make later starts fast."""
    import msgspec

    from adapter_hub.cache.store import Cache

    store = Cache((cache_dir or default_cache_dir()).expanduser().absolute(), Settings.cache_size)
    entries = store.entries()
    if base:
        names = (base.lower(), str(Path(base).expanduser().resolve()).lower())
        if not (entries := [one for one in entries if one.source.lower() in names]):
            raise NotFound(f"The cache has nothing of {base}. To see what it has, run: adapter-hub cache")
    if clear:
        store.sweep()
        for entry in entries:
            store.remove(entry)
    total = sum(one.size for one in entries)
    if as_json:
        listed = msgspec.to_builtins(entries)
        return print_json({"folder": str(store.folder), "size": total, "removed" if clear else "entries": listed})
    if entries and not clear:
        rows = [(one.source, one.holds, mebibytes(one.size), when(one.used)) for one in entries]
        print_table(("of", "holds", "size", "last used"), rows)
    summary = f"Removed {mebibytes(total)} from" if clear else f"{mebibytes(total)} in"
    out.print(f"{summary} {store.folder}", soft_wrap=True)
