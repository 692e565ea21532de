"""One example under one model: its jobs, and their result."""

import asyncio
import dataclasses
from collections.abc import Iterable, Sequence

import msgspec

from adapter_hub.core.models import SamplingOptions
from adapter_hub.errors import BadRequest
from adapter_hub.evals.datasets import Problem
from adapter_hub.evals.examples import THOUGHT, Example
from adapter_hub.evals.metrics import Result, is_json
from adapter_hub.hub.hub import Hub
from adapter_hub.hub.models import Model
from adapter_hub.hub.requests import Plan, Request, plan, render
from adapter_hub.hub.scoring import plan_scoring
from adapter_hub.text.chat import Chat, Message, Tool


def _chat(example: Example) -> Chat:
    variables = dict(example.chat_template_kwargs or {})
    return Chat(
        [
            Message(turn["role"], turn["content"], turn.get("reasoning_content"), name=turn.get("name"))
            for turn in example.messages
        ],
        [Tool(tool["name"], tool) for tool in example.tools or []],
        thinking=variables.pop("enable_thinking", None),
        template_variables=variables,
    )


def _plans_for(model: Model, example: Example, max_tokens: int) -> list[Plan]:
    """The job that scores the expected reply, and the one that writes the model's own."""
    chat = _chat(example)
    opening, expected = render(model, chat).opening, example.expected
    # Only what the think policy leaves for the model to write is scored. A reply with no reasoning of its own
    # cannot follow an open think block or an unchosen channel, so those are closed for it first.
    if thought := THOUGHT.match(expected):
        expected = expected[{"free": 0, "reasoning": thought.start(1), "content": thought.end()}[opening] :]
    needs_closing = opening == "reasoning" or model.text.format.replies.has_channels
    scored_chat = dataclasses.replace(chat, answer_at_once=needs_closing and not thought)
    scoring = plan_scoring(model, scored_chat, expected, end_turn=True, background=True)
    writing = Request(chat, SamplingOptions(temperature=0), max_tokens, background=True)
    return [scoring, *(plan(model, writing) if max_tokens else [])]


async def evaluate(hub: Hub, model: Model, example: Example, max_tokens: int) -> Result:
    plans = await asyncio.to_thread(_plans_for, model, example, max_tokens)
    scoring, *written = await hub.start(plans).wait()
    nll, scored = -sum(token.logprob for token in scoring.scores), len(scoring.scores)
    if not written:
        return Result(nll, scored)
    (reply,) = written
    calls = [f"{call.name}({call.arguments})" for call in reply.calls]  # where text was expected
    output = "\n".join(filter(None, [reply.content, *calls]))
    return Result(
        nll,
        scored,
        output=output,
        exact_match=output.strip() == example.answer,
        json_valid=is_json(output),
        truncated=reply.finish == "length",
        output_tokens=len(reply.tokens),
        seconds=reply.last_token_at - reply.submitted - reply.queued,
    )


def one_of_each_format(models: Iterable[Model]) -> list[Model]:
    """Checkpoints of one run render a row alike, so checking it for one is enough."""
    return list({(id(m.text), msgspec.json.encode(m.settings)): m for m in models}.values())


def problems_in(examples: Sequence[Example], models: Sequence[Model]) -> list[Problem]:
    """The rows that are too long, or that a template refuses. Blocks."""
    problems = []
    for example in examples:
        for model in models:
            try:
                _plans_for(model, example, 0)
            except BadRequest as error:
                problems.append((example.line, f"for {model.name}: {error}"))
                break
    return problems
