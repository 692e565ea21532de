import json
import re

import pytest
import typesafe_sdk

from adapter_hub.text import decisions
from adapter_hub.text.decisions import Question
from tests.support import tiny

QUESTIONS = {
    "a": {"type": "choice", "instructions": "Which?", "criteria": {"x": "about x", "y": None}},
    "b": {"type": "noul", "instructions": "Is it?"},
    "c": {"type": "score", "instructions": "How much?", "criteria": ["low", "mid", "high"]},
}


def test_probabilities_equal_a_direct_computation_through_the_sdk(hub, base, folder):
    tokenizer, state = tiny.make_tokenizer(tiny.template("qwen3")), "The pitch is dry. " * 70  # long enough for zstd
    letters, temperatures = tokenizer.convert_tokens_to_ids(list("ABC")), {"choice": 2.0, "noul": 0.5}
    (folder / "chat_template.jinja").write_text(tokenizer.chat_template)
    (folder / "decision_config.json").write_text(
        json.dumps({"letter_token_ids": letters, "temperature_by_type": temperatures})
    )
    hub.add("jev", folder, decision_system="One letter.", think="native")
    model, lengths = tiny.reference(base, folder), []

    def direct(question, options, temperature):
        user = f"Evidence:\n{state}\n\nQuestion: {question}\nOptions:\n" + "\n".join(options)
        messages = [{"role": "system", "content": "One letter."}, {"role": "user", "content": user}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)["input_ids"]
        lengths.append(len(ids))
        return (tiny.logprobs(model, ids)[-1, letters[: len(options)]] / temperature).softmax(0).tolist()

    with typesafe_sdk.TypeSafeClient(base_url=hub.url, api_key="none", timeout=60) as client:
        reply = client.system_one(model="jev", state=state, questions=QUESTIONS)
        assert "jev" in [entry.name for entry in client.models.list().models]
    a, b, c = (reply.answers[key] for key in "abc")
    assert list(a.probabilities.values()) == pytest.approx(direct("Which?", ["A) x: about x", "B) y"], 2), abs=1e-4)
    assert b.noul == pytest.approx(direct("Is it?", ["A) yes", "B) no"], 0.5)[0], abs=1e-4)
    levels = direct("How much?", ["A) 0: low", "B) 1: mid", "C) 2: high"], 1)
    assert c.score == pytest.approx(levels[1] + 2 * levels[2], abs=1e-4)
    assert reply.usage.input_tokens == sum(lengths) and re.fullmatch("[0-9a-f]{32}", reply.request_id)
    assert hub.stats()["cached_tokens"] > 1.8 * min(lengths), "the questions share the state's prefix"


def test_the_confidence_vectors_hold():
    assert decisions.choice_confidence([0.877, 0.005, 0.118]) == pytest.approx(0.816, abs=1e-3)
    assert decisions.score_confidence([0.12, 0.46, 0.42]) == pytest.approx(0.19, abs=1e-3)
    assert decisions.score_confidence([0.0023, 0.116, 0.6753, 0.2064]) == pytest.approx(0.673, abs=1e-3)


def test_states_and_options_are_written_as_training_wrote_them():
    assert decisions.render_state({"z": "é", "a": [1, 2]}) == '{"z": "é", "a": [1, 2]}'
    assert decisions.render_state({}) == decisions.render_state("") == "(none)"
    assert decisions.render_state({"k": [{"n": 1}] + [5] * 7}).startswith(
        '{"k": [{"_index": 0, "n": 1}, {"_index": 1, "value": 5}'
    )


def prompts_for(hub, state, question):
    """The text of each prompt that the model is given, in order, and the reply."""
    seen = {}
    hub.puppet.before_step = lambda chunks: seen.update({chunk.key: chunk.job.prompt for chunk in chunks})
    reply = hub.ok("POST", "/v1/systemone", model="qwen3", state=state, questions={"q": question})
    hub.puppet.before_step = None
    return [hub.ok("POST", "/detokenize", tokens=ids)["content"] for ids in seen.values()], reply


def choice(criteria):
    return {"instructions": "Which?", "criteria": criteria}


