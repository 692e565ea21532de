"""Classifiers and reward models, against transformers' own sequence classification under PEFT."""

import json
import warnings

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from adapter_hub.client import Client
from adapter_hub.verify import verify
from tests.support import tiny
from tests.support.hubs import HELLO, running_hub

TEXTS = ["hello world", "the quick brown foxes talk about cricket and the weather within these cities", "pitches"]
CHAT = [*HELLO, {"role": "assistant", "content": "the weather"}]


def untrained(base, labels):
    return AutoModelForSequenceClassification.from_pretrained(base, num_labels=labels, dtype=torch.float32)


def make_classifier(base, folder, labels, **options):
    torch.manual_seed(labels)
    config = LoraConfig(**{"task_type": "SEQ_CLS", "r": 4, "target_modules": "all-linear"} | options)
    model = get_peft_model(untrained(base, labels), config)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.2 * parameter.requires_grad
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def peft_logits(base, folder, labels, texts):
    """In one padded batch, as in training."""
    tokenizer = AutoTokenizer.from_pretrained(base, pad_token="<|endoftext|>")
    with warnings.catch_warnings(action="ignore"):
        model = PeftModel.from_pretrained(untrained(base, labels), folder).eval()
    model.config.pad_token_id = tokenizer.pad_token_id
    return model(**tokenizer(texts, padding=True, return_tensors="pt")).logits


def column(reply, name):
    return torch.tensor([one[name] for one in reply["data"]])


@pytest.fixture(scope="module")
def classifying(base, adapters, tmp_path_factory):
    root = tmp_path_factory.mktemp("classifiers")
    make_classifier(base, root / "topic", 3)
    (root / "topic/config.json").write_text(json.dumps({"id2label": {"2": "c", "0": "a", "1": "b"}}))
    make_classifier(base, root / "reward", 1, task_type=None, modules_to_save=["score"])  # as TRL's docs have it
    with running_hub(base, root / "data") as hub:
        hub.root, hub.report = root, hub.add("topic", root / "topic")["report"]
        hub.add("reward", root / "reward", repetition_penalty=1.3)
        hub.add("writer", adapters[0])
        yield hub


def test_a_classifier_equals_peft_beside_a_generating_adapter(classifying, base):
    hub, seen = classifying, set()
    alone = hub.text(model="writer", max_tokens=400, ignore_eos=True)
    hub.puppet.before_step = lambda chunks: seen.add(len({chunk.job.digest for chunk in chunks}))
    options = {"max_tokens": 400, "temperature": 0, "stream": True, "extra_body": {"ignore_eos": True}}
    stream = hub.openai.chat.completions.create(model="writer", messages=HELLO, **options)
    texts = [*TEXTS, "pitches<|endoftext|>"]
    replies = [hub.ok("POST", "/v1/classify", model="topic", input=texts) for _ in range(2)]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == alone and 2 in seen

    expected = peft_logits(base, hub.root / "topic", 3, texts)
    for reply in replies:
        torch.testing.assert_close(column(reply, "logits"), expected, atol=1e-3, rtol=0)
        torch.testing.assert_close(column(reply, "probabilities"), expected.softmax(1), atol=1e-3, rtol=0)
        assert [one["label"] for one in reply["data"]] == ["abc"[index] for index in expected.argmax(1)]
    assert replies[1]["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert "classifier" in hub.report["features"] and not any("modules_to_save" in w for w in hub.report["warnings"])


def test_a_reward_model_scores_a_finished_chat(classifying, base):
    text = AutoTokenizer.from_pretrained(base).apply_chat_template(CHAT, tokenize=False)
    reply = classifying.ok("POST", "/v1/classify", model="reward", messages=CHAT)
    expected = peft_logits(base, classifying.root / "reward", 1, [text])
    torch.testing.assert_close(column(reply, "logits"), expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(column(reply, "probabilities"), expected.sigmoid(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("runner", ["generic", "stock"])
def test_a_cap_on_the_bases_logits_leaves_scores_alone(bases, runner, tmp_path):
    base = bases("gemma2")
    folder = make_classifier(base, tmp_path / "adapter", 2)
    with running_hub(base, tmp_path / "data", runner=runner) as hub:
        hub.add("c", folder, problem_type="multi_label_classification")
        reply = hub.ok("POST", "/v1/classify", model="c", input=TEXTS)
    expected = peft_logits(base, folder, 2, TEXTS)
    torch.testing.assert_close(column(reply, "logits"), expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(column(reply, "probabilities"), expected.sigmoid(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["topic", "reward"])
def test_verify_compares_an_exported_classifier_with_peft(classifying, name):
    result = verify(Client(classifying.url, None), name, "hello world", None, "cpu")
    assert result["ok"] and result["prefill_difference"] < 1e-3 < result["difference_from_base"]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/chat/completions", {"model": "topic", "messages": HELLO}, "/v1/classify"),
        ("/v1/score", {"model": "topic", "prompt": "a", "continuations": ["b"]}, "/v1/classify"),
        ("/v1/classify", {"model": "writer", "input": "a"}, "no score head"),
        ("/v1/classify", {"model": "base", "input": "a"}, "no score head"),
        ("/v1/classify", {"model": "topic"}, "either"),
        ("/v1/classify", {"model": "topic", "input": ""}, "empty"),
        ("/v1/classify", {"model": "topic", "input": [1, "a"]}, "not valid"),
        ("/v1/classify", {"model": "topic", "input": [10**6]}, "token id"),
        ("/v1/classify", {"model": "topic", "input": "a", "truncate_prompt_tokens": 4}, "would change"),
    ],
)
def test_a_wrong_request_is_told_why(classifying, path, body, message):
    assert message in classifying.refusal(path, 400, **body)["message"]


def test_a_head_that_cannot_be_the_trained_one_is_refused(classifying, base, tmp_path):
    def refusal(folder, **more):
        reply = classifying.post("/admin/adapters", json={"name": "x", "path": str(folder)} | more)
        return reply.json()["error"]["message"]

    assert "3 logits" in refusal(classifying.root / "topic", labels=["yes", "no"])
    assert "were not saved" in refusal(
        make_classifier(base, tmp_path / "a", 2, task_type=None, target_modules=["score"])
    )
    narrow = make_classifier(base, tmp_path / "b", 2)
    tiny.edit_tensors(narrow, lambda found: found | {"base_model.model.score.weight": torch.ones(2, 8)})
    assert "width 8" in refusal(narrow)
