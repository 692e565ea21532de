"""Starts, resumes and cancels runs. Their jobs are background work, which interactive requests displace."""

import asyncio
import dataclasses
import logging
import re
import secrets
from collections.abc import Iterator

import msgspec
from blake3 import blake3

from adapter_hub.catalog.evals import EvalStore
from adapter_hub.core.models import SamplingOptions
from adapter_hub.errors import BadRequest, Conflict, HubError, LimitExceeded, Unavailable
from adapter_hub.evals.datasets import Example, refuse_rows
from adapter_hub.evals.metrics import Result, is_json
from adapter_hub.evals.plans import Contestant, RunPlan
from adapter_hub.hub.hub import Hub
from adapter_hub.hub.models import Model
from adapter_hub.hub.requests import Plan, Request, plan, render
from adapter_hub.hub.scoring import plan_scoring
from adapter_hub.text.chat import Chat, Message

log = logging.getLogger(__name__)
_MAX_MODELS = 256
_WORKERS = 16
_MODELS_AT_ONCE = 8
_THOUGHT = re.compile(r"\s*<think>\n?(.*?</think>\s*)", re.S)


def _plans_for(model: Model, example: Example, max_tokens: int) -> list[Plan]:
    """The job that scores the expected reply, and the one that writes the model's own."""
    chat = Chat([Message(message["role"], message["content"]) for message in example.messages])
    opening, traits, expected = render(model, chat).opening, model.text.format.traits, example.expected
    # Only what the think policy leaves for the model to write is scored. A reply with no reasoning of its own
    # cannot follow an open think block or an unchosen channel, so those are closed for it first.
    if thought := _THOUGHT.match(expected):
        expected = expected[{"free": 0, "reasoning": thought.start(1), "content": thought.end()}[opening] :]
    needs_closing = opening == "reasoning" or bool(traits and traits.call_style == "harmony")
    scored_chat = dataclasses.replace(chat, answer_at_once=needs_closing and not thought)
    scoring = plan_scoring(model, scored_chat, expected, end_turn=True, background=True)
    writing = Request(chat, SamplingOptions(temperature=0), max_tokens, background=True)
    return [scoring, *(plan(model, writing) if max_tokens else [])]