@pytest.mark.parametrize(
    ("state", "question", "evidence", "asked"),
    [  # worked from the rules of StartLux's jevfmt.py
        (
            " s ",
            {"type": "noul", "criteria": {"true": "Yes", "false": " kept "}},
            " s ",
            "Which answer fits the evidence?|yes|no: kept",
        ),
        (" \n", {"type": "bool", "question": "\nRefund?\n"}, "(none)", "Refund?|yes|no"),
        (
            0,
            choice({"tech_support": "Tech  support", "a-b": "A b", "c": {"é": 1}}),
            "0",
            'Which?|tech_support|a-b|c: {"é": 1}',
        ),
        (
            [],
            choice({"a": "one", "123": "two", "(b)": "three", "Opt 3": "four", "4.": "five"}),
            "(none)",
            "Which?|one|two|three|four|five",
        ),
        ("s", choice({"a": "one", "b": None}), "s", "Which?|a: one|b"),
        ("s", choice({"2023": "one", "1": "two"}), "s", "Which?|2023: one|1: two"),
        ("s", choice({"option_a": "one", "b": "two"}), "s", "Which?|option_a: one|b: two"),
        ("s", choice({"choice_1": "one", "option-2": "two"}), "s", "Which?|choice_1: one|option-2: two"),
        ("s", choice([True, 2.5]), "s", "Which?|True|2.5"),
        ("s", choice({"10": "high", "2": "low"}) | {"type": "score"}, "s", "Which?|0: low|1: high"),
        ("s", choice({"z": "low", "1": None, "a": "2"}) | {"type": "score"}, "s", "Which?|0: low|1|2"),
    ],
)
def test_prompts_are_byte_for_byte_startluxs(served, state, question, evidence, asked):
    instructions, *options = asked.split("|")
    lines = "\n".join(f"{letter}) {option}" for letter, option in zip("ABCDE", options, strict=False))
    prompts, reply = prompts_for(served, state, question)
    assert prompts == [
        "<|im_start|>system\nApply the criterion to the evidence. Choose exactly one listed option. Answer with its "
        f"letter only.<|im_end|>\n<|im_start|>user\nEvidence:\n{evidence}\n\nQuestion: {instructions}\nOptions:\n"
        f"{lines}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    ]
    assert reply["latency_ms"] > 0


def test_each_round_decides_on_its_own_labels_and_lists_finalists_best_first():
    question = Question("choice", "Which?", {key: f"is {key}" for key in [*map(str, range(26)), "other"]})
    rounds = decisions.Rounds(question, decisions.WideChoice())
    first, second = (decisions.render_question("s", question, keys) for keys in rounds.groups)
    assert "A) is 0\n" in first and "A) 14: is 14\n" in second
    rounds.record([decisions.softmax(list(range(len(keys))), 1) for keys in rounds.groups])
    assert rounds.groups == [["13", "12", "11", "other", "25", "24"]]


@pytest.mark.parametrize(("options", "prompts"), [(1, 0), (26, 1), (27, 3), (60, 4), (300, 15)])
def test_wide_choices_are_asked_in_rounds(served, options, prompts):
    seen = set()
    served.puppet.before_step = lambda chunks: seen.update(chunk.key for chunk in chunks)
    question = {"question": "Which?", "options": [f"n{index}" for index in range(options)]}
    answer = served.ok("POST", "/v1/systemone", state=None, questions={"q": question})["answers"]["q"]
    served.puppet.before_step = None
    ranked = sorted(answer["probabilities"].values())
    assert len(seen) == prompts and list(answer["probabilities"]) == question["options"]
    assert sum(ranked) == pytest.approx(1) and answer["probabilities"][answer["choice"]] == ranked[-1]
    if options == 60:
        assert sum(ranked[:-9]) == pytest.approx(0.001)


@pytest.mark.parametrize(
    "body",
    [
        {"questions": {}},
        {"questions": {"q": {"type": "box"}}},
        {"questions": {"q": {"type": "score", "criteria": ["only"]}}},
        {"questions": {"q": {"criteria": ["twice", "twice"]}}},
        {"questions": {"q": {"criteria": list(range(2000))}}},
        {"questions": {"q": {"type": "bool"}}, "assets": {"photo": {"type": "image"}}},
    ],
)
def test_invalid_input_is_a_422_in_startluxs_shape(served, body):
    response = served.post("/v1/systemone", json={"state": "s"} | body)
    assert response.status_code == 422 and "x-typesafe-request-id" in response.headers
    assert isinstance(response.json()["error"], str) and set(response.json()["detail"][0]) == {"loc", "msg", "type"}
