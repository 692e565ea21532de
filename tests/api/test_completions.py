"""OpenAI's text completions, llama-server's routes and /v1/score."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import tiny
from tests.support.hubs import HELLO, PROBE, events_in, saying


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
    served.refusal("/v1/score", 404, models=["a", "nope"], prompt="a", continuations=["b"])
