"""Makes rows of JSON fit one table, as `datasets` and TRL need them to."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec

Json = dict[str, Any]
# TRL cannot unpack the None that a table gives a row with no chat_template_kwargs.
_FILLERS: Json = {"tools": "null", "chat_template_kwargs": {}}
_FIRST_BYTES = 1 << 20
_MOST_MOVED = 100


def _shape(value: Any, path: str = "") -> Iterator[str]:
    yield f"{path}:{type(value).__name__}"
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _shape(item, f"{path}.{key}") if path.count(".") < 5 else ()
    elif isinstance(value, list):
        for item in value:
            yield from _shape(item, path) if isinstance(item, dict) else ()


def as_one_table(rows: Callable[[], Iterator[Json]]) -> Iterator[Json]:
    """`datasets` takes its columns from a file's start, so a late row that has a new field is moved there."""
    seen, moved, size = set[str](), dict[tuple[str, int], Json](), 0
    for row in rows():
        size += len(msgspec.json.encode(row))
        if (new := set(_shape(row)) - seen) and size > _FIRST_BYTES and len(moved) < _MOST_MOVED:
            moved[row["id"], row["index"]] = row
        seen |= new
    fillers = {name: value for name, value in _FILLERS.items() if f".{name}:{type(value).__name__}" in seen}
    yield from (fillers | row for row in moved.values())
    yield from (fillers | row for row in rows() if (row["id"], row["index"]) not in moved)
