"""Chat completions through the official client."""

import gzip
import json

import openai
import pytest
import zstandard

from tests.support import tiny
from tests.support.chats import ACTION, both_ways, tagged
from tests.support.hubs import HELLO, events_in, running_hub, saying

BOWL = {"type": "function", "function": {"name": "bowl", "parameters": ACTION}}


def test_a_reply_is_the_adapters_greedy_text_with_pefts_logprobs_and_true_usage(served, base, adapters):
    reply = both_ways(served, model="a", max_completion_tokens=12, logprobs=True, top_logprobs=3)
    model, ids = tiny.reference(base, adapters[0]), served.prompt(model="a")["tokens"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(ids), 12)
    for token in reply.choices[0].logprobs.content:
        wanted = tiny.logprobs(model, ids)[-1]
        ids.append(wanted[: len(tiny.make_tokenizer())].argmax().item())
        assert token.logprob == pytest.approx(wanted[ids[-1]].item(), abs=1e-3)
        assert [top.logprob for top in token.top_logprobs] == pytest.approx(wanted.topk(3).values.tolist(), abs=1e-3)
    assert reply.choices[0].message.content == tiny.make_tokenizer().decode(ids[-12:], skip_special_tokens=True)
    assert reply.model == "a" and reply.system_fingerprint.startswith(served.ok("GET", "/admin/adapters/a")["digest"])


def test_the_fingerprint_changes_with_the_precision(served, base, tmp_path):
    with running_hub(base, tmp_path, dtype="bfloat16") as other:
        prints = [
            hub.chat(model=model)["system_fingerprint"]
            for hub, model in ((served, "a"), (served, "base"), (other, "base"))
        ]
    assert len(set(prints)) == 3


def test_seeds_repeat_and_samples_differ(served):
    options = {"model": "a", "temperature": 1, "top_p": 0.95, "max_tokens": 12, "n": 3, "messages": HELLO * 6}
    first, again, other = ([c.message.content for c in both_ways(served, seed=s, **options).choices] for s in (1, 1, 2))
    assert first == again and len({*first, *other}) == 6
    assert (
        served.text(model="a", temperature=5, top_k=1)
        == served.text(model="a", temperature=5, min_p=1)
        == served.text(model="a")
    )


def test_the_base_answers_to_its_name_to_base_and_by_default(served, base):
    replies = [served.chat(model=name) for name in ("base", "tiny-qwen3", base, None, "")]
    assert {(reply["model"], reply["adapter"]) for reply in replies} == {("tiny-qwen3", None)}


ROUTES = {
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 1},
    "/v1/completions": {"prompt": "a"},
    "/v1/responses": {"input": "a", "max_output_tokens": 1},
    "/v1/messages": {"messages": HELLO, "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/completions": {"prompt": "a", "n_predict": 1},
    "/completion": {"prompt": "a", "n_predict": 1},
    "/v1/systemone": {"state": "a", "questions": {"q": {"type": "noul"}}},
    "/apply-template": {"messages": HELLO},
    "/tokenize": {"content": "a"},
    "/detokenize": {"tokens": [20]},
}


@pytest.mark.parametrize("path", ROUTES)
def test_a_mistyped_model_is_a_404_and_a_reply_names_what_ran(served, path):
    missing = served.post(path, json=ROUTES[path] | {"model": "qwen2-5", "stream": True})
    assert missing.status_code == 404 and "Did you mean qwen2_5" in missing.text
    found = served.post(path, json=ROUTES[path] | {"model": "b"})
    assert found.json()["model"] == "b" and found.json()["adapter"]["digest"] == found.headers["x-adapter-hub-digest"]


def test_unknown_names_can_fall_back_to_the_default_model(base, adapters, tmp_path):
    options = {"adapters": (("team/a", str(adapters[0])),), "default_model": "team/a", "unknown_model": "default"}
    with running_hub(base, tmp_path, **options) as hub:
        assert hub.chat(model="local-model")["model"] == "team/a"
        hub.refusal("/v1/chat/completions", 404, model="team/a@9", messages=HELLO)
        listing = hub.get("/models/").json()
        assert [(m["id"], m["parent"]) for m in listing["data"]] == [("team/a", "tiny-qwen3"), ("tiny-qwen3", None)]
        assert all(isinstance(value, str) for entry in listing["models"] for value in entry.values())
        assert hub.openai.models.retrieve("team/a").parent == hub.get("/v1/models/team/a").json()["parent"]


