"""Special tokens, stops, continued messages and constraints, through a hub."""

import json
import re

import pytest

from tests.support import tiny
from tests.support.chats import both_ways
from tests.support.hubs import HELLO, saying

BEGUN = [*HELLO, {"role": "assistant", "content": "The pitch"}]


def token(hub, text):
    (only,) = hub.ok("POST", "/tokenize", content=text)["tokens"]
    return only


def test_an_adapters_own_special_token_is_its_answer_and_comes_back_as_the_token(hub, base, tmp_path):
    own = tiny.make_tokenizer()
    own.add_special_tokens({"additional_special_tokens": ["<|YES|>", "<|NO|>"], "pad_token": "<pad>"})
    yes, pad = own.convert_tokens_to_ids(["<|YES|>", "<pad>"])
    hub.add("judge", tiny.make_adapter(base, tmp_path / "judge", tokenizer=own))
    hub.puppet.script = [yes, pad, token(hub, "<|python_tag|>"), token(hub, "<|im_end|>")]
    assert both_ways(hub, model="judge").choices[0].message.content == "<|YES|>"
    assert hub.ok("POST", "/v1/completions", model="judge", prompt="x")["choices"][0]["text"] == "<|YES|>"
    assert hub.text(model="judge", skip_special_tokens=True) == ""
    assert hub.text(model="judge", skip_special_tokens=False) == "<|YES|><pad><|python_tag|>"
    hub.puppet.script = None
    assert (
        yes
        in hub.prompt(model="judge", messages=[*HELLO, {"role": "assistant", "content": "<|YES|>"}, *HELLO])["tokens"]
    )
    assert hub.text(model="judge", structured_outputs={"choice": ["<|YES|>", "<|NO|>"]}) in ("<|YES|>", "<|NO|>")

    hub.ok("PATCH", "/admin/adapters/judge", continue_final_message=True, prefill="<think></think>")
    assert hub.prompt(model="judge", messages=BEGUN)["prompt"].endswith("assistant\n<think></think>The pitch")
    assert "The pitch<|im_end|>" in hub.prompt(model="judge", messages=BEGUN, continue_final_message=False)["prompt"]
    assert hub.prompt(model="judge")["prompt"].endswith("assistant\n<think></think>")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"stop": ["<|python_tag|>"]}, "one"),
        ({"stop": ["<|python_tag|> three"]}, "one two"),
        ({"stop": ["<|python_tag|> four"]}, "one two three"),
        ({"stop": ["three<|im_end|>"]}, "one two "),
        ({"stop": ["<|python_tag|>"], "include_stop_str_in_output": True}, "one<|python_tag|>"),
        ({"stop": ["<|python_tag|>"], "min_tokens": 4}, "one two"),
        ({"stop": [" two"], "skip_special_tokens": False}, "one<|python_tag|>"),
    ],
)
def test_a_stop_string_may_hold_a_special_token(served, options, text):
    with saying(served, "one<|python_tag|> two<|python_tag|> three"):
        assert both_ways(served, model="a", extra_body=options).choices[0].message.content == text


def test_stop_token_ids_end_a_reply_but_not_before_min_tokens(served):
    options = {"model": "a", "stop_token_ids": [stop := token(served, "!")], "logit_bias": {stop: 100}}
    at_once, later = served.chat(**options), served.chat(**options, min_tokens=3)
    assert (at_once["choices"][0]["message"]["content"], at_once["choices"][0]["finish_reason"]) == ("", "stop")
    assert (at_once["usage"]["completion_tokens"], later["usage"]["completion_tokens"]) == (1, 4)
    assert served.text(**options, ignore_eos=True, include_stop_str_in_output=True) == "!"
    for wrong in ({"min_tokens": 9, "max_tokens": 8}, {"stop_token_ids": [10**6]}):
        assert served.refusal("/v1/chat/completions", 400, messages=HELLO, **wrong)["param"] == next(iter(wrong))


