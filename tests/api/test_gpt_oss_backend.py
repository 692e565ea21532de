"""The example back end, called as gpt-oss's Responses server calls one."""

import importlib.util
from pathlib import Path

import pytest

from tests.support.hubs import PROBE


@pytest.fixture
def backend(served, monkeypatch):
    spec = importlib.util.spec_from_file_location("backend", Path(__file__).parents[2] / "examples/gpt_oss_backend.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setenv("API_BASE", f"{served.url}/v1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    return module


def test_interleaved_requests_and_tool_results_get_the_adapters_tokens_from_few_streams(served, backend, monkeypatch):
    def greedy(prompt, count):
        body = {"model": "a", "prompt": prompt, "n_predict": count, "temperature": 0, "return_tokens": True}
        return prompt + served.ok("POST", "/completion", **body)["tokens"]

    tool_result = [9, 8, 7]
    wanted = [greedy(greedy(prompt, 12) + tool_result, 12) for prompt in (PROBE, PROBE[::-1])]
    requests, stream = [], backend.httpx.Client.stream
    monkeypatch.setattr(backend.httpx.Client, "stream", lambda *a, **k: requests.append(k) or stream(*a, **k))
    backend.TOKENS_PER_REQUEST, backend.OPEN_STREAMS = 8, 3
    infer_next_token, texts = backend.setup_model("a"), [list(PROBE), PROBE[::-1]]
    for step in range(24):
        for tokens in texts:
            tokens += tool_result if step == 12 else []
            tokens.append(infer_next_token(tokens, temperature=0.0, new_request=step in (0, 12)))
    assert texts == wanted and len(requests) == 8


def test_a_refusal_is_raised_with_its_reason(backend):
    with pytest.raises(RuntimeError, match="Did you mean qwen2_5"):
        backend.setup_model("qwen2-5")(PROBE, 0.0, True)
