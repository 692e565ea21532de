"""An example as what a request would bring."""

import json
from collections.abc import Sequence

from adapter_hub.evals.examples import Example
from adapter_hub.evals.turns import Json, Turn
from adapter_hub.text.chat import Chat, Message, Tool, ToolCall


def _call(call: Json) -> ToolCall:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return ToolCall(call["id"], call["function"]["name"], text)


def _message(turn: Turn) -> Message:
    calls = list(map(_call, turn.get("tool_calls", [])))
    reasoning, call_id, name = (turn.get(key) for key in ("reasoning_content", "tool_call_id", "name"))
    return Message(turn["role"], turn["content"], reasoning, calls, call_id, name)


def prompt_of(example: Example, reply: Sequence[Turn] = ()) -> Chat | str:
    turns = [*example.messages, *reply]
    if example.raw:
        return "".join(turn["content"] for turn in turns)
    variables = dict(example.chat_template_kwargs or {})
    return Chat(
        list(map(_message, turns)),
        [Tool(tool["name"], tool) for tool in example.tools or []],
        thinking=variables.pop("enable_thinking", None),
        template_variables=variables,
        continue_final_message=False,
    )
