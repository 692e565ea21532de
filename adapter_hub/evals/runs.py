"""Starts, resumes and cancels runs."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from sqlite3 import Row
from typing import Any

import msgspec
from blake3 import blake3

from adapter_hub.catalog.evals import EvalStore
from adapter_hub.catalog.names import BASE
from adapter_hub.errors import BadRequest, ClientLeft, HubError, LimitExceeded
from adapter_hub.evals.classifiers import READ_FIELDS, is_classifier
from adapter_hub.evals.datasets import encode_examples, refuse_rows, unused_fields
from adapter_hub.evals.examples import Example
from adapter_hub.evals.jobs import one_of_each_format, problems_in
from adapter_hub.evals.plans import MAX_MODELS, NO_BASELINE, Decoding, PlannedModel, RunPlan
from adapter_hub.evals.series import joined, run_to_join
from adapter_hub.evals.worker import Worker
from adapter_hub.hub.hub import Hub
from adapter_hub.hub.models import Model

log = logging.getLogger(__name__)
# Up to this much, summed over the prompt formats, is checked before the run gets its id.
_ROWS_CHECKED_AT_ONCE = 256
_BYTES_CHECKED_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class RunRequest:
    examples: list[Example]
    filename: str
    models: list[str]  # NAME@* is every version
    baseline: str | None  # None is the base if it is listed, or else the first; in a series, the base
    decoding: Decoding
    reuse: bool = False  # take an equal run, if one is done or running
    series: str | None = None  # join the run of this name, if there is one that measures alike


def _plan(request: RunRequest, models: dict[str, Model], baseline: str | None) -> RunPlan:
    """Refuses a run that would measure nothing, or compare unlike things."""
    examples, decoding = request.examples, request.decoding
    classifiers = [name for name, model in models.items() if is_classifier(model)]
    if classifiers and (others := [name for name in models if name not in classifiers]):
        raise BadRequest(f"{classifiers[0]} classifies, and {others[0]} writes. Evaluate each kind apart.", "models")
    if classifiers and (decoding.samples > 1 or decoding.temperature):
        raise BadRequest(f"{classifiers[0]} is a classifier, which draws no samples. Leave those options out.")
    alone = 0 if classifiers else sum(example.expected is None for example in examples)
    if alone == len(examples) and not decoding.max_tokens:
        raise BadRequest("No row has an expected reply, so there is no loss to measure. Raise max_tokens above 0.")
    return RunPlan(
        request.filename,
        len(examples),
        {name: PlannedModel.of(model) for name, model in models.items()},
        baseline,
        unused_fields=[name for name in unused_fields(examples) if not (classifiers and name in READ_FIELDS)],
        prompts_alone=alone,
        series=request.series,
        classifies=bool(classifiers),
        **msgspec.structs.asdict(decoding),
    )


class Evaluations:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self.store = EvalStore(hub.catalog.database)
        self.checked: dict[str, int] = {}  # rows so far, of each run that is being checked
        self._joining = asyncio.Lock()
        self._tasks: dict[str, asyncio.Task[None]] = {}

    async def _expand(self, patterns: list[str]) -> dict[str, Model]:
        names: dict[str, None] = {}
        for pattern in dict.fromkeys(patterns):
            name = pattern.removesuffix("@*")
            versions = await self._hub.models.versions_of(name) if name != pattern else []
            targets = await asyncio.to_thread(self._hub.catalog.records.targets, name)
            sides = list(map(str, targets)) if len(targets) > 1 else [name]
            names |= dict.fromkeys([f"{name}@{version.version}" for version in versions] or sides)
            if len(names) > MAX_MODELS:
                raise LimitExceeded(
                    f"That is over the limit of {MAX_MODELS} models in one run. Name fewer versions.", "models"
                )
        return {name: await self._hub.models.exactly(name) for name in names}

    async def _choose(self, request: RunRequest) -> tuple[dict[str, Model], str | None]:
        """The models, and which of them is the baseline."""
        models = await self._expand(request.models)
        bases = (name for name, model in models.items() if not model.adapter)
        usual = next(bases, next(iter(models)))
        if request.series:
            usual = NO_BASELINE if is_classifier(models[usual]) else BASE
        if (baseline := request.baseline or usual) == NO_BASELINE and baseline not in models:
            return models, None
        if baseline not in models:
            models[baseline] = await self._hub.models.exactly(baseline)
            if models[baseline].is_split:
                raise BadRequest(
                    f"{baseline} splits its requests. Name one of its targets as the baseline.", "baseline"
                )
        return models, baseline

    async def create(self, request: RunRequest, is_abandoned: Callable[[], bool] = bool) -> str:
        """A small run with bad rows is refused here. A large one fails in its checking stage."""
        examples, (models, baseline) = request.examples, await self._choose(request)
        plan = await asyncio.to_thread(_plan, request, models, baseline)
        stored = await asyncio.to_thread(encode_examples, examples)
        dataset = await asyncio.to_thread(lambda: blake3(stored).hexdigest())
        if request.reuse and (known := await asyncio.to_thread(self.store.find, dataset, plan.encode())):
            return known
        formats = one_of_each_format(models.values())
        is_small = (
            len(examples) * len(formats) <= _ROWS_CHECKED_AT_ONCE
            and len(stored) * len(formats) <= _BYTES_CHECKED_AT_ONCE
        )
        if is_small and (problems := await asyncio.to_thread(problems_in, examples, formats)):
            raise refuse_rows(request.filename, problems)
        if is_abandoned():
            raise ClientLeft("The client left before the run had an id, so it was not started.")
        async with self._joining:
            if request.series and (run := await asyncio.to_thread(run_to_join, self.store, dataset, plan)):
                return await self._join(run, plan, is_small)
            run_id = secrets.token_hex(6)
            await asyncio.to_thread(self.store.create, run_id, dataset, stored.decode(), plan.encode())
        self._launch(run_id, is_checked=is_small)
        return run_id

    async def _join(self, run: Row, addition: RunPlan, is_checked: bool) -> str:
        run_id, plan = run["id"], await joined(self.store, self._hub.models, run, addition)
        if plan != RunPlan.decode(run["plan"]) or run["status"] not in ("done", "running"):
            if task := self._tasks.get(run_id):
                task.cancel()
                await asyncio.wait([task])
            await asyncio.to_thread(self.store.reopen, run_id, plan.encode(), list(plan.models))
            self._launch(run_id, is_checked)
        return run_id

    def resume(self) -> None:
        self._spawn("resuming", self._resume())

    async def _resume(self) -> None:
        """Another hub's runs, in a shared data folder, are left to that hub."""
        served = {base.backend.info.name for base in self._hub.bases}
        for row in await asyncio.to_thread(self.store.running):
            if {model.base for model in RunPlan.decode(row["plan"]).models.values()} <= served:
                self._launch(row["id"], is_checked=row["done"] > 0)

    async def cancel(self, run_id: str) -> None:
        await asyncio.to_thread(self.store.run, run_id)
        await asyncio.to_thread(self.store.stop, run_id, "cancelled")
        if task := self._tasks.get(run_id):
            task.cancel()

    async def suspend(self) -> None:
        """Stops all runs without marking them, so that the next start resumes them."""
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _spawn(self, name: str, work: Coroutine[Any, Any, None]) -> None:
        self._tasks[name] = task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._tasks.pop(name))

    def _launch(self, run_id: str, is_checked: bool) -> None:
        if run_id not in self._tasks:
            self.checked |= {} if is_checked else {run_id: 0}
            self._spawn(run_id, self._run(run_id))

    async def _run(self, run_id: str) -> None:
        try:
            worker = await Worker.open(self._hub, self.store, run_id)
            if run_id in self.checked:
                async for count in worker.check():
                    self.checked[run_id] = count
                del self.checked[run_id]
            await worker.score()
            await asyncio.to_thread(self.store.finish, run_id, worker.stored_plan)
        except Exception as error:
            if not isinstance(error, HubError):
                log.error("Evaluation %s failed", run_id, exc_info=error)
            await asyncio.to_thread(self.store.stop, run_id, "failed", str(error))
        finally:
            self.checked.pop(run_id, None)
