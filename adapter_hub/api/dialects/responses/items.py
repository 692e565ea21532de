"""The items of a Responses conversation, read into neutral messages."""

import dataclasses
from typing import Any

from msgspec import Struct

from adapter_hub.api.dialects.messages import (
    Content,
    WireMessage,
    check_message_count,
    read_content,
    read_message,
)
from adapter_hub.api.dialects.tools import Origin, Toolset, custom_arguments
from adapter_hub.api.http.fields import FieldSorter, hints, unsupported_type
from adapter_hub.api.http.wire import Json
from adapter_hub.errors import BadRequest
from adapter_hub.text.chat import Message, ToolCall

_HINTS = hints("id status async caller summary encrypted_content name namespace role parsed_arguments")


class _Reasoning(Struct):
    type: str
    content: Content = None


class _Call(Struct):
    type: str
    name: str
    namespace: str | None = None
    call_id: str = ""
    arguments: str = "{}"
    input: str = ""  # a custom tool's


class _Output(Struct):
    type: str
    call_id: str = ""
    output: Content = None


class _Tools(Struct):
    type: str
    tools: list[Any]


_STORED = {"text", "image_url", "source", "url"}.union(
    *(kind.__struct_fields__ for kind in (WireMessage, _Call, _Output, _Tools))
)


class Conversation:
    """An assistant's reasoning, text and calls are separate items here, and one message to a template."""

    def __init__(self, toolset: Toolset, sorter: FieldSorter) -> None:
        self._toolset, self._sorter = toolset, sorter
        self._called: dict[str, str] = {}  # the function of each call's id
        self.messages: list[Message] = []

    def add(self, items: list[Any], param: str) -> None:
        for index, item in enumerate(items):
            self._add_item(item, f"{param}[{index}]")
            check_message_count(len(self.messages), param)

    def _add_item(self, item: Any, where: str) -> None:
        sorter = self._sorter
        kind = (item.get("type") if isinstance(item, dict) else None) or "message"
        if kind == "message":
            message = read_message(item, where, sorter)
            self._called |= {call.id: call.name for call in message.calls}
            self._add_message(message)
        elif kind == "reasoning":
            content = sorter.read(item, _Reasoning, where, _HINTS).content
            thought = read_content("assistant", content, f"{where}.content", sorter)
            if thought.images:
                raise BadRequest(f"{where} is reasoning, which cannot hold an image. Send it as the user's.", where)
            self._add_message(Message("assistant", "", thought.content))
        elif kind in ("function_call", "custom_tool_call"):
            call = sorter.read(item, _Call, where, _HINTS)
            name = self._called[call.call_id] = Origin(call.name, call.namespace).function_name
            arguments = call.arguments if kind == "function_call" else custom_arguments(call.input)
            if not self._assistant_spoke_last:
                self.messages.append(Message("assistant", ""))
            self.messages[-1].calls.append(ToolCall(call.call_id, name, arguments))
        elif kind in ("function_call_output", "custom_tool_call_output"):
            result = sorter.read(item, _Output, where, _HINTS)
            if result.call_id not in self._called:
                raise BadRequest(f"No call has the call_id {result.call_id[:80]!r}. Send it first.", "input")
            called = {"call_id": result.call_id, "name": self._called[result.call_id]}
            self.messages.append(read_content("tool", result.output, f"{where}.output", sorter, **called))
        elif kind == "additional_tools":
            self._toolset.add(sorter.read(item, _Tools, where, _HINTS).tools, f"{where}.tools")
        else:
            raise unsupported_type("An item", kind, where, "Send messages, reasoning, calls and their outputs.")

    @property
    def _assistant_spoke_last(self) -> bool:
        return bool(self.messages) and self.messages[-1].role == "assistant"

    def _add_message(self, message: Message) -> None:
        if message.role == "assistant" and self._assistant_spoke_last:
            last = self.messages[-1]
            if not (message.content or message.reasoning or message.calls or message.images):
                return
            if not (last.content or last.calls or last.images):
                self.messages[-1] = dataclasses.replace(message, reasoning=message.reasoning or last.reasoning)
                return
        self.messages.append(message)

    def forget_earlier_reasoning(self) -> None:
        turn = max((at for at, message in enumerate(self.messages) if message.role == "user"), default=0)
        self.messages[:turn] = [dataclasses.replace(message, reasoning=None) for message in self.messages[:turn]]


def for_storage(item: Json) -> Json:
    """Only what shapes a later prompt. The rest can be far larger than the text."""
    kept = {key: value for key, value in item.items() if key in _STORED}
    for key in ("content", "output"):
        if isinstance(kept.get(key), list):
            kept[key] = [for_storage(part) if isinstance(part, dict) else part for part in kept[key]]
    return kept
