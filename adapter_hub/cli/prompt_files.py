"""The two files of `generate`: prompts in, and replies out in a form that can be resumed."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from blake3 import blake3

from adapter_hub.core.files import decode_text
from adapter_hub.errors import BadDataset, Conflict
from adapter_hub.evals.datasets import ENOUGH_PROBLEMS, refuse_rows
from adapter_hub.evals.examples import read_example
from adapter_hub.evals.records import Record, read_records

Json = dict[str, Any]
_ROW_START = b'{"line":'


@dataclass(frozen=True)
class PromptRow:
    line: int
    request: Json  # `prompt` or `messages`, and perhaps tools and template variables
    kept: Json  # what goes to the output and not to the model

    def key(self, run: str) -> str:
        return blake3(json.dumps([run, self.request], sort_keys=True).encode()).hexdigest()[:16]


def _records(file: Path) -> Iterator[Record]:
    raw = file.read_bytes()
    if file.suffix.lower() != ".txt":
        return read_records(raw, file.name)
    try:
        lines = decode_text(raw).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    except UnicodeDecodeError:
        raise BadDataset(f"{file.name} is not UTF-8. Save it as UTF-8.") from None
    return ((number, text) for number, text in enumerate(lines, 1) if text.strip())


def _row(line: int, record: Any, raw: bool) -> PromptRow:
    record = {"prompt": record} if isinstance(record, str) else record
    given = record.get("prompt") if isinstance(record, dict) else None
    if isinstance(given, list) and given and all(type(token) is int for token in given):
        return PromptRow(line, {"prompt": given}, {"extra": {k: v for k, v in record.items() if k != "prompt"}})
    example = read_example(line, record)
    kept = {
        "expected": example.expected or None,
        "expected_tool_calls": example.expected_tool_calls,
        "extra": example.extra,
    }
    options = {"tools": example.tools, "chat_template_kwargs": example.chat_template_kwargs}
    request: Json = {name: value for name, value in options.items() if value}
    if "tools" in request:
        request["tools"] = [{"type": "function", "function": tool} for tool in request["tools"]]
    if not raw and not example.raw:
        return PromptRow(line, {"messages": example.messages} | request, kept)
    if request or len(example.messages) > 1:
        raise ValueError("it is a conversation, and --raw continues plain text. Drop --raw")
    return PromptRow(line, {"prompt": example.messages[0]["content"]}, kept)


def read_prompts(file: Path, raw: bool) -> list[PromptRow]:
    """The rows that `eval` reads, token ids, or a .txt file's lines. Read whole or refused."""
    rows, problems = [], []
    for line, record in _records(file):
        try:
            rows.append(_row(line, record, raw))
        except (ValueError, RecursionError) as error:
            problems.append((line, str(error)))
        if len(problems) >= ENOUGH_PROBLEMS:
            break
    if problems:
        raise refuse_rows(file.name, problems)
    if not rows:
        raise BadDataset(f"{file.name} has no rows.")
    return rows


def encode_result(row: PromptRow, run: str, model: str, replies: Sequence[Json]) -> bytes:
    kept = {name: value for name, value in row.kept.items() if value}
    result = {"line": row.line, **row.request, **kept, "model": model, "replies": replies, "key": row.key(run)}
    return msgspec.json.encode(result) + b"\n"


class _Written(msgspec.Struct):
    key: str
    model: str


def finished_part(output: Path, rows: Sequence[PromptRow], run: str, model: str) -> tuple[int, int]:
    """How many rows `output` already answers, and in how many bytes. Only a last row that was cut is given up."""
    count = size = 0
    with output.open("rb") as file:
        for text in file:
            if not text.endswith(b"\n") and text[: len(_ROW_START)] == _ROW_START[: len(text)]:
                break
            if text.strip():
                if problem := _mismatch(text, rows[count] if count < len(rows) else None, run, model):
                    raise Conflict(
                        f"{output} cannot be resumed, and was left alone: its row {count + 1} {problem}. "
                        "Name another --output, or add --overwrite."
                    )
                count += 1
            size += len(text)
    return count, size


def _mismatch(text: bytes, row: PromptRow | None, run: str, model: str) -> str | None:
    try:
        written = msgspec.json.decode(text, type=_Written)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return "was not written by this command"
    if row is None:
        return "is past the end of the prompts"
    if written.key == row.key(run):
        return None
    if written.model != model:
        return f"is from {written.model}, and not {model} (--model {written.model} would go on with it)"
    return f"answers another prompt than line {row.line}, or with other options or weights"
