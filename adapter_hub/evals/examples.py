"""From the row shapes that people have to one: a conversation and the reply expected of it.

A ValueError says what is wrong with a row, and how to mend it.
"""

import json
import math
import re
from functools import lru_cache
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from adapter_hub.core.files import parse_json
from adapter_hub.evals.columns import CONVERSATIONS, INPUTS, PROMPTS, REPLIES, column_name
from adapter_hub.evals.metrics import is_json

Json = dict[str, Any]
Turn = dict[str, str]  # a role and content, and perhaps a name and reasoning_content
THOUGHT = re.compile(r"\s*<think>\n?(.*?</think>\s*)", re.S)
_ROLES = (
    dict.fromkeys(("system", "developer"), "system")
    | dict.fromkeys(("user", "human"), "user")
    | dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant")
)
_ATTACHMENTS = ("image", "images", "video", "videos", "audio", "audios", "documents")
_EMPTY: tuple[Any, ...] = (None, "", [], {}, "[]", "{}")


class Example(Struct, frozen=True):
    line: int
    messages: list[Turn]
    expected: str
    extra: Json = {}  # the row's other fields, for a user's scorer
    tools: list[Json] | UnsetType = UNSET  # each function's definition
    chat_template_kwargs: Json | UnsetType = UNSET

    @property
    def answer(self) -> str:
        """The expected reply without its reasoning."""
        thought = THOUGHT.match(self.expected)
        return self.expected[thought.end() if thought else 0 :].strip()

    @property
    def expects_json(self) -> bool:
        """A bare number or `true` parses as JSON too, but is an ordinary answer."""
        return self.answer.startswith(("{", "[")) and is_json(self.answer)


@lru_cache(maxsize=8)  # a file's rows have the same few keys
def _names(keys: tuple[str, ...]) -> list[str]:
    return [column_name(key) for key in keys]


def _fields(record: Json) -> Json:
    fields = dict(zip(_names(tuple(record)), record.values(), strict=True))
    if len(fields) < len(record):
        raise ValueError("two of its fields differ only in case or spacing. Keep one")
    return fields


def _take_one(row: Json, *names: str) -> Any:
    taken, value = None, None
    for name in names:
        if name not in row or (other := row.pop(name)) in (None, ""):
            continue
        if taken and json.dumps(other) != json.dumps(value):
            raise ValueError(f"it has both {taken} and {name}, and they differ. Keep one")
        taken, value = name, other
    return value


def _text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return json.dumps(value)
    parts = value if isinstance(value, list) else []
    if parts and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        return "".join(part["text"] for part in parts)
    shown = json.dumps(value)[:40]
    raise ValueError(f"its {what} is {shown}, not text. Write it as the string that the model sees")


def _structure(value: Any, kind: type, what: str) -> Any:
    """A list or an object, which a CSV cell holds as JSON."""
    if value in _EMPTY:
        return kind()
    try:
        value = parse_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"its {what} field is not valid JSON: {error}") from None
    if not isinstance(value, kind):
        raise ValueError(f"its {what} field is not a JSON {'list' if kind is list else 'object'}")
    return value


def _turn(original: Any) -> Turn:
    if not isinstance(original, dict):
        raise ValueError("its messages are not a list of objects")
    fields = _fields(original)
    role = str(_take_one(fields, "role", "from"))
    if fields.get("tool_calls") or fields.get("function_call"):
        raise ValueError("a turn calls a tool, and only text can be scored. Leave the row out")
    if role.lower() not in _ROLES:
        raise ValueError(f"a turn has the role {role[:40]!r}. Use system, user and assistant")
    _refuse_attachments(fields)
    content = _take_one(fields, "content", "value")
    turn = {"role": _ROLES[role.lower()], "content": _text("" if content is None else content, "content")}
    reasoning = _take_one(fields, "reasoning_content", "reasoning", "thinking")
    optional = {"name": fields.get("name"), "reasoning_content": reasoning}
    return turn | {name: _text(value, name) for name, value in optional.items() if value}


def _refuse_attachments(fields: Json) -> None:
    for name, value in fields.items():
        if name in _ATTACHMENTS and value not in _EMPTY:
            raise ValueError(
                f"its {name} field cannot be shown to the model. Put it in the prompt as text, "
                "or rename it if it is no part of the prompt"
            )


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(t, dict) and "text" not in t for t in value)


