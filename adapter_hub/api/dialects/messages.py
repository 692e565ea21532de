"""OpenAI's messages, tools and formats, read into a neutral conversation."""

import json
import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from adapter_hub.errors import BadRequest, Unsupported
from adapter_hub.text.chat import Chat, Message, Tool, ToolCall

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh"]
ToolChoice = Literal["auto", "none", "required"] | dict[str, Any]
Content = str | list[str | dict[str, Any]] | None
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(Struct):
    function: _Function
    id: str | None = None


class WireMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


Messages = Annotated[list[WireMessage], Meta(min_length=1)]


def flatten(content: Content, param: str) -> str:
    """Templates disagree about list-form content: some raise, and some render it as nothing."""
    if not isinstance(content, list):
        return content or ""
    texts = []
    for part in content:
        if isinstance(part, dict) and (kind := part.get("type", "text")) not in _TEXT_PARTS:
            raise Unsupported(f"Content of type {str(kind)[:40]} is not supported. Send text only.", param)
        text = part if isinstance(part, str) else part.get("text", part.get("refusal"))
        if not isinstance(text, str):
            raise BadRequest("A text part needs a string in `text`.", param)
        texts.append(text)
    return "".join(texts)


def read_messages(messages: list[WireMessage]) -> list[Message]:
    def call(wire: _Call) -> ToolCall:
        arguments = wire.function.arguments or "{}"
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return ToolCall(wire.id or "", wire.function.name, text)

    return [
        Message(
            "system" if message.role == "developer" else message.role,
            flatten(message.content, "messages"),
            message.reasoning_content,
            [call(wire) for wire in message.tool_calls or []],
            message.tool_call_id,
            message.name,
        )
        for message in messages
    ]


def _function_in(entry: dict[str, Any], param: str) -> dict[str, Any]:
    """Chat nests a function under `function`; Responses does not."""
    if (kind := entry.get("type", "function")) != "function":
        raise Unsupported(f"{param} of type {str(kind)[:40]} is not supported. Only function tools are.", param)
    function = entry.get("function", {key: value for key, value in entry.items() if key != "type"})
    if not isinstance(function, dict) or not re.fullmatch(r"[\w.:-]{1,128}", str(function.get("name") or ""), re.ASCII):
        raise BadRequest("A function needs a `name` of letters, digits, _ . : or -.", param)
    for field, wanted in (("name", str), ("parameters", dict), ("description", str), ("strict", bool)):
        if not isinstance(function.get(field), wanted | None):
            raise BadRequest(f"A function's `{field}` must be a JSON {wanted.__name__}.", param)
    return {key: value for key, value in function.items() if value is not None}


def _schema_in(response_format: dict[str, Any], param: str) -> dict[str, Any] | None:
    kind = response_format.get("type", "text")
    if kind not in ("text", "json_object", "json_schema"):
        raise Unsupported(f"{param}'s type must be text, json_object or json_schema.", param)
    holder = response_format.get("json_schema", response_format)
    schema = holder.get("schema") if isinstance(holder, dict) else None
    if kind == "json_schema" and not isinstance(schema, dict):
        raise BadRequest(f"{param} of type json_schema needs a `schema` object.", param)
    return None if kind == "text" else schema if isinstance(schema, dict) else {"type": "object"}


def read_chat(
    fields: Any,
    messages: list[Message],
    response_format: dict[str, Any],
    format_param: str,
    effort: Effort | None,
) -> Chat:
    """`fields` is a body with `tools`, `tool_choice`, `parallel_tool_calls` and `chat_template_kwargs`."""
    functions = [_function_in(entry, "tools") for entry in fields.tools]
    forced = _function_in(fields.tool_choice, "tool_choice")["name"] if isinstance(fields.tool_choice, dict) else None
    variables = dict(fields.chat_template_kwargs)
    thinking = variables.pop("enable_thinking", None)
    if not isinstance(thinking, bool | None):
        raise BadRequest("enable_thinking must be true or false.", "chat_template_kwargs")
    if effort:
        thinks = effort not in ("none", "minimal")
        thinking = thinks if thinking is None else thinking
        variables.setdefault("reasoning_effort", effort if thinks else "low")
    return Chat(
        messages,
        [Tool(function["name"], function) for function in functions],
        "required" if forced else fields.tool_choice,
        forced,
        fields.parallel_tool_calls,
        _schema_in(response_format, format_param),
        thinking,
        template_variables=variables,
    )