def test_max_tokens_is_clamped_to_the_room_left_and_a_prompt_with_no_room_is_refused(base, tmp_path):
    with running_hub(base, tmp_path, max_seq=48) as hub:
        reply = hub.chat(max_tokens=131072, ignore_eos=True)
        assert reply["usage"]["total_tokens"] == 48 and reply["choices"][0]["finish_reason"] == "length"
        with pytest.raises(openai.BadRequestError, match="--max-seq") as refused:
            hub.openai.chat.completions.create(model="base", messages=HELLO * 9, stream=True)
        assert refused.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("model", "said", "reasoning", "content"),
    [
        ("qwen3", "hi", None, "hi"),
        ("deepseek_r1_distill", "x</think>y", "x", "y"),
        ("deepseek_r1_distill", "still going <", "still going <", ""),
        ("a", "<think>\nx\n</think>\n\ny <think>", "x", "y <think>"),
        ("a", " <thin air", None, " <thin air"),
        ("a", "<tool_call>{}</tool_call>\n", None, "<tool_call>{}</tool_call>\n"),
        ("gptoss", "<|channel|>analysis<|message|>x<|end|><|start|>assistant<|channel|>final<|message|>y", "x", "y"),
    ],
)
def test_reasoning_is_told_from_content(served, model, said, reasoning, content):
    with saying(served, said, "<|endoftext|>"):
        (choice,) = both_ways(served, model=model).choices
    assert (getattr(choice.message, "reasoning_content", None), choice.message.content) == (reasoning, content)
    assert choice.finish_reason == "stop"


def test_an_emoji_over_several_tokens_streams_whole_even_when_cut(served):
    with saying(served, "🏏🏏"):
        texts = [both_ways(served, model="a", max_tokens=limit).choices[0].message.content for limit in (4, 6, 9)]
    assert texts == ["🏏", "🏏\ufffd", "🏏🏏"]


def test_stop_strings_cut_across_tokens_and_are_not_counted_past(served):
    with saying(served, "one; EN two END three END"):
        reply = both_ways(served, model="a", stop=["END", "never"])
        assert both_ways(served, model="a", stop="ENDING").choices[0].message.content.endswith("three END")
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("one; EN two ", "stop")
    assert reply.usage.completion_tokens == len(served.ok("POST", "/tokenize", content="one; EN two END")["tokens"])


def test_bodies_are_read_whatever_their_type_or_compression(served):
    nulls = dict.fromkeys(("stop", "n", "tools", "seed", "stream", "logit_bias", "user", "response_format"))
    raw = json.dumps({"model": "a", "messages": HELLO, "max_tokens": 8, "temperature": 0} | nulls).encode()
    sendings = [
        (raw, {"content-type": "application/x-www-form-urlencoded"}),
        (b"\xef\xbb\xbf" + raw, {"content-type": "text/plain"}),
        (gzip.compress(raw), {"content-encoding": "gzip"}),
        (zstandard.compress(raw), {"content-encoding": "zstd"}),
    ]
    for content, headers in sendings:
        reply = served.post("/chat/completions", content=content, headers=headers).json()
        assert reply["choices"][0]["message"]["content"] == served.text(model="a")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("best_of", 3),
        ("mirostat", 2),
        ("grammar", "root ::= x"),
        ("functions", [{}]),
        ("modalities", ["audio"]),
        ("lora", [{"id": 999, "scale": 1}]),
        ("temperature", -1),
        ("top_p", "high"),
        ("logit_bias", {"-1": 1}),
        ("n", 0),
        ("messages", []),
        ("messages", [{"role": "user", "content": [{"type": "image_url"}]}]),
        ("tools", [{"type": "custom", "custom": {"name": "patch"}}]),
        ("tool_choice", "required"),
        ("tool_choice", {"type": "web_search"}),
        ("response_format", {"type": "yaml"}),
    ],
)
def test_a_field_that_cannot_be_honoured_is_a_400_that_names_it(served, field, value):
    error = served.refusal("/v1/chat/completions", 400, **{"messages": HELLO, field: value})
    assert (error["param"], error["type"]) == (field, "invalid_request_error")


