"""Evaluation for a judge that is code."""

import csv
import io
import json
import shutil
import sys
from itertools import combinations

import pytest
import torch

from adapter_hub.errors import HubError
from adapter_hub.evals.metrics import pass_at
from tests.api.test_classify import make_classifier, peft_logits
from tests.evals.helpers import finished
from tests.support import tiny
from tests.support.commands import command
from tests.support.hubs import running_hub, saying

JUDGE = """
calls = []
def judge(output, expected, row):
    print("compiling")
    calls.append(row["model"])
    return {"even": len(output) % 2 == 0, "gain": row["weight"] * int(row["model"].partition("@")[2] or 0)}
def broken(output):
    return {"loss": 1}
"""


@pytest.fixture(scope="module")
def hub(base, adapters, tmp_path_factory):
    with running_hub(base, tmp_path_factory.mktemp("data")) as client:
        client.add("a", adapters[0], chat_template=tiny.template("qwen2_5"))
        yield client


@pytest.fixture
def prompts(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "compiler.py").write_text(JUDGE)
    (path := tmp_path / "prompts.jsonl").write_text('{"prompt": "one", "weight": 1}\n{"prompt": "two", "weight": -3}')
    yield path
    sys.modules.pop("compiler", None)


def run(hub, **body):
    report = finished(hub, hub.ok("POST", "/admin/evals", **body)["id"])
    return report, hub.ok("GET", f"/admin/evals/{report['id']}/rows")["data"]


def test_pass_at_k_is_the_share_of_all_draws_that_hold_a_pass():
    for k in range(1, 7):
        for passed in range(7):
            draws = list(combinations(range(6), k))
            assert pass_at(k, 6, passed) == pytest.approx(sum(min(draw) < passed for draw in draws) / len(draws))


def test_samples_of_prompts_alone_are_scored_stored_and_exported(hub, prompts):
    flags = ["eval", prompts, "--models", "a@1,base", "--samples", 4, "--max-tokens", 3, "--scorer", "compiler:judge"]
    report = json.loads(command(hub, *flags, "--json", "--output", "rows.csv", "--threshold", "gain<0").stdout)
    rows = hub.ok("GET", f"/admin/evals/{report['id']}/rows?model=a@1")["data"]
    passed = [sum(len(row["output"]) % 2 == 0 for row in rows if row["row"] == index) for index in (0, 1)]
    figures = hub.ok("GET", f"/admin/evals/{report['id']}")["models"]["a@1"]
    assert len({row["output"] for row in rows}) > 4 and 0 < sum(passed) < 8
    assert (figures["loss"], figures["exact_match"], figures["gain"]) == (None, None, -1)
    assert figures["even"] == figures["pass@1"] == sum(passed) / 8
    assert figures["pass@2"] == pytest.approx(sum(pass_at(2, 4, count) for count in passed) / 2)
    assert figures["versus_baseline"]["gain"] == {"difference": -1, "low": -3, "high": 1}
    exported = list(csv.DictReader(io.StringIO((prompts.parent / "rows.csv").read_text("utf-8-sig"))))
    assert [(row["sample"], float(row["gain"])) for row in exported[3:5]] == [("3", 1), ("0", -3)]
    again = command(hub, *flags, "--threshold", "pass@4>1", "--output", "rows.jsonl", "--changed", "any", expect=4)
    assert "pass@4 is" in again.stderr and "A sample passes if its even is 1 or more" in again.stdout
    repeated = [json.loads(line) for line in (prompts.parent / "rows.jsonl").read_bytes().splitlines()[:8]]
    assert [(row["output"], row["scores"]) for row in repeated] == [(row["output"], row["scores"]) for row in rows]


def test_a_scorer_that_fails_costs_no_reply(hub, prompts):
    with pytest.raises(HubError, match=r"line 1 for a.*already has a loss.*evals (\w+) --scorer"):
        command(hub, "eval", prompts, "--models", "a", "--max-tokens", 2, "--scorer", "compiler:broken")
    run_id, steps = hub.ok("GET", "/admin/evals")["data"][0]["id"], hub.stats()["steps"]
    report = json.loads(command(hub, "evals", run_id, "--scorer", "compiler:judge", "--json").stdout)
    assert report["scores"] == ["even", "gain"] and hub.stats()["steps"] == steps
    path, row = f"/admin/evals/{run_id}/scores", {"model": "a", "row": 0, "scores": [{"other": 1}]}
    for wrong in ({"row": 2}, {"scores": []}, {"scores": [{"=a": 1}]}):
        hub.refusal(path, 400, scorer="another", rows=[row, row | wrong])
    assert hub.ok("GET", f"/admin/evals/{run_id}")["models"]["a"]["gain"] == 0
    hub.ok("POST", path, scorer="another", rows=[row])
    half = hub.ok("GET", f"/admin/evals/{run_id}")
    assert (half["scores"], half["models"]["a"]["other"], half["models"]["a"]["unscored"]) == (["other"], None, 1)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"max_tokens": 0}, "no loss to measure"), ({"samples": 2, "temperature": 0}, "every sample is the same")],
)
def test_a_run_that_would_measure_nothing_is_refused(hub, fields, cause):
    assert cause in hub.refusal("/admin/evals", 400, models=["a"], data=[{"prompt": "hi"}], **fields)["message"]


