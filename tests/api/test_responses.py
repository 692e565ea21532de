"""The Responses API, checked against the types of OpenAI and of Open Responses."""

import json

import openai
import pytest
from openai.types.responses import Response
from openresponses_types import types

from adapter_hub.errors import OutOfMemory
from tests.api.helpers import stream
from tests.support import tiny
from tests.support.chats import ACTION, tagged
from tests.support.hubs import HELLO, events_in, running_hub, saying

TOOLS = [{"type": "function", "name": "bowl", "description": "Bowl.", "parameters": ACTION}]
SAID = f"<think>\nHm.\n</think>\n\nOn it.\n{tagged('bowl', '{}')}"


def without_ids(output):
    return [{key: value for key, value in item.items() if not key.endswith("id")} for item in output]


def test_the_stream_is_valid_in_order_and_adds_up_to_the_unstreamed_body(served):
    body = {"model": "qwen2_5", "input": "hello", "tools": TOOLS, "metadata": {"run": "7"}, "top_logprobs": 1}
    with saying(served, SAID):
        whole, events = served.ok("POST", "/v1/responses", **body), stream(served, **body)
        with served.openai.responses.stream(model="qwen2_5", input="hello", tools=TOOLS) as helper:
            assert helper.get_final_response().output_text == "On it."
    types.ResponseResource.model_validate(whole)
    assert [item["type"] for item in whole["output"]] == ["reasoning", "message", "function_call"]
    assert events[-1]["type"] == "response.completed"
    assert without_ids(events[-1]["response"]["output"]) == without_ids(whole["output"])
    texts = {}
    for event in events:
        if event["type"] == "response.output_item.added":
            texts[event["item"]["id"]] = ""
        elif event["type"].endswith(".delta"):
            texts[event["item_id"]] += event["delta"]
    assert list(texts.values()) == ["Hm.", "On it.", "{}"] and whole["metadata"] == {"run": "7"}
    Response.model_validate(whole)
    debugging = served.ok("POST", "/v1/responses", input="a", max_output_tokens=1, metadata={"debug": True})
    assert debugging["metadata"] == {"debug": True}  # as gpt-oss's pages send it


def test_logprobs_are_pefts_in_the_body_the_stream_and_the_store(served, base, adapters):
    body = {"model": "a", "temperature": 0, "top_logprobs": 3}
    wanted = served.chat(**body, max_tokens=12, return_token_ids=True)
    prompt, ids = wanted["prompt_token_ids"], wanted["choices"][0]["token_ids"]
    rows = tiny.logprobs(tiny.reference(base, adapters[0]), prompt + ids)[len(prompt) - 1 : -1]
    whole = served.ok("POST", "/v1/responses", **body, input=HELLO, max_output_tokens=12)
    events = stream(served, **body, input=HELLO, max_output_tokens=12)
    stored = served.get(f"/v1/responses/{whole['id']}").json()
    streamed = [entry for event in events if event["type"].endswith("text.delta") for entry in event["logprobs"]]
    for entries in (streamed, *(reply["output"][0]["content"][0]["logprobs"] for reply in (whole, stored))):
        for entry, row, token in zip(entries, rows, ids, strict=True):
            assert entry["logprob"] == pytest.approx(row[token].item(), abs=1e-3)
            tops = [top["logprob"] for top in entry["top_logprobs"]]
            assert tops == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)


@pytest.mark.parametrize("text", ["🏏 hello 🏏", "hello hello hello hello hello\n\nworld <b>"])
def test_a_texts_logprobs_spell_that_text_even_where_a_token_has_no_text_yet(served, text):
    body = {"model": "qwen3", "input": text, "tools": TOOLS, "include": ["message.output_text.logprobs"]}
    body["reasoning"] = {"effort": "high"}
    with saying(served, f"<think>\n{text}\n</think>\n\n{text}\n{tagged('bowl', '{}')}"):
        replies = [served.ok("POST", "/v1/responses", **body), stream(served, **body)[-1]["response"]]
    for reply in replies:
        (part,) = reply["output"][1]["content"]
        assert b"".join(bytes(entry["bytes"]) for entry in part["logprobs"]).decode() == part["text"] == text


