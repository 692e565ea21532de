"""Splits a CSV file into records, each with the line that it starts on."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from adapter_hub.errors import BadDataset
from adapter_hub.evals.columns import CONVERSATIONS, LABELS, PROMPTS, REPLIES, TEXTS, column_name

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20
_FIELD_LIMIT = 1 << 30


class _Header(NamedTuple):
    at: int  # how many lines lie above it
    delimiter: str
    names: list[str]

    @property
    def has_prompt_and_reply(self) -> bool:
        names = set(self.names)
        return bool(names & {*PROMPTS, "input"} and names & {*REPLIES, "chosen"}) or bool(
            names & set(TEXTS) and names & set(LABELS)
        )


def _header_in(line: str, index: int) -> _Header | None:
    headers = []
    for delimiter in _DELIMITERS:
        reader = csv.reader([line.replace("\0", "")], delimiter=delimiter, skipinitialspace=True)
        header = _Header(index, delimiter, [column_name(cell) for cell in next(reader, [])])
        if header.has_prompt_and_reply or set(header.names) & {*CONVERSATIONS, *PROMPTS}:
            headers.append(header)
    return max(headers, key=lambda header: header.has_prompt_and_reply, default=None)


def _find_header(lines: list[str]) -> _Header | None:
    """A line such as "Conversations" or "Question" is a title if a header follows it before any list of turns."""
    found: _Header | None = None
    for index, line in enumerate(lines[:_TITLE_ROWS]):
        if found and (found.has_prompt_and_reply or "[" in line):
            break
        header = _header_in(line, index)
        # Below a header of prompts alone, a row that happens to hold the word "question" is a row.
        is_next = found and not any(above.strip(_DELIMITERS + " ") for above in lines[found.at + 1 : index])
        is_titled = found and sum(map(bool, found.names)) == 1 and (is_next or not set(found.names) & set(PROMPTS))
        if header and (not found or is_titled or header.has_prompt_and_reply):
            found = header
    return found


def _rows(lines: list[str], header: _Header) -> Iterator[tuple[int, list[str] | ValueError]]:
    reader = csv.reader(
        io.StringIO("\n".join(lines[header.at + 1 :]), newline=""),
        delimiter=header.delimiter if len(header.names) > 1 else "\x1f",  # one column is saved with its commas bare
        # A space after the header's delimiter makes one in the rows layout too, and not text.
        skipinitialspace=f"{header.delimiter} " in lines[header.at],
        strict=True,
    )
    while True:
        line = reader.line_num + header.at + 2
        try:
            yield line, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cure = "Double each quote inside a quoted cell"
            yield line, ValueError(f"its quoting is broken ({error}). {cure}")


def _record(cells: list[str], names: list[str], delimiter: str) -> dict[str, str] | ValueError:
    if len(cells) == len(names) and all(map(str.__eq__, map(column_name, cells), names)):
        return ValueError("it repeats the header. Remove it")
    first = next(place for place, name in enumerate(names) if name)  # pandas' index comes before
    for place, cell in enumerate(cells[first:], first):
        if cell.strip() and (place >= len(names) or not names[place]):
            return ValueError(
                f"it has {len(cells)} cells under {sum(map(bool, names))} headers, and none for "
                f"{cell[:40]!r}. Quote cells that hold {delimiter!r}, or name the column"
            )
    named = enumerate(zip(names, cells, strict=False), 1)
    return {name or f"column_{n}": cell for n, (name, cell) in named if name or cell.strip()}


def table_records(text: str, filename: str) -> Iterator[tuple[int, dict[str, str] | ValueError]]:
    csv.field_size_limit(_FIELD_LIMIT)
    lines = text.split("\n")
    if (header := _find_header(lines)) is None:
        raise BadDataset(
            f"{filename} is not JSON, and has no header row that names its columns: prompt, with or "
            "without completion; instruction, input and output; messages; or text and label."
        )
    if repeated := [name for name, count in Counter(header.names).items() if name and count > 1]:
        raise BadDataset(f"{filename} line {header.at + 1} has two columns called {repeated[0]}. Rename one.")
    for line, cells in _rows(lines, header):
        if isinstance(cells, ValueError):
            yield line, cells
        elif any(cell.strip() for cell in cells):
            yield line, _record(cells, header.names, header.delimiter)