def test_an_expected_call_has_pefts_loss_and_matches_by_its_arguments(hub, base, adapters):
    def calling(**arguments):
        return {"role": "assistant", "tool_calls": [{"function": {"name": "rain", "arguments": arguments}}]}

    tools = [{"type": "function", "function": {"name": "rain", "parameters": {"type": "object"}}}]
    asked = [{"role": "user", "content": "hello"}, calling(), {"role": "tool", "content": "where?"}]
    data = [{"messages": [*asked, calling(city=city, day=1)], "tools": tools} for city in ("Pune", "Goa")]
    with saying(hub, '<tool_call>\n{"name": "rain", "arguments": {"day":1, "city":"Pune"}}\n</tool_call>'):
        _, rows = run(hub, models=["a"], data=data)
    assert [row["exact_match"] for row in rows] == [True, False]
    assert rows[1]["expected"] == 'rain({"city": "Goa", "day": 1})'
    tokenizer = tiny.make_tokenizer(tiny.template("qwen2_5"))
    prompt = tokenizer.apply_chat_template(asked, tools=tools, add_generation_prompt=True)["input_ids"]
    whole = tokenizer.apply_chat_template(data[0]["messages"], tools=tools)["input_ids"][:-1]  # up to the end token
    scores = tiny.chosen_logprobs(tiny.reference(base, adapters[0]), whole)[len(prompt) - 1 :]
    assert rows[0]["loss"] == pytest.approx(-sum(scores) / len(scores), abs=1e-4)


def test_watch_keeps_one_run_and_the_best_of_it_is_promoted(hub, adapters, expected, prompts):
    flags = ["watch", "w", "--once", "--eval", prompts, "--max-tokens", 2, "--scorer", "compiler:judge"]
    before = len(hub.ok("GET", "/admin/evals")["data"])
    for step, source in enumerate(adapters, 1):
        shutil.copytree(source, f"w/checkpoint-{step}")
        if step == 3:
            hub.ok("PATCH", "/admin/adapters/w", record=True)
        command(hub, *flags)
    series, *older = hub.ok("GET", "/admin/evals")["data"]
    assert len(older) == before and series["models"] == ["w@1", "base", "w@2", "w@3"]
    assert sys.modules["compiler"].calls == [name for name in series["models"] for _ in range(2)]
    hub.refusal("/v1/completions", 404, model="w", prompt="not yet")
    assert "w@1 has the highest gain, -1, of 3" in command(hub, "promote", "w", "--best", "gain").stdout
    assert hub.scores("w") == expected[0]
    assert "Choose from: truncated, even, gain" in hub.refusal("/admin/adapters/w/promote", 400, best="loss")["message"]
    hub.ok("DELETE", "/admin/adapters/w@3")
    assert hub.ok("POST", "/admin/adapters/w/promote", best="gain", lowest=True)["current"] == 2
    hub.ok("DELETE", "/admin/adapters/w")
    hub.add("w", adapters[2], current=False)
    hub.refusal("/admin/adapters/w/promote", 404, best="gain")  # this @1 is not the one that was measured


def test_a_checkpoint_joins_its_series_without_the_baseline_answering_again(hub, adapters):
    hub.add("s", adapters[1])
    hub.add("s", adapters[2])
    body = {"data": [{"prompt": "hello", "completion": "fox"}], "series": "s", "max_tokens": 2}
    first, digests = run(hub, models=["s@1"], **body)[0], set()
    hub.puppet.before_step = lambda chunks: digests.update(getattr(c.job.adapter, "digest", None) for c in chunks)
    second = run(hub, models=["s@2"], **body)[0]
    hub.puppet.before_step = None
    assert second["id"] == first["id"] and digests == {second["models"]["s@2"]["digest"]}
    assert second["models"]["base"] == first["models"]["base"]
    assert run(hub, models=["s@2"], **body | {"max_tokens": 3})[0]["id"] != first["id"]


def test_a_classifier_has_accuracy_and_a_reward_model_ranks_pairs(hub, base, tmp_path):
    hub.add("topic", make_classifier(base, tmp_path / "topic", 3), labels=["a", "b", "c"])
    hub.add("reward", make_classifier(base, tmp_path / "reward", 1))
    texts, labels = ["hello", "the quick fox", "world"], torch.tensor([0, 1, 2])
    logits = peft_logits(base, tmp_path / "topic", 3, texts)
    report, rows = run(hub, models=["topic"], data="Text,Label\nhello,A\nthe quick fox,1\nworld,c", filename="a.csv")
    figures = report["models"]["topic"]
    assert figures["loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item(), abs=1e-3)
    assert [row["output"] for row in rows] == ["abc"[index] for index in logits.argmax(1)]
    assert figures["accuracy"] == (logits.argmax(1) == labels).sum().item() / 3 and figures["exact_match"] is None
    wrong = hub.refusal("/admin/evals", 400, models=["topic"], data=[{"text": "x", "label": "d"}])["message"]
    assert "none of a, b, c" in wrong
    hub.refusal("/admin/evals", 400, models=["topic", "base"], data=[{"text": "x", "label": "a"}])
    chats = [[{"role": "user", "content": "hello"}, {"role": "assistant", "content": text}] for text in texts[1:]]
    good, bad = (hub.ok("POST", "/v1/classify", model="reward", messages=m)["data"][0]["logits"][0] for m in chats)
    pairs = [{"chosen": chats[0], "rejected": chats[1]}, {"prompt": "hello", "chosen": texts[2], "rejected": texts[1]}]
    report, rows = run(hub, models=["reward"], data=pairs)
    assert [row["accuracy"] for row in rows] == [good > bad, bad > good]
    assert rows[0]["loss"] == pytest.approx(-torch.tensor(good - bad).sigmoid().log().item(), abs=1e-3)
