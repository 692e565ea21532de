"""Splits a JSON, JSON Lines or CSV file into records, each with the line that it starts on."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from adapter_hub.core.files import decode_text, parse_json
from adapter_hub.errors import BadDataset

Record = tuple[int, Any]  # a value, or the ValueError that stands in its place
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20
_SPACE = re.compile(r"[\s\ufeff]*")  # joined files keep each part's byte-order mark
_FIELD_LIMIT = 1 << 30


def column_name(header: str) -> str:
    return re.sub(r"[\s_-]+", "_", header.strip().strip("\ufeff").strip().lower())


def read_records(raw: bytes, filename: str, is_header: Callable[[list[str]], bool]) -> Iterator[Record]:
    if raw.startswith((b"PK\x03\x04", b"PAR1", b"\x1f\x8b", b"\xd0\xcf")):
        raise BadDataset(f"{filename} is a workbook, Parquet or an archive. Save it as CSV (UTF-8) or JSON Lines.")
    try:
        text = decode_text(raw)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadDataset(
            f'{filename} line {line} is not UTF-8. Save the file as UTF-8 (in Excel, "CSV UTF-8").'
        ) from error
    text = re.sub(r"\r+\n|\r", "\n", text)
    start = text.lstrip()[:1]
    is_json = filename.lower().endswith((".json", ".jsonl", ".ndjson")) or (
        start in ("{", "[") and not filename.lower().endswith((".csv", ".tsv"))
    )
    return _json_records(text) if is_json else _table_records(text, filename, is_header)


def _json_records(text: str) -> Iterator[Record]:
    """Values one after another, or in an array, however they are spread over lines."""
    decoder, line, counted = json.JSONDecoder(), 1, 0

    def skip(position: int) -> int:
        nonlocal line, counted
        position = _SPACE.match(text, position).end()  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, position), position
        return position

    position = skip(0)
    wrapper = re.compile(r'\{\s*"(?:data|rows|examples|records|train|test|validation)"\s*:\s*(?=\[)').match(
        text, position
    )
    position = skip(wrapper.end()) if wrapper else position
    closing = None
    if text.startswith("[", position):
        position, closing = skip(position + 1), re.compile(r"\]\s*\}\s*\Z" if wrapper else r"\]\s*\Z")
    while position < len(text) and not (closing and closing.match(text, position)):
        try:
            end = decoder.raw_decode(text, position)[1]
            yield line, parse_json(text[position:end])
        except (ValueError, RecursionError) as error:
            reason = (
                f"{error.msg} (line {error.lineno}, column {error.colno})"
                if isinstance(error, json.JSONDecodeError)
                else error
            )
            yield line, ValueError(f"it is not valid JSON: {reason}")
            if closing or (end := text.find("\n", position)) < 0:
                return
        position = skip(end)
        if text.startswith(",", position):
            position = skip(position + 1)
    if closing and position >= len(text):
        yield line, ValueError("the array is never closed, so the file may be cut short")


def _rows(text: str, delimiter: str, first_line: int, spaced: bool) -> Iterator[tuple[int, list[str] | ValueError]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        line = reader.line_num + first_line
        try:
            yield line, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield line, ValueError(f"its quoting is broken ({error}). Double each quote inside a quoted cell")


def _find_header(lines: list[str], is_header: Callable[[list[str]], bool]) -> tuple[int, str, list[str]] | None:
    for index, line in enumerate(lines[:_TITLE_ROWS]):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line.replace("\0", "")], delimiter=delimiter, skipinitialspace=True), [])
            if is_header(names := [column_name(cell) for cell in cells]):
                return index, delimiter, names
    return None


def _table_records(text: str, filename: str, is_header: Callable[[list[str]], bool]) -> Iterator[Record]:
    csv.field_size_limit(_FIELD_LIMIT)
    lines = text.split("\n")
    if (found := _find_header(lines, is_header)) is None:
        raise BadDataset(
            f"{filename} has no header row that names a prompt and a reply. Name the columns prompt and completion, "
            "or instruction, input and output, or messages."
        )
    index, delimiter, names = found
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise BadDataset(f"{filename} line {index + 1} has two columns called {repeated[0]}. Rename one.")
    spaced = f"{delimiter} " in lines[index]  # then a space after it is layout in the rows too, not text
    for line, cells in _rows("\n".join(lines[index + 1 :]), delimiter, index + 2, spaced):
        if isinstance(cells, ValueError):
            yield line, cells
        elif not any(cell.strip() for cell in cells):
            continue
        elif [column_name(cell) for cell in cells] == names:
            yield line, ValueError("it repeats the header. Remove it")
        elif any(cell.strip() for cell in cells[len(names) :]):
            yield (
                line,
                ValueError(
                    f"it has {len(cells)} cells under {len(names)} headers. Quote cells that hold {delimiter!r}"
                ),
            )
        else:
            yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}
