"""Anthropic's turns of content blocks, read into neutral messages."""

import itertools
import json
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from adapter_hub.api.dialects.messages import Content, check_message_count, read_part, read_parts, text_of
from adapter_hub.api.http.fields import FieldSorter, hints
from adapter_hub.api.http.wire import Json
from adapter_hub.errors import BadRequest
from adapter_hub.text.chat import Image, Message, ToolCall

_HINTS = hints("cache_control caller toolset_name signature status")
_ROLE_OF_BLOCK = {"thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Any]


class _Thinking(Struct):
    type: str
    thinking: str


class _Use(Struct):
    type: str
    id: str
    name: str
    input: Json = {}


class _Result(Struct):
    type: str
    tool_use_id: str
    content: Content = None
    is_error: bool = False


def _has_image(parts: list[str | Image]) -> bool:
    return any(isinstance(part, Image) for part in parts)


class _Reader:
    def __init__(self, sorter: FieldSorter) -> None:
        self._sorter = sorter
        self._called: dict[str, str] = {}  # the tool of each call's id

    def _call(self, block: Any, where: str) -> ToolCall:
        use = self._sorter.read(block, _Use, where, _HINTS)
        self._called[use.id] = use.name
        return ToolCall(use.id, use.name, json.dumps(use.input, ensure_ascii=False))

    def _result(self, block: Any, where: str) -> Message:
        result = self._sorter.read(block, _Result, where, _HINTS)
        if result.tool_use_id not in self._called:
            raise BadRequest(f"No tool_use has the id {result.tool_use_id[:80]!r}. Send it first.", where)
        parts = read_parts(result.content, f"{where}.content", self._sorter)
        if result.is_error and not text_of(parts).startswith("Error"):  # templates have no other place for it
            parts.insert(0, "Error: ")
        listed, name = tuple(parts) if _has_image(parts) else (), self._called[result.tool_use_id]
        return Message("tool", text_of(parts), call_id=result.tool_use_id, name=name, parts=listed)

    def messages(self, role: str, turns: list[tuple[str, Turn]]) -> Iterator[Message]:
        """Turns of one role in a row are one turn. Tool results come out first, each as a message."""
        parts: list[str | Image] = []
        thoughts, calls, has_results = [], [], False
        for where, turn in turns:
            blocks, gap = [turn.content] if isinstance(turn.content, str) else turn.content, "\n\n" if parts else ""
            for index, block in enumerate(blocks):
                kind, place = str(block.get("type")) if isinstance(block, dict) else "text", f"{where}.content[{index}]"
                if _ROLE_OF_BLOCK.get(kind, role) != role:
                    raise BadRequest(f"{place} is a {kind} block, which belongs to the {_ROLE_OF_BLOCK[kind]}.", place)
                if kind == "thinking":
                    thoughts.append(self._sorter.read(block, _Thinking, place, _HINTS).thinking)
                elif kind == "redacted_thinking":  # only Anthropic can read it
                    self._sorter.sort({kind: block}, (), hints(kind), f"{where}.content")
                elif kind == "tool_use":
                    calls.append(self._call(block, place))
                elif kind == "tool_result":
                    has_results = True
                    yield self._result(block, place)
                else:
                    part = read_part(block, place, self._sorter)
                    parts.append(gap + part if isinstance(part, str) else part)
                    gap = ""
        if parts or not has_results:
            listed = tuple(parts) if len(parts) > 1 or _has_image(parts) else ()
            yield Message(role, text_of(parts), "\n".join(thoughts) or None, calls, parts=listed)


def read_turns(entries: list[Any], sorter: FieldSorter) -> list[Message]:
    check_message_count(len(entries), "messages")
    places = [f"messages[{index}]" for index in range(len(entries))]
    turns = [(where, sorter.read(entry, Turn, where)) for where, entry in zip(places, entries, strict=True)]
    reader, runs = _Reader(sorter), itertools.groupby(turns, key=lambda pair: pair[1].role)
    return [message for role, run in runs for message in reader.messages(role, list(run))]
