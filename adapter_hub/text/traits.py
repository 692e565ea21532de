"""What a chat template does, found by rendering samples rather than by reading it."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from adapter_hub.errors import AdapterRefused
from adapter_hub.text.chat import Message, ToolCall, for_template
from adapter_hub.text.templates import Renderer, RunawayTemplate, TemplateFailed

CallStyle = Literal["tagged", "bare", "harmony"]  # Qwen's <tool_call>, Llama's plain JSON, gpt-oss's channels

_QUESTION = {"role": "user", "content": "What is sampled?"}
_ANSWER = "SampledAnswer"
_SYSTEMS = ("FirstSystem", "SecondSystem")
_TOOL = {"name": "sampled_tool", "description": "A tool.", "parameters": {"type": "object", "properties": {}}}


@dataclass(frozen=True)
class Traits:
    empty_block: str | None  # as the template spells it in a finished turn
    after_answer: str
    keeps_systems: bool  # some templates show only the first system message, or only the last
    lists_tools: bool
    arguments_as_text: bool
    call_style: CallStyle


def find_traits(renderer: Renderer, templates: dict[str, str], named_tokens: dict[str, str]) -> Traits:
    def render(*messages: dict[str, Any], name: str = "default", **variables: Any) -> str:
        source = templates.get(name, templates["default"])
        return renderer.render(source, named_tokens | {"messages": messages, "tools": None} | variables)

    def attempt(*messages: dict[str, Any], **variables: Any) -> str:
        try:
            return render(*messages, **variables)
        except RunawayTemplate:
            raise
        except TemplateFailed:
            return ""

    tools = [{"type": "function", "function": _TOOL}]
    call = Message("assistant", "", calls=[ToolCall("call12345", "called_tool", '{"key": 1}')])
    try:
        prompt = render(_QUESTION, add_generation_prompt=True)
        before, _, after = attempt(_QUESTION, {"role": "assistant", "content": _ANSWER}).partition(_ANSWER)
        systems = attempt(*({"role": "system", "content": text} for text in _SYSTEMS), _QUESTION)
        listed = attempt(_QUESTION, name="tool_use", tools=tools, add_generation_prompt=True)
        as_object = attempt(_QUESTION, for_template(call, False), name="tool_use", tools=tools)
    except TemplateFailed as error:
        raise AdapterRefused(f"The chat template cannot render a plain question. {error}") from error
    block = re.search(r"<think>\s*</think>\s*$", before[-200:])
    style: CallStyle = "tagged"
    if prompt.endswith("<|start|>assistant"):
        style = "harmony"
    elif '"parameters": {"key"' in as_object:
        style = "bare"
    return Traits(
        empty_block=block[0] if block else None,
        after_answer=after,
        keeps_systems=all(text in systems for text in _SYSTEMS),
        lists_tools="sampled_tool" in listed and (style != "tagged" or "<tool_call>" in listed),
        arguments_as_text="called_tool" not in as_object,
        call_style=style,
    )
