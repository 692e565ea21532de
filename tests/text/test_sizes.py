"""A request's size is refused before it costs anything, and no work grows faster than a reply."""

import pytest

from adapter_hub.text import scanning
from adapter_hub.text.replies import Start, parser
from adapter_hub.text.templates import Renderer
from adapter_hub.text.vocabulary import Vocabulary
from tests.support import tiny
from tests.support.hubs import HELLO
from tests.text.test_templates import TOOLS

HUGE = "word " * 300_000


def tool(**fields):
    return {"tools": [{"type": "function", "function": {"name": "f"} | fields}]}


def turn(**fields):
    return {"messages": [*HELLO, {"role": "assistant"} | fields]}


@pytest.mark.parametrize(
    ("param", "body"),
    [
        ("tools", tool(description=HUGE)),
        ("tools", tool(parameters={"enum": [0] * 100_000})),
        ("messages", turn(tool_calls=[{"function": {"name": "f", "arguments": f"[{'0,' * 100_000}0]"}}])),
        ("messages", turn(tool_calls=[{"id": HUGE, "function": {"name": "f"}}])),
        ("messages", turn(reasoning_content=HUGE)),
        ("messages", turn(name=HUGE)),
        ("messages", turn(content=[""] * 100_000)),
        ("messages", {"messages": [{"role": "user", "content": ""}] * 5000}),
        ("chat_template_kwargs", {"chat_template_kwargs": {"notes": [[HUGE]]}}),
    ],
)
def test_all_that_a_request_brings_is_counted_before_it_is_rendered(served, monkeypatch, param, body):
    served.prompt(model="a")
    monkeypatch.delattr(Renderer, "render")
    error = served.refusal("/v1/chat/completions", 400, **{"model": "a", "messages": HELLO} | body)
    assert (error["code"], error["param"]) == ("context_length_exceeded", param)
    assert "prompt is too long" in error["message"] and param in error["message"]


def test_a_long_text_is_tokenized_only_until_it_is_known_not_to_fit(served, monkeypatch):
    lengths, encode, text = [], Vocabulary.encode, HUGE[:900_000]
    monkeypatch.setattr(
        Vocabulary, "encode", lambda self, text, *more: lengths.append(len(text)) or encode(self, text, *more)
    )
    served.refusal("/v1/completions", 400, prompt=text)
    served.refusal("/v1/chat/completions", 400, messages=[{"role": "user", "content": text}])
    assert served.post("/v1/systemone", json={"state": text, "questions": {"q": {"type": "noul"}}}).status_code == 422
    assert 0 < sum(lengths) < len(text) / 4
    assert (
        "too long: 5000 tokens > 4096 maximum" in served.refusal("/v1/completions", 400, prompt=[1] * 5000)["message"]
    )


def test_a_chain_of_rules_that_would_overflow_the_stack_is_refused(served):
    def chains(length):
        rules = "".join(f'r{i}: "a" r{i + 1}\n' for i in range(length))
        links = {f"r{i}": {"$ref": f"#/$defs/r{i + 1}"} for i in range(length)} | {f"r{length}": {}}
        return {"grammar": f'start: r0\n{rules}r{length}: "a"'}, {"json": {"$ref": "#/$defs/r0", "$defs": links}}

    for constraint in chains(5000):
        assert (
            "too deep" in served.refusal("/v1/completions", 400, prompt="x", structured_outputs=constraint)["message"]
        )
    for constraint in chains(200):
        assert served.ok("POST", "/v1/completions", prompt="x", structured_outputs=constraint)["choices"][0]["text"]


def test_logprobs_of_zero_count_against_the_limit(served):
    error = served.refusal("/v1/completions", 400, prompt=["x"] * 8, n=128, max_tokens=4000, logprobs=0)
    assert "log-probabilities" in error["message"]


@pytest.mark.parametrize(
    ("name", "opening", "filler"),
    [
        ("qwen2_5", "", " "),
        ("qwen2_5", "x", "\n"),
        ("qwen2_5", "<tool_call>", " "),
        ("qwen2_5", '<tool_call>{"name": "f", "arguments": {"a": "', "x"),
        ("qwen3_6", "<tool_call>", "<parameter=a>"),
        ("llama3_2", '{"name": "', "x"),
        ("gemma4", "<|tool_call>call:f{a:", "["),
        ("gptoss", "", "x"),
        ("muse_glimmer", " to=f<|message|>", "x"),
    ],
)
def test_no_text_is_scanned_again_and_again(format_of, monkeypatch, name, opening, filler):
    scanned, split = [], scanning.split_at_marker
    monkeypatch.setattr(
        parser, "split_at_marker", lambda text, markers: scanned.append(len(text)) or split(text, markers)
    )
    reading = format_of(tiny.template(name)).replies.parser(Start(), TOOLS, False, False)
    pieces = reading.feed(opening)
    for _ in range(3000):
        pieces += reading.feed(filler)
        assert len(reading._buffer) <= 512
    pieces += reading.finish()
    assert sum(scanned) < 5 * 3000 * len(filler) and filler * 3000 in "".join(piece.text for piece in pieces)