def test_a_continued_message_gets_what_its_text_alone_would(served):
    prompt = served.prompt(model="a", messages=BEGUN, continue_final_message=True)
    raw = served.ok("POST", "/v1/completions", model="a", prompt=prompt["tokens"], max_tokens=8, temperature=0)
    assert prompt["prompt"].endswith("assistant\nThe pitch")
    assert served.text(model="a", messages=BEGUN, continue_final_message=True) == raw["choices"][0]["text"]
    thinking = [*HELLO, {"role": "assistant", "content": "<think>It is"}]
    with saying(served, " dry.</think>Bat."):
        message = served.chat(model="a", messages=thinking, continue_final_message=True, max_tokens=30)["choices"][0][
            "message"
        ]
    assert (message["reasoning_content"], message["content"]) == (" dry.", "Bat.")


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"^[a-c]{2}/\d{3}$"}, r"[a-c]{2}/\d{3}"),
        ({"choice": ["pace", 'spin "é" 🏏']}, 'pace|spin "é" 🏏'),
        ({"json": {"enum": [1, "x"]}}, '1|"x"'),
        ({"grammar": 'start: TEXT "=" TEXT\nTEXT: /[xy]/'}, "[xy]=[xy]"),
        ({"grammar": 'root ::= side "-" [0-9]\nside ::= "off" | "leg"'}, r"(off|leg)-\d"),
    ],
)
def test_each_kind_of_constraint_binds_chat_and_raw_prompts(served, constraint, pattern):
    options = {"structured_outputs": constraint, "temperature": 2, "seed": 1, "n": 4, "max_tokens": 60}
    texts = [one["text"] for one in served.ok("POST", "/v1/completions", prompt="x", **options)["choices"]]
    for model in ("a", "deepseek_r1_distill", "gptoss"):
        bias = {token(served, "</think>"): 50, token(served, "<|end|>"): 50}
        texts += [one["message"]["content"] for one in served.chat(model=model, logit_bias=bias, **options)["choices"]]
    assert [text for text in texts if not re.fullmatch(pattern, text)] == []


@pytest.mark.parametrize(
    "constraint", [{"regex": "("}, {"grammar": "root ::= nothing"}, {"grammar": "start: ("}, {"choice": []}]
)
def test_a_constraint_that_cannot_compile_is_a_400(served, constraint):
    served.refusal("/v1/completions", 400, prompt="x", structured_outputs=constraint)


def test_without_strict_only_the_keywords_that_cannot_be_enforced_are_skipped(served):
    text = {"type": "string", "maxLength": 2}
    properties = {
        "a": text | {"format": "path"},
        "b": text | {"pattern": "(?!x)"},
        "c": {"const": 1, "not": {"const": 2}},
    }
    schema = {"type": "object", "properties": properties, "required": list("abc"), "additionalProperties": False}

    def body(strict):
        tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": strict}}
        return {"messages": HELLO, "tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}

    (call,) = served.chat(**body(False), max_tokens=300)["choices"][0]["message"]["tool_calls"]
    arguments = json.loads(call["function"]["arguments"])
    assert len(arguments["a"]) <= 2 and len(arguments["b"]) <= 2 and arguments["c"] == 1
    assert served.refusal("/v1/chat/completions", 400, **body(True))["code"] == "grammar_failed"


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_are_the_only_ones_called_and_all_stay_in_the_prompt(served, mode):
    tools = [{"type": "function", "function": {"name": name}} for name in ("bowl", "bat", "rest")]
    body = {"model": "qwen2_5", "tools": tools, "parallel_tool_calls": False}
    body["tool_choice"] = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools[1:]}}
    reply = served.chat(
        **body, logit_bias={token(served, "<tool_call>"): 50}, temperature=5, seed=1, n=8, max_tokens=200
    )
    assert {one["message"]["tool_calls"][0]["function"]["name"] for one in reply["choices"]} == {"bat", "rest"}
    assert "bowl" in served.prompt(**body)["prompt"]
