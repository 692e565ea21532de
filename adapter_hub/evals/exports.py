"""A run's rows as a file, a piece at a time."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec

Json = dict[str, Any]
_ROWS_A_PIECE = 500
_COLUMNS = (
    "model",
    "line",
    "prompt",
    "expected",
    "output",
    "loss",
    "exact_match",
    "json_valid",
    "truncated",
    "change",
    "baseline",
    "baseline_output",
    "baseline_loss",
    "precision",
)
# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
_NOT_LEFT_AS_TEXT = re.compile(r"[\s=+\-@'＝＋－＠]|[$€£(.#]?\d|(true|false)$|[a-z]{3,9}[ -]?\d{1,4}$", re.I)


def _pieces(rows: Iterator[Json]) -> Iterator[list[Json]]:
    return iter(lambda: list(islice(rows, _ROWS_A_PIECE)), [])


def as_json(rows: Iterator[Json]) -> Iterator[bytes]:
    yield b'{"object":"list","data":['
    for number, piece in enumerate(_pieces(rows)):
        yield b"," * bool(number) + msgspec.json.encode(piece)[1:-1]
    yield b"]}"


def as_json_lines(rows: Iterator[Json]) -> Iterator[bytes]:
    return map(msgspec.json.Encoder().encode_lines, _pieces(rows))


def _csv(lines: Iterable[Iterable[Any]]) -> str:
    csv.writer(out := io.StringIO()).writerows(lines)
    return out.getvalue()


def _cell(row: Json, column: str) -> Any:
    value = row["messages"][-1]["content"] if column == "prompt" else row.get(column)
    if column not in _COLUMNS:
        value = (row["scores"] or {}).get(column, value if column in ("sample", "accuracy") else None)
    return f"'{value}" if isinstance(value, str) and _NOT_LEFT_AS_TEXT.match(value) else value


def as_csv(rows: Iterator[Json], further: Sequence[str] = ()) -> Iterator[bytes]:
    """With a byte-order mark for Excel, and an apostrophe before text that would not stay text."""
    columns = [*_COLUMNS, *further]
    yield _csv([columns]).encode("utf-8-sig")
    for piece in _pieces(rows):
        yield _csv([_cell(row, column) for column in columns] for row in piece).encode()


MEDIA_TYPES = {"json": "application/json", "jsonl": "application/jsonl", "csv": "text/csv"}


def write(kind: str, rows: Iterator[Json], further_columns: Sequence[str]) -> Iterator[bytes]:
    return as_csv(rows, further_columns) if kind == "csv" else as_json(rows) if kind == "json" else as_json_lines(rows)