class Evaluations:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self.store = EvalStore(hub.catalog.database)
        self._tasks: dict[str, asyncio.Task[None]] = {}

    async def _expand(self, patterns: list[str]) -> dict[str, Model]:
        names = []
        for pattern in patterns:
            name = pattern.removesuffix("@*")
            versions = self._hub.catalog.records.versions_of(name) if name != pattern else []
            names += [f"{name}@{version.version}" for version in versions] or [name]
        if len(names) > _MAX_MODELS:
            raise LimitExceeded(f"That is {len(names)} models, over the limit of {_MAX_MODELS} in one run.", "models")
        return {name: await self._hub.models.exactly(name) for name in names}

    async def create(
        self, examples: list[Example], filename: str, patterns: list[str], baseline: str | None, max_tokens: int
    ) -> str:
        models = await self._expand(patterns)
        baseline = baseline or next((name for name, model in models.items() if not model.adapter), next(iter(models)))
        if baseline not in models:
            models[baseline] = await self._hub.models.exactly(baseline)
        await asyncio.to_thread(_check_rows, list(models.values()), examples, filename)
        contestants = {
            name: Contestant(
                m.reference, m.digest, m.base.backend.info.name, m.version.step if m.version else None, m.settings
            )
            for name, m in models.items()
        }
        run_plan, run_id = (
            RunPlan(filename, len(examples), contestants, baseline, max_tokens),
            secrets.token_hex(6),
        )
        stored = msgspec.json.encode(examples)
        arguments = (
            run_id,
            blake3(stored).hexdigest(),
            stored.decode(),
            msgspec.json.encode(run_plan).decode(),
        )
        await asyncio.to_thread(self.store.create, *arguments)
        self._launch(run_id)
        return run_id

    def resume(self) -> None:
        """Another hub's runs, in a shared data folder, are left to that hub."""
        served = {base.backend.info.name for base in self._hub.bases}
        for row in self.store.runs():
            contestants = msgspec.json.decode(row["plan"], type=RunPlan).models.values()
            if row["status"] == "running" and all(contestant.base in served for contestant in contestants):
                self._launch(row["id"])

    async def cancel(self, run_id: str) -> None:
        self.store.run(run_id)
        await asyncio.to_thread(self.store.stop, run_id, "cancelled")
        if task := self._tasks.get(run_id):
            task.cancel()

    async def suspend(self) -> None:
        """Stops all runs without marking them, so that the next start resumes them."""
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _launch(self, run_id: str) -> None:
        self._tasks[run_id] = task = asyncio.create_task(self._run(run_id))
        task.add_done_callback(lambda _: self._tasks.pop(run_id))

    async def _run(self, run_id: str) -> None:
        try:
            while not await self._attempt(run_id):
                await asyncio.sleep(2)  # a replica is restarting, or the hub is about to stop
            await asyncio.to_thread(self.store.stop, run_id, "done")
        except Exception as error:
            if not isinstance(error, HubError):
                log.error("Evaluation %s failed", run_id, exc_info=error)
            await asyncio.to_thread(self.store.stop, run_id, "failed", str(error))

    async def _attempt(self, run_id: str) -> bool:
        row = self.store.run(run_id)
        run_plan = msgspec.json.decode(row["plan"], type=RunPlan)
        examples = msgspec.json.decode(self.store.examples(row["dataset"]), type=list[Example])
        done = {(result["model"], result["example"]) for result in self.store.results(run_id)}
        models = {name: await self._as_planned(contestant) for name, contestant in run_plan.models.items()}
        at_once = min(_MODELS_AT_ONCE, self._hub.settings.max_adapters)  # more would swap adapters for every row
        groups = [list(models)[first : first + at_once] for first in range(0, len(models), at_once)]
        work = ((name, i) for group in groups for i in range(len(examples)) for name in group if (name, i) not in done)

        async def worker(items: Iterator[tuple[str, int]]) -> None:
            for name, index in items:
                result = await self._evaluate(models[name], examples[index], run_plan.max_tokens)
                encoded = (name, index, msgspec.json.encode(result).decode())
                if not await asyncio.to_thread(self.store.add_results, run_id, [encoded]):
                    return

        workers = [asyncio.create_task(worker(work)) for _ in range(_WORKERS)]
        try:
            await asyncio.gather(*workers)
        except Unavailable as error:
            if type(error) is not Unavailable:
                raise
            return False
        finally:
            for task in workers:
                task.cancel()
        return True

    async def _as_planned(self, contestant: Contestant) -> Model:
        model = await self._hub.models.exactly(contestant.reference, contestant.settings)
        if model.digest != contestant.digest:
            raise Conflict(
                f"{contestant.reference} is no longer the adapter that this run began with. Start a new run."
            )
        return model

    async def _evaluate(self, model: Model, example: Example, max_tokens: int) -> Result:
        plans = await asyncio.to_thread(_plans_for, model, example, max_tokens)
        scoring, *written = await self._hub.start(plans).wait()
        loss = (-sum(token.logprob for token in scoring.scores), len(scoring.scores))
        if not written:
            return Result(*loss)
        (reply,) = written
        thought = _THOUGHT.match(example.expected)
        return Result(
            *loss,
            output=reply.content,
            exact_match=reply.content.strip() == example.expected[thought.end() if thought else 0 :].strip(),
            json_valid=is_json(reply.content),
            truncated=reply.finish == "length",
            output_tokens=len(reply.tokens),
            seconds=reply.last_token_at - reply.submitted - reply.queued,
        )


def _check_rows(models: list[Model], examples: list[Example], filename: str) -> None:
    """Finds rows that are too long, or that a template refuses, before any work starts."""
    formats = {(id(model.text), msgspec.json.encode(model.settings)): model for model in models}
    problems = []
    for example in examples:
        for model in formats.values():
            try:
                _plans_for(model, example, 0)
            except BadRequest as error:
                problems.append((example.line, f"for {model.name}: {error}"))
                break
    if problems:
        raise refuse_rows(filename, problems)
