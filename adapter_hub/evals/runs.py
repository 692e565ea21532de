"""Starts, resumes and cancels runs."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Coroutine
from sqlite3 import Row
from typing import Any

from blake3 import blake3

from adapter_hub.catalog.evals import EvalStore
from adapter_hub.errors import ClientLeft, HubError
from adapter_hub.evals.datasets import encode_examples, refuse_rows
from adapter_hub.evals.jobs import one_of_each_format, problems_in
from adapter_hub.evals.plans import RunPlan
from adapter_hub.evals.requests import RunRequest, choose_models, plan_run
from adapter_hub.evals.series import joined, run_to_join
from adapter_hub.evals.worker import Worker
from adapter_hub.hub.hub import Hub

log = logging.getLogger(__name__)
# Up to this much, summed over the prompt formats, is checked before the run gets its id.
_ROWS_CHECKED_AT_ONCE = 256
_BYTES_CHECKED_AT_ONCE = 1 << 20


class Evaluations:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self.store = EvalStore(hub.catalog.database)
        self.checked: dict[str, int] = {}  # rows so far, of each run that is being checked
        self._joining = asyncio.Lock()
        self._tasks: dict[str, asyncio.Task[None]] = {}

    async def create(self, request: RunRequest, is_abandoned: Callable[[], bool] = bool) -> str:
        """A small run with bad rows is refused here. A large one fails in its checking stage."""
        examples, (models, baseline) = request.examples, await choose_models(self._hub, request)
        plan = await asyncio.to_thread(plan_run, request, models, baseline)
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
