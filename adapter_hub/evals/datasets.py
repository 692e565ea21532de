"""From the row shapes that people have to one: a conversation and the reply expected of it."""

import json
from collections.abc import Collection
from typing import Any

from msgspec import Struct

from adapter_hub.core.files import parse_json
from adapter_hub.errors import BadDataset
from adapter_hub.evals.records import column_name, read_records
from adapter_hub.settings import MAX_EVAL_ROWS

_CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question")
_REPLIES = ("completion", "output", "response", "answer", "expected", "target")
_ROLES = {
    **{"system": "system", "developer": "system", "user": "user", "human": "user"},
    **{"assistant": "assistant", "gpt": "assistant", "model": "assistant", "bot": "assistant"},
}
_REPORTED = 10


class Example(Struct, frozen=True):
    line: int
    messages: list[dict[str, str]]
    expected: str
    extra: dict[str, Any] = {}  # the row's other fields, for a user's scorer


def _is_header(names: Collection[str]) -> bool:
    prompts, replies = {*_PROMPTS, "input"}.intersection(names), set(_REPLIES).intersection(names)
    return bool(set(_CONVERSATIONS).intersection(names) or (prompts and replies))


def _take_one(row: dict[str, Any], names: tuple[str, ...]) -> Any:
    present = {name: value for name in names if (value := row.pop(name, None)) not in (None, "")}
    if len({json.dumps(value) for value in present.values()}) > 1:
        raise ValueError(f"it has both {' and '.join(present)}, and they differ. Keep one")
    return next(iter(present.values()), None)


def _text(value: Any, what: str) -> str:
    if isinstance(value, list) and value and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in value):
        return "".join(part["text"] for part in value)
    if isinstance(value, str | int) and not isinstance(value, bool):
        return str(value)
    raise ValueError(f"its {what} is {json.dumps(value)[:40]}, not text. Write it as the string that the model sees")


def _turns(value: Any) -> list[dict[str, str]]:
    value = parse_json(value) if isinstance(value, str) else value  # a CSV cell
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise ValueError("its messages are not a list of objects")
    turns = []
    for original in value:
        turn = {column_name(key): item for key, item in original.items()}
        role = str(_take_one(turn, ("role", "from")))
        if role.lower() not in _ROLES or turn.get("tool_calls"):
            raise ValueError(f"a turn has the role {role[:40]!r} or a tool call. Use system, user and assistant text")
        content = _take_one(turn, ("content", "value"))
        turns.append({"role": _ROLES[role.lower()], "content": _text("" if content is None else content, "content")})
    return turns


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(turn, dict) and "text" not in turn for turn in value)


def _example(line: int, record: Any) -> Example:
    if isinstance(record, ValueError):
        raise record
    if not isinstance(record, dict):
        raise ValueError("it is not an object")
    row = {column_name(key): value for key, value in record.items()}
    if len(row) < len(record):
        raise ValueError("two of its fields differ only in case or spacing. Keep one")
    if row.get("instruction", True) in (None, "") and row.get("input"):
        raise ValueError("its instruction is empty. Fill it in, or move the input there")
    conversation, prompt, reply = (_take_one(row, names) for names in (_CONVERSATIONS, _PROMPTS, _REPLIES))
    if conversation is not None:
        messages = _turns(conversation)
        if prompt is not None and all(turn["content"] != prompt for turn in messages):
            raise ValueError("it has both messages and a different prompt. Keep one")
    elif _is_conversation(prompt):
        messages = _turns(prompt)
    else:
        parts = [_text(part, "prompt") for part in (prompt, _take_one(row, ("input", "context"))) if part is not None]
        if not "".join(parts).strip():
            raise ValueError("it has no prompt. Give it messages, conversations, prompt or instruction")
        messages = [{"role": "user", "content": "\n\n".join(parts)}]
    if (system := _take_one(row, ("system", "system_prompt"))) and all(m["role"] != "system" for m in messages):
        messages.insert(0, {"role": "system", "content": _text(system, "system prompt")})
    if reply is not None:
        given = _turns(reply) if _is_conversation(reply) else [{"role": "assistant", "content": _text(reply, "reply")}]
        messages += given if messages[-1:] != given else []
    roles = [message["role"] for message in messages]
    if roles[-1:] != ["assistant"] or not messages[-1]["content"].strip():
        raise ValueError("it has no expected reply. Give it a last assistant turn, completion or output")
    if roles[-2:-1] != ["user"]:
        raise ValueError("its expected reply does not follow a user's turn. Give it exactly one reply")
    return Example(line, messages[:-1], messages[-1]["content"], row)


def refuse_rows(filename: str, problems: list[tuple[int, str]]) -> BadDataset:
    listed = "\n".join(f"  line {line}: {problem.rstrip('.')}." for line, problem in problems[:_REPORTED])
    more = f"\n  and {len(problems) - _REPORTED} more." if len(problems) > _REPORTED else ""
    return BadDataset(f"{filename} has rows that cannot be used, so nothing was run:\n{listed}{more}", "data")


def read_dataset(raw: bytes, filename: str) -> list[Example]:
    """Every row that is not blank is either returned or reported."""
    examples, problems = [], []
    for line, record in read_records(raw, filename, _is_header):
        try:
            examples.append(_example(line, record))
        except (ValueError, RecursionError) as error:
            problems.append((line, str(error)))
        if len(examples) > MAX_EVAL_ROWS:
            raise BadDataset(f"{filename} is over the limit of {MAX_EVAL_ROWS} rows. Evaluate a sample of it.")
        if len(problems) > 100 * _REPORTED:
            break
    if problems:
        raise refuse_rows(filename, problems)
    if not examples:
        raise BadDataset(f"{filename} has no rows.")
    return examples
