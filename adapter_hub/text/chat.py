"""A conversation in neutral form, and the dictionaries that templates expect of it."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from adapter_hub.errors import BadRequest


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    reasoning: str | None = None
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str | None = None
    name: str | None = None
    parts: tuple[str, ...] = ()  # the texts that `content` joins, where the client sent a list


@dataclass(frozen=True)
class Tool:
    name: str
    definition: dict[str, Any]  # as the client wrote it, in its order, since templates print it

    @property
    def parameters(self) -> dict[str, Any]:
        return self.definition.get("parameters") or {
            "type": "object",
            "properties": {},
            "additionalProperties": False,
        }


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None
    parallel_calls: bool = True
    schema: dict[str, Any] | None = None  # for the reply's content
    thinking: bool | None = None  # None follows the model's policy
    answer_at_once: bool = False  # as `thinking=False`, but adds no block to a template that has none
    template_variables: dict[str, Any] = field(default_factory=dict)
    allowed_tools: frozenset[str] | None = None  # the prompt lists all tools, and only these may be called
    continue_final_message: bool | None = None  # None follows the model's setting
    add_generation_prompt: bool | None = None  # None adds one unless the last message is continued

    @property
    def callable_tools(self) -> list[Tool]:
        if self.tool_choice == "none":
            return []
        allowed = {self.forced_tool} if self.forced_tool else self.allowed_tools
        return [tool for tool in self.tools if allowed is None or tool.name in allowed]

    def __post_init__(self) -> None:
        if self.tool_choice == "required" and not self.callable_tools:
            wanted = f"names {self.forced_tool}, which is not in" if self.forced_tool else "is required, with no"
            raise BadRequest(f"tool_choice {wanted} tools. Add the tool, or change tool_choice.", "tool_choice")


def _arguments(call: ToolCall, as_text: bool) -> Any:
    try:
        return call.arguments if as_text else json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):
        return call.arguments  # a call that was cut short is shown as it was written


def for_template(message: Message, arguments_as_text: bool) -> dict[str, Any]:
    entry: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.reasoning:
        entry |= {"reasoning_content": message.reasoning, "thinking": message.reasoning}
    if message.calls:
        entry["tool_calls"] = [
            {
                "id": c.id,
                "type": "function",
                "function": {"name": c.name, "arguments": _arguments(c, arguments_as_text)},
            }
            for c in message.calls
        ]
    return entry | {key: value for key, value in (("tool_call_id", message.call_id), ("name", message.name)) if value}


def merge_systems(messages: list[Message]) -> list[Message]:
    systems = [message.content for message in messages if message.role == "system"]
    others = [message for message in messages if message.role != "system"]
    return [Message("system", "\n\n".join(systems)), *others] if systems else others


def spell_out_tools(messages: list[Message], tools: list[Tool]) -> list[Message]:
    """For a template that knows nothing of tools: the tools, calls and results as plain turns."""
    spelled = []
    for message in messages:
        calls = [
            json.dumps({"name": c.name, "arguments": _arguments(c, False)}, ensure_ascii=False) for c in message.calls
        ]
        text = "\n".join(filter(None, [message.content, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]))
        if message.role == "tool":
            spelled.append(Message("user", f"<tool_response>\n{text}\n</tool_response>"))
        else:
            spelled.append(Message(message.role, text, message.reasoning))
    if tools:
        listing = "\n".join(json.dumps(tool.definition, ensure_ascii=False) for tool in tools)
        guide = (
            f"These functions are available:\n{listing}\n\nTo call one, write:\n"
            '<tool_call>\n{"name": "the function", "arguments": {"an argument": "its value"}}\n</tool_call>'
        )
        own = [spelled.pop(0).content] if spelled[0].role == "system" else []
        spelled.insert(0, Message("system", "\n\n".join([*own, guide])))
    return spelled
