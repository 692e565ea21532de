"""OpenAI's text completions, llama-server's routes and /v1/score."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import tiny
from tests.support.hubs import HELLO, PROBE, events_in, running_hub, saying


def test_prompts_may_be_text_ids_or_lists_of_either(served):
    texts = ["hello world", "the quick brown"]
    ids = [served.ok("POST", "/tokenize", content=text)["tokens"] for text in texts]

    def complete(prompt, **more):
        reply = served.openai.completions.create(model="a", prompt=prompt, temperature=0, **more)
        return [choice.text for choice in reply.choices]

    wanted = complete(texts[0]) + complete(ids[1])
    assert complete(texts) == complete(ids) == wanted
    assert complete(texts, n=2) == [wanted[0]] * 2 + [wanted[1]] * 2
    assert served.refusal("/v1/completions", 400, prompt=[1, "a"])["param"] == "prompt"


def test_echo_scores_the_prompt_and_the_stream_adds_up_to_the_same(served, expected):
    body = {"model": "a", "prompt": PROBE, "max_tokens": 5, "temperature": 0, "echo": True, "logprobs": 2}
    (whole,) = served.openai.completions.create(**body).choices
    parts = [chunk.choices[0] for chunk in served.openai.completions.create(**body, stream=True)]
    assert whole.logprobs.token_logprobs[0] is None and whole.logprobs.token_logprobs[1:10] == expected[0]
    assert whole.text.startswith(tiny.make_tokenizer().decode(PROBE)) and whole.text == "".join(p.text for p in parts)
    for field in ("tokens", "text_offset"):
        assert getattr(whole.logprobs, field) == [value for part in parts for value in getattr(part.logprobs, field)]


def test_startlux_gets_raw_logprobs_up_to_the_whole_vocabulary_sixteen_at_a_time(served, base):
    body = {"prompt": PROBE * 4, "n_predict": 1, "temperature": -1, "cache_prompt": False}
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda n: served.ok("POST", "/completion", n_probs=n, **body), [256] * 15 + [10**6]))
    wanted = tiny.logprobs(tiny.reference(base), PROBE * 4)[-1]
    tops = [reply["completion_probabilities"][0]["top_logprobs"] for reply in replies]
    assert [len(top) for top in tops] == [256] * 15 + [tiny.VOCAB]
    assert [entry["logprob"] for entry in tops[-1]] == pytest.approx(
        [wanted[e["id"]].item() for e in tops[-1]], abs=1e-3
    )
    assert math.fsum(math.exp(entry["logprob"]) for entry in tops[-1]) == pytest.approx(1, abs=1e-4)
    assert {
        (r["tokens_evaluated"], r["tokens_predicted"], r["stop_type"], r["timings"]["cache_n"]) for r in replies
    } == {(40, 1, "limit", 0)}
    ended = served.ok("POST", "/completion", n_probs=2, logit_bias=[[0, 100]], **body)
    assert (ended["stop_type"], ended["content"], ended["completion_probabilities"][0]["id"]) == ("eos", "", 0)


def test_llamas_stream_timings_and_errors(served):
    body = {"model": "b", "prompt": ["hello", *PROBE * 5], "stop": ["!"], "n_predict": -1}
    with saying(served, "one two! three"):
        whole = served.ok("POST", "/completion", **body)
        events = events_in(served.post("/completion", json=body | {"stream": True}))
    assert whole["content"] == "".join(event["content"] for event in events) == "one two"
    assert (whole["stop_type"], whole["stopping_word"]) == ("word", "!")
    timings = events[-1]["timings"]
    assert timings["cache_n"] == 48 and timings["cache_n"] + timings["prompt_n"] == whole["tokens_evaluated"]
    assert set(timings) == {"cache_n"} | {
        f"{phase}_{unit}" for phase in ("prompt", "predicted") for unit in ("n", "ms", "per_token_ms", "per_second")
    }
    assert served.refusal("/completion", 400, prompt=[10**9])["code"] == 400
    assert served.get("/props").json()["default_generation_settings"]["n_ctx"] == 4096
    assert served.get("/v1/health").json()["status"] == "ok"
    pieces = served.ok("POST", "/tokenize", content="aé", with_pieces=True)["tokens"]
    assert [piece["piece"] for piece in pieces] == ["a", [0xC3], [0xA9]]


def test_score_gives_each_continuations_logprob_under_each_model(served, base, adapters):
    reply = served.ok("POST", "/v1/score", models=["a", "base"], messages=HELLO, continuations=["the quick", "fox"])
    tokenizer, prompt = tiny.make_tokenizer(), served.prompt()["tokens"]
    for entry, folder in zip(reply["data"], (adapters[0], None), strict=True):
        for score in entry["scores"]:
            wanted = tiny.chosen_logprobs(
                tiny.reference(base, folder), prompt + tokenizer.encode(score["continuation"])
            )
            assert score["logprob"] == pytest.approx(sum(wanted[len(prompt) - 1 :]), abs=1e-3)
    assert served.refusal("/v1/score", 400, messages=HELLO, continuations=["b"], tools=[{}])["param"] == "tools"
    served.refusal("/v1/score", 404, models=["a", "nope"], prompt="a", continuations=["b"])


CONSTRAINTS = [
    ({"structured_outputs": {"regex": "[0-9]{3}"}}, "[0-9]{3}"),
    ({"structured_outputs": {"choice": ["pace", "spin"]}}, "pace|spin"),
    ({"structured_outputs": {"json": json.dumps({"const": "42"})}}, '"42"'),
    ({"structured_outputs": {"grammar": 'start: "x" /[ab]/'}}, "x[ab]"),
    ({"guided_choice": ["pace", "spin"]}, "pace|spin"),
    ({"grammar": 'root ::= "a"{5,5}'}, "aaaaa"),
    ({"json_schema": {"enum": [1, 2]}}, "[12]"),
    ({"response_format": {"type": "json_object", "schema": {"const": "42"}}}, '"42"'),
]


@pytest.mark.parametrize(("fields", "pattern"), CONSTRAINTS)
def test_each_dialects_constraints_hold_on_chats_and_raw_prompts(served, fields, pattern):
    body = {"model": "qwen3", "max_tokens": 40, "temperature": 1} | fields
    texts = [
        served.text(**body, reasoning_effort="none"),
        served.ok("POST", "/v1/completions", prompt="a", **body)["choices"][0]["text"],
        served.ok("POST", "/completion", prompt="a", **body)["content"],
    ]
    assert all(re.fullmatch(pattern, text) for text in texts), texts
    both = served.refusal("/completion", 400, prompt="a", guided_regex="a", **fields)
    assert "both constrain" in both["message"]


def test_vllms_token_fields_reach_the_model(served):
    def complete(**body):
        return served.ok("POST", "/v1/completions", prompt=PROBE, return_token_ids=True, **body)["choices"][0]

    said = served.ok("POST", "/tokenize", prompt="one<|python_tag|> two")["tokens"]
    with saying(served, "one<|python_tag|> two"):
        assert [complete(skip_special_tokens=skip)["text"] for skip in (True, False)] == [
            "one two",
            "one<|python_tag|> two",
        ]
        assert complete(stop=" two", include_stop_str_in_output=True)["text"] == "one two"
        stopped = complete(stop_token_ids=said[1:2], logprobs=0, return_tokens_as_token_ids=True)
    assert (stopped["token_ids"], stopped["prompt_token_ids"], stopped["finish_reason"]) == (said[:2], PROBE, "stop")
    assert stopped["logprobs"]["tokens"] == [f"token_id:{token}" for token in said[:2]]
    assert [len(complete(logit_bias={"0": 100}, min_tokens=least)["token_ids"]) for least in (0, 3)] == [1, 4]


def test_tokenizing_answers_llama_servers_clients_and_vllms(served):
    ids = tiny.make_tokenizer().encode("hello world")
    for field in ("content", "prompt"):
        reply = served.ok("POST", "/tokenize", **{field: "hello world"})
        assert (reply["tokens"], reply["count"], reply["max_model_len"]) == (ids, len(ids), 4096)
    chat = served.prompt()["tokens"]
    assert served.ok("POST", "/tokenize", messages=HELLO)["tokens"] == chat
    assert served.ok("POST", "/chat/completions/input_tokens", messages=HELLO)["input_tokens"] == len(chat)
    text = served.ok("POST", "/detokenize", tokens=ids)
    assert text["content"] == text["prompt"] == "hello world"


def test_the_unversioned_route_answers_both_kinds_of_client(served):
    body = {"prompt": "Hi", "temperature": 0, "n_predict": 6, "n_probs": 2}
    whole, wanted = served.ok("POST", "/completions", **body), served.ok("POST", "/completion", **body)
    assert whole["content"] == whole["choices"][0]["text"] == wanted["content"] and whole["stop_type"] == "limit"
    response = served.post("/completions", json=body | {"stream": True})
    *steps, last = events_in(response)
    assert "".join(step["content"] for step in steps) == wanted["content"] and "[DONE]" not in response.text
    assert [len(step["completion_probabilities"]) for step in steps] == [1] * 6 and last["stop"]
    client = served.openai.with_options(base_url=served.url)
    chunks = client.completions.create(model="base", prompt="Hi", temperature=0, max_tokens=6, stream=True)
    assert "".join(c.choices[0].text for c in chunks if not c.choices[0].finish_reason) == wanted["content"]


def test_llama_servers_prompts_biases_and_reply_fields(served):
    def complete(prompt="hello", **body):
        return served.ok("POST", "/completion", prompt=prompt, n_predict=3, temperature=0, **body)

    ids = tiny.make_tokenizer().encode("hello")
    batch = complete([{"prompt_string": "hello"}, ids, ["hello"]], n_cmpl=2)
    assert [reply["content"] for reply in batch] == [complete()["content"]] * 6
    assert complete(logit_bias=[["q", 100]])["content"] == complete(logit_bias={"q": 100})["content"] == "qqq"
    picked = complete(response_fields=["prompt", "generation_settings/n_predict", "has_new_line", "absent"])
    assert picked == {"prompt": "hello", "generation_settings/n_predict": 3, "has_new_line": False}


def test_a_hub_can_follow_llama_server_where_openai_differs(served, base, tmp_path):
    def differences(hub):
        first = events_in(hub.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 1, "stream": True}))[
            0
        ]
        error = hub.refusal("/v1/chat/completions", 400, messages=HELLO * 600)
        assert error["n_prompt_tokens"] > error["n_ctx"] == 4096 and error["code"] == "context_length_exceeded"
        return first["choices"][0]["delta"]["content"], error["type"]

    assert differences(served) == ("", "invalid_request_error")
    with running_hub(base, tmp_path, llama_server_replies=True) as hub:
        assert differences(hub) == (None, "exceed_context_size_error")
