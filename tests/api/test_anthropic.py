"""Anthropic's Messages API, through its own client with strict validation on."""

import json

import anthropic
import pytest
from pydantic import BaseModel, Field

from adapter_hub.errors import OutOfMemory
from tests.api.helpers import job_of
from tests.support.chats import ACTION, tagged
from tests.support.hubs import HELLO, running_hub, saying

TOOLS = [{"name": "bowl", "description": "Bowl.", "input_schema": ACTION}]
ARGUMENTS = {"bowler": "spin", "overs": 2}


def client_of(hub, key="none"):
    return anthropic.Anthropic(base_url=hub.url, api_key=key, max_retries=0, _strict_response_validation=True)


@pytest.fixture(scope="module")
def claude(served):
    return client_of(served)


def both_ways(client, **body):
    """The unstreamed message, after checking that the stream adds up to the same."""
    body = {"model": "qwen2_5", "messages": HELLO, "max_tokens": 200, "extra_body": {"temperature": 0}} | body

    def summary(message):
        blocks = [
            block.model_dump(include={"type", "text", "thinking", "signature", "name", "input"})
            for block in message.content
        ]
        prompt_tokens = message.usage.input_tokens + message.usage.cache_read_input_tokens
        return blocks, message.stop_reason, message.stop_sequence, prompt_tokens, message.usage.output_tokens

    whole = client.messages.create(**body)
    with client.messages.stream(**body) as stream:
        assert summary(stream.get_final_message()) == summary(whole)
    return whole


def test_a_message_is_the_chat_completion_of_the_same_conversation(served, claude):
    system = [{"type": "text", "text": "Be brief. " * 9, "cache_control": {"type": "ephemeral"}}]
    message = both_ways(claude, model="a", system=system, max_tokens=8)
    chat = served.chat(model="a", messages=[{"role": "system", "content": system[0]["text"]}, *HELLO])
    assert [block.text for block in message.content] == [chat["choices"][0]["message"]["content"]]
    assert (message.stop_reason, message.model, message.usage.output_tokens) == ("max_tokens", "a", 8)
    again = claude.messages.create(model="a", system=system, messages=HELLO, max_tokens=1).usage
    counted = claude.messages.count_tokens(model="a", system=system, messages=HELLO).input_tokens
    assert again.input_tokens + again.cache_read_input_tokens == counted == chat["usage"]["prompt_tokens"]
    assert again.cache_read_input_tokens > 0 and "a" in [model.id for model in claude.models.list()]


def test_a_tool_loop_with_thinking_gives_the_prompt_that_chat_would(served, claude):
    with saying(served, f"<think>\nHm.\n</think>\n\nOn it.\n{tagged('bowl', json.dumps(ARGUMENTS))}"):
        first = both_ways(claude, model="qwen3", tools=TOOLS, thinking={"type": "enabled", "budget_tokens": 1024})
    thinking, text, use = first.content
    assert (thinking.thinking, text.text, use.name, use.input) == ("Hm.", "On it.", "bowl", ARGUMENTS)
    assert first.stop_reason == "tool_use"

    result = {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": "wet"}]}
    turns = [
        {"role": "assistant", "content": first.to_dict()["content"]},
        {"role": "user", "content": [result | {"is_error": True}]},
    ]
    job = job_of(served, "/v1/messages", model="qwen3", tools=TOOLS, messages=HELLO + turns, max_tokens=1)
    call = {"id": use.id, "function": {"name": "bowl", "arguments": ARGUMENTS}}
    as_chat = [
        {"role": "assistant", "content": "On it.", "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": use.id, "content": "Error: wet"},
    ]
    tools = [{"type": "function", "function": {"name": "bowl", "description": "Bowl.", "parameters": ACTION}}]
    wanted = served.prompt(model="qwen3", tools=tools, messages=HELLO + as_chat)
    assert job.prompt == wanted["tokens"] and "Hm." in wanted["prompt"]


def test_a_forced_tool_and_an_output_format_are_enforced(claude):
    class Action(BaseModel):
        overs: int = Field(json_schema_extra={"enum": [1, 2]})

    off = {"model": "qwen3", "thinking": {"type": "disabled"}}
    for choice in ({"type": "tool", "name": "bowl"}, {"type": "any", "disable_parallel_tool_use": True}):
        (use,) = both_ways(claude, tools=TOOLS, tool_choice=choice, **off).content
        assert (use.name, set(use.input)) == ("bowl", {"bowler", "overs"})
    (cut,) = claude.messages.create(messages=HELLO, max_tokens=34, tools=TOOLS, tool_choice=choice, **off).content
    assert cut.input["INVALID_JSON"].startswith("{")
    parsed = claude.messages.parse(messages=HELLO, max_tokens=200, output_format=Action, **off)
    assert parsed.parsed_output.overs in (1, 2)


def test_stop_sequences_are_named_and_a_last_assistant_turn_is_continued(served, claude):
    with saying(served, "one END two"):
        stopped, ended = both_ways(claude, stop_sequences=["END"]), both_ways(claude)
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("one ", "stop_sequence", "END")
    assert (ended.stop_reason, ended.stop_sequence) == ("end_turn", None)
    prefilled = [*HELLO, {"role": "assistant", "content": "The"}]
    wanted = served.prompt(model="a", messages=prefilled, continue_final_message=True)
    assert wanted["prompt"].endswith("assistant\nThe")
    assert claude.messages.count_tokens(model="a", messages=prefilled).input_tokens == len(wanted["tokens"])


def test_a_server_tool_is_left_out_unless_it_is_required(claude):
    body = {"model": "a", "messages": HELLO, "max_tokens": 1}
    search = [{"type": "web_search_20250305", "name": "web_search"}]
    raw = claude.messages.with_raw_response.create(**body, tools=search)
    assert raw.headers["x-adapter-hub-ignored"] == "tools.web_search_20250305"
    for choice in ({"type": "any"}, {"type": "tool", "name": "web_search"}):
        with pytest.raises(anthropic.BadRequestError, match="web_search_20250305"):
            claude.messages.create(**body, tools=search, tool_choice=choice)


def test_errors_have_anthropics_shape(base, tmp_path):
    def refusal(error, client, **body):
        with pytest.raises(error) as caught:
            list(client.messages.create(**{"model": "base", "messages": HELLO, "max_tokens": 1} | body, stream=True))
        assert caught.value.body["type"] == "error"
        return caught.value.body["error"]

    def fail(chunks):
        raise OutOfMemory("full")

    with running_hub(base, tmp_path, api_key="secret", max_seq=64) as hub:
        client = client_of(hub, "secret")
        assert refusal(anthropic.AuthenticationError, client_of(hub))["type"] == "authentication_error"
        assert refusal(anthropic.NotFoundError, client, model="claude")["type"] == "not_found_error"
        long = [{"role": "user", "content": "hello world " * 99}]
        assert "prompt is too long" in refusal(anthropic.BadRequestError, client, messages=long)["message"]
        assert client.messages.count_tokens(model="base", messages=long).input_tokens > 64
        hub.puppet.before_step = fail
        assert refusal(anthropic.APIStatusError, client)["type"] == "overloaded_error"