def test_a_stored_response_continues_as_its_items_sent_back_would(served):
    def prompt_of_next(**body):
        prompts = []
        served.puppet.before_step = lambda chunks: prompts.append(chunks[0].job.prompt)
        served.openai.responses.create(model="qwen2_5", tools=TOOLS, max_output_tokens=1, store=False, **body)
        served.puppet.before_step = None
        return served.ok("POST", "/detokenize", tokens=prompts[0])["content"]

    with saying(served, SAID):
        first = served.openai.responses.create(model="qwen2_5", input="hello", instructions="Once.", tools=TOOLS)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "wicket"}
    chained = prompt_of_next(previous_response_id=first.id, input=[result])
    assert chained == prompt_of_next(input=[{"role": "user", "content": "hello"}, *first.output, result])
    assert f"On it.\n{tagged('bowl', '{}')}" in chained and "wicket" in chained and "Once." not in chained
    assert served.openai.responses.retrieve(first.id) == first
    with pytest.raises(openai.BadRequestError, match="stream"):
        served.openai.responses.retrieve(first.id, stream=True)
    served.openai.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        served.openai.responses.retrieve(first.id)
    assert (
        served.refusal("/v1/responses", 400, input="a", previous_response_id=first.id)["param"]
        == "previous_response_id"
    )


def test_responses_outlive_a_restart_until_their_retention_ends(base, tmp_path):
    body = {"input": "a", "max_output_tokens": 2, "ignore_eos": True}
    with running_hub(base, tmp_path) as hub:
        kept, unstored = (hub.ok("POST", "/v1/responses", store=store, **body)["id"] for store in (True, False))
        assert stream(hub, **body)[-1]["type"] == "response.incomplete"
    with running_hub(base, tmp_path, cut_response_event="completed") as hub:
        assert [hub.get(f"/v1/responses/{one}").status_code for one in (kept, unstored)] == [200, 404]
        last = stream(hub, **body)[-1]
        assert (last["type"], last["response"]["status"]) == ("response.completed", "incomplete")
    with running_hub(base, tmp_path, response_days=0) as hub:
        assert hub.server.service.hub.catalog.database.query("SELECT * FROM responses") == []


def test_a_text_format_is_enforced(served):
    text = {"format": {"type": "json_schema", "name": "action", "schema": ACTION, "strict": True}}
    done = stream(served, model="qwen3", input="hello", text=text)[-1]["response"]
    assert set(json.loads(done["output"][0]["content"][0]["text"])) == {"bowler", "overs"}
    assert done["text"]["format"]["schema"] == ACTION


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"tools": [{"type": "browser_search"}], "tool_choice": "required"}, "browser_search"),
        ({"tools": TOOLS, "tool_choice": {"type": "code_interpreter"}}, "code_interpreter"),
        ({"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [{"type": "mcp"}]}}, "mcp"),
        ({"tools": [{"name": "a__b"}, {"type": "namespace", "name": "a", "tools": [{"name": "b"}]}]}, "a__b"),
        ({"background": True}, "background"),
        ({"truncation": "auto", "input": "hello world " * 5000}, "prompt is too long"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        ({"input": [{"type": "function_call_output", "call_id": "lost", "output": ""}]}, "lost"),
    ],
)
def test_what_cannot_be_done_is_a_400_by_name(served, body, named):
    assert named in served.refusal("/v1/responses", 400, **{"input": "a"} | body)["message"]


def test_an_error_in_a_stream_keeps_each_dialects_shape(hub):
    def fail(chunks):
        raise OutOfMemory("full")

    hub.puppet.before_step = fail
    assert [event["type"] for event in stream(hub, input="a")[-2:]] == ["error", "response.failed"]
    assert events_in(hub.post("/completion", json={"prompt": "a", "stream": True}))[-1]["error"]["code"] == 503
    with pytest.raises(openai.APIError, match="full"):
        list(hub.openai.completions.create(model="base", prompt="a", stream=True))