def _history(value: Any) -> list[Turn]:
    """Alpaca's pairs of a prompt and a reply, or turns."""
    turns = []
    for entry in _structure(value, list, "history"):
        if isinstance(entry, dict):
            turns.append(_turn(entry))
        elif isinstance(entry, list) and len(entry) == 2:
            pair = zip(("user", "assistant"), entry, strict=True)
            turns += [{"role": role, "content": _text(text, "history")} for role, text in pair]
        else:
            raise ValueError("its history is not a list of [prompt, reply] pairs")
    return turns


def _tools(value: Any) -> list[Json]:
    """As OpenAI nests them, or bare."""
    entries = _structure(value, list, "tools")
    tools = [entry.get("function", entry) if isinstance(entry, dict) else None for entry in entries]
    if not all(isinstance(tool, dict) and isinstance(tool.get("name"), str) for tool in tools):
        raise ValueError("one of its tools is not a function with a name")
    return [{key: item for key, item in tool.items() if key != "type"} for tool in tools if tool]


def _template_variables(row: Json) -> Json:
    variables = _structure(row.pop("chat_template_kwargs", None), dict, "chat_template_kwargs")
    if (thinking := row.pop("enable_thinking", None)) not in (None, ""):
        thinking = {"true": True, "false": False}.get(str(thinking).lower(), thinking)
        variables = variables | {"enable_thinking": thinking}
    if not isinstance(variables.get("enable_thinking"), bool | None):
        raise ValueError("its enable_thinking is neither true nor false")
    return variables


def _conversation(row: Json) -> list[Turn]:
    if row.get("instruction", True) in (None, "") and row.get("input"):
        raise ValueError("its instruction is empty. Fill it in, or move the input there")
    conversation, prompt = _take_one(row, *CONVERSATIONS), _take_one(row, *PROMPTS)
    if conversation is None and _is_conversation(prompt):
        conversation, prompt = prompt, None
    if conversation is None:
        parts = [_text(part, "prompt") for part in (prompt, _take_one(row, *INPUTS)) if part is not None]
        if not "".join(parts).strip():
            raise ValueError("it has no prompt. Give it messages, conversations, prompt or instruction")
        return [{"role": "user", "content": "\n\n".join(parts)}]
    turns = [_turn(turn) for turn in _structure(conversation, list, "messages")]
    if prompt is not None and all(turn["content"] != prompt for turn in turns):
        raise ValueError("it has both messages and a different prompt. Keep one")
    for name in INPUTS:
        text = "" if row.get(name) in _EMPTY else _text(row[name], name)
        if text and all(text not in turn["content"] for turn in turns):
            raise ValueError(f"its messages leave out its {name}. Put that in a turn, or rename it")
    return turns


def _messages(row: Json) -> list[Turn]:
    """The whole conversation, with the expected reply last."""
    messages = _conversation(row)
    start = int(bool(messages) and messages[0]["role"] == "system")
    if (history := _history(row.pop("history", None))) != messages[start : start + len(history)]:
        messages[start:start] = history
    if system := _take_one(row, "system", "system_prompt"):
        text, own = _text(system, "system prompt"), [m for m in messages if m["role"] == "system"]
        if not own:
            messages.insert(0, {"role": "system", "content": text})
        elif all(text not in message["content"] for message in own):
            raise ValueError("it has two different system prompts. Keep one")
    if (reply := _take_one(row, *REPLIES)) is not None:
        if _is_conversation(reply):
            given = [_turn(turn) for turn in reply]
        else:
            given = [{"role": "assistant", "content": _text(reply, "reply")}]
        is_there = messages and len(given) == 1 and given[0].items() <= messages[-1].items()
        messages += [] if is_there else given
    return messages


def read_example(line: int, record: Any) -> Example:
    if isinstance(record, ValueError):
        raise record
    if not isinstance(record, dict):
        raise ValueError("it is not an object")
    row = _fields(record)
    _refuse_attachments(row)
    messages = _messages(row)
    roles = [message["role"] for message in messages]
    if roles[-1:] != ["assistant"] or not messages[-1]["content"].strip():
        raise ValueError("it has no expected reply. Give it a last assistant turn, completion or output")
    if roles[-2:-1] != ["user"]:
        raise ValueError("its expected reply does not follow a user's turn. Give it exactly one reply")
    *prompt, reply = messages
    if "reasoning_content" in reply:
        row["reasoning_content"] = reply["reasoning_content"]
    tools, variables = _tools(_take_one(row, "tools", "functions")), _template_variables(row)
    return Example(line, prompt, reply["content"], row, tools or UNSET, variables or UNSET)
