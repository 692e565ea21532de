"""Chat through the official client, and a schema to hold it to."""

import importlib.util
from pathlib import Path

from tests.support.hubs import HELLO

TEMPLATES = sorted(
    path.stem for path in Path(importlib.util.find_spec("trl").origin).parent.glob("chat_templates/*.jinja")
)
ACTION = {
    "type": "object",
    "properties": {"bowler": {"enum": ["pace", "spin"]}, "overs": {"type": "integer", "minimum": 1, "maximum": 4}},
    "required": ["bowler", "overs"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "action", "schema": ACTION, "strict": True}}


def tagged(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def both_ways(hub, **body):
    """The unstreamed reply, after checking that the stream adds up to the same."""
    body = {"messages": HELLO, "temperature": 0, "max_tokens": 200} | body
    whole = hub.openai.chat.completions.create(**body)
    chunks = list(hub.openai.chat.completions.create(**body, stream=True, stream_options={"include_usage": True}))
    for choice in whole.choices:
        own = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert own[0].delta.role == "assistant"
        assert [part.finish_reason for part in own if part.finish_reason] == [choice.finish_reason]
        for field in ("content", "reasoning_content"):
            joined = "".join(getattr(part.delta, field, None) or "" for part in own)
            assert joined == (getattr(choice.message, field, None) or "")
        parts = [call for part in own for call in part.delta.tool_calls or []]
        streamed = [
            (call.function.name, "".join(p.function.arguments for p in parts if p.index == call.index))
            for call in parts
            if call.id
        ]
        assert streamed == calls_of(choice)
        if choice.logprobs:
            tokens = [token.bytes for part in own if part.logprobs for token in part.logprobs.content]
            assert tokens == [token.bytes for token in choice.logprobs.content]
    assert chunks[-1].choices == [] and chunks[-1].usage.total_tokens == whole.usage.total_tokens
    assert chunks[-1].timings["predicted_n"] == whole.usage.completion_tokens
    return whole


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