def test_neutral_values_hints_and_unknown_fields_pass_and_are_named_in_a_header(served):
    body = {"messages": HELLO, "max_tokens": 1, "best_of": 1, "user": "x", "stream": True, "my_trace": 1}
    response = served.post("/v1/chat/completions", json=body)
    assert response.headers["x-adapter-hub-ignored"] == "best_of, user, my_trace"
    assert "timings" in events_in(response)[-1] and response.text.endswith("\n\ndata: [DONE]\n\n")


def strict(hub):
    return openai.OpenAI(base_url=f"{hub.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True)


def test_replies_and_chunks_pass_the_sdks_strict_validation_and_the_role_comes_alone(served):
    body = {"model": "qwen3", "messages": HELLO, "tools": [BOWL], "n": 2, "logprobs": True, "top_logprobs": 1}
    client, options = strict(served), {"include_usage": True}
    with saying(served, f"<think>\nHm.\n</think>\n\nOn it.\n{tagged('bowl', '{}')}"):
        assert client.chat.completions.create(**body).choices[1].finish_reason == "tool_calls"
        first, *rest = client.chat.completions.create(**body, stream=True, stream_options=options)
    assert first.choices[0].delta.to_dict() == {"role": "assistant", "content": ""} and rest[-1].usage
    assert client.completions.create(model="a", prompt="a", logprobs=1).choices[0].logprobs.tokens
    assert client.models.retrieve("a") in list(client.models.list())


def test_a_completion_is_stored_only_if_asked(served):
    client = strict(served).chat.completions
    body = {"model": "a", "messages": HELLO, "max_tokens": 4, "temperature": 0}
    whole, unstored = client.create(**body, store=True, metadata={"run": "7"}), client.create(**body)
    *_, streamed = client.create(**body, store=True, stream=True)
    assert client.retrieve(whole.id).choices == client.retrieve(streamed.id).choices == whole.choices
    assert client.retrieve(whole.id).metadata == {"run": "7"} and client.delete(whole.id).deleted
    for gone in (whole, unstored):
        served.refusal(f"/v1/chat/completions/{gone.id}", 404, "GET")
    served.refusal(f"/v1/responses/{streamed.id}", 404, "GET")


def test_allowed_tools_limit_the_calls_and_leave_the_prompt_alone(served):
    tools = [{"type": "function", "function": BOWL["function"] | {"name": name}} for name in ("bat", "bowl", "field")]
    body = {"model": "qwen3", "tools": [*tools, {"type": "web_search"}], "reasoning_effort": "none"}
    for tool in tools:
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool]}}
        reply = both_ways(served, **body, tool_choice=choice, parallel_tool_calls=False)
        assert [call.function.name for call in reply.choices[0].message.tool_calls] == [tool["function"]["name"]]
    assert served.prompt(**body, tool_choice=choice) == served.prompt(**body | {"tools": tools})


def test_a_keyword_that_cannot_be_enforced_is_refused_only_under_strict(served):
    path = {"type": "object", "properties": {"file": {"type": "string", "format": "path"}}, "required": ["file"]}
    for is_strict, status in ((False, 200), (True, 400)):
        function = {"name": "read", "parameters": path, "strict": is_strict}
        body = {"messages": HELLO, "max_tokens": 1, "tools": [{"function": function}], "tool_choice": "required"}
        assert served.post("/v1/chat/completions", json=body).status_code == status


def test_an_assistants_reasoning_is_read_under_either_name(served):
    def prompt(field):
        turn = {"role": "assistant", field: "Hm.", "tool_calls": [{"function": {"name": "bowl"}}]}
        return served.prompt(model="qwen3", messages=[*HELLO, turn, {"role": "tool", "content": "wet"}])["prompt"]

    assert "Hm." in prompt("reasoning") == prompt("reasoning_content")
