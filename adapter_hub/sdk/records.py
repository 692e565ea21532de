"""What the Python API returns."""

from typing import Any

from msgspec import Struct


class Reply(Struct, kw_only=True):
    text: str
    token_ids: list[int]  # with the end token, if the model wrote one
    logprobs: list[float] | None  # one for each of `token_ids`
    top_logprobs: list[dict[int, float]] | None
    finish_reason: str  # stop, length or tool_calls
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = []  # as OpenAI shapes them
    prompt_token_ids: list[int]
    model: str  # the version that answered, as NAME@N, or the base, or a sum of versions
    id: str  # of the request, which its replies share
    index: int


class Score(Struct, kw_only=True):
    continuation: str
    logprob: float
    tokens: list[str]
    token_logprobs: list[float]
    model: str


class Classification(Struct, kw_only=True):
    label: str
    labels: list[str]
    logits: list[float]  # a reward model has one: its reward
    probabilities: list[float] | None
    model: str
