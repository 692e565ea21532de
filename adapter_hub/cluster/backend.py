"""A base's replicas, as one backend for the hub."""

import asyncio
import dataclasses
import logging
import weakref
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from blake3 import blake3
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException

from adapter_hub.catalog.store import BlendedAdapter, StoredAdapter
from adapter_hub.cluster.board import REPORT_SECONDS, AdapterFiles
from adapter_hub.core.adapters import AdapterHandle, BaseInfo
from adapter_hub.core.jobs import COUNTERS, Cancel, EngineStats, Job, Progress, Sink
from adapter_hub.errors import HubError, Unavailable

log = logging.getLogger(__name__)
_RAY_ERRORS = (RayError, RayServeException)
_ATTEMPTS = 4
Pins = Sequence[tuple[AdapterHandle, str | None]]


class Totals:
    """A base's figures, summed over its replicas.

    Counters keep a dead replica's part, since Prometheus reads any fall as a restart from zero.
    """

    def __init__(self) -> None:
        self.stats = EngineStats(engines=0)
        self._last_seen: dict[str, EngineStats] = {}  # including silent replicas, which may yet report again

    def update(self, live: dict[str, EngineStats]) -> None:
        self._last_seen |= live
        sums = {
            name: sum(getattr(stats, name) for stats in (self._last_seen if name in COUNTERS else live).values())
            for name in EngineStats.__struct_fields__
            if name != "resident"
        }
        resident = sorted({digest for stats in live.values() for digest in stats.resident})
        self.stats = EngineStats(**sums, resident=resident)


def _files_of(adapter: AdapterHandle) -> AdapterFiles:
    if isinstance(adapter, BlendedAdapter):  # mixed here, so a replica sees an ordinary adapter
        weights = adapter.read_weights()
        return AdapterFiles(adapter.config, weights, blake3(weights.data).hexdigest())
    assert isinstance(adapter, StoredAdapter)
    return AdapterFiles(adapter.config, adapter.read_weights(), adapter.blob)


class RayBackend:
    info: BaseInfo

    def __init__(self, handle: Any, board: Any) -> None:
        self.failure: str | None = None
        self._handle, self._board = handle, board
        self._loop = asyncio.get_running_loop()
        self._totals = Totals()
        self._pins: Pins = ()
        self._loads = 0  # of the unquantized weights, not yet released
        self._load_lock = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._shipping: weakref.WeakValueDictionary[str, asyncio.Task[Any]] = weakref.WeakValueDictionary()
        self._closing = False
        self._awake = asyncio.Event()
        self._sleep_lock = asyncio.Lock()
        self._awake.set()
        self._admitted: set[asyncio.Task[Any]] = set()

    async def start(self) -> None:
        infos = await self._handle.broadcast("info").results_async()
        self.info = min(infos, key=lambda info: info.context)
        self._spawn(self._poll())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def submit(self, job: Job, sink: Sink) -> Cancel:
        task = self._spawn(self._relay(job, sink))
        task.add_done_callback(partial(self._report_end, sink))

        def cancel() -> None:
            task.cancel()

        return cancel

    def _report_end(self, sink: Sink, task: asyncio.Task[None]) -> None:
        if task.cancelled() and not self._closing:
            sink(Progress(finish="cancelled"))
        elif task.cancelled():
            sink(Progress(finish="error", error=Unavailable("The hub is shutting down. Send the request again.")))
        elif error := task.exception():
            cause = error.cause if isinstance(error, RayTaskError) else error
            if not isinstance(cause, HubError):
                log.warning("A replica failed a request: %s", type(cause).__name__)
                cause = Unavailable(f"The replica was lost ({type(cause).__name__}). Send the request again.")
            sink(Progress(finish="error", error=cause.copy()))

    async def _relay(self, job: Job, sink: Sink) -> None:
        """Runs a job on a replica, and passes its progress on. A lost job is retried only if it has shown nothing."""
        await self._admit()
        bare = dataclasses.replace(job, adapter=None)
        files = None
        began = False
        failures = 0
        spilled = job.adapter is None
        while True:
            # First to a replica that holds the adapter. If its batch is full, to a less busy one.
            affinity = "" if spilled else job.digest
            handle = self._handle.options(stream=True, multiplexed_model_id=affinity)
            response = handle.run.remote(bare, job.digest, files, may_decline=not spilled)
            try:
                async for batch in response:
                    if batch == "batch full":
                        spilled = True
                    elif batch == "no adapter":
                        assert job.adapter
                        shipment = self._ship(job.adapter)
                        files = await asyncio.shield(shipment)
                    else:
                        began = True
                        for progress in batch:
                            sink(progress)
                        if batch[-1].finish:
                            return
            except _RAY_ERRORS:
                failures += 1
                if began or failures == _ATTEMPTS:
                    raise
                await asyncio.sleep(0.2 * failures)
            except asyncio.CancelledError:
                response.cancel()
                raise

    async def _admit(self) -> None:
        """Waits until the base is awake. Jobs wait here, since a replica that Ray restarts comes up awake."""
        while not self._awake.is_set():
            await self._awake.wait()
        task = asyncio.current_task()
        assert task
        self._admitted.add(task)
        task.add_done_callback(self._admitted.discard)

    @property
    def asleep(self) -> bool:
        return not self._awake.is_set()

    def sleep(self) -> None:
        asyncio.run_coroutine_threadsafe(self._sleep(), self._loop).result()

    def wake(self) -> None:
        asyncio.run_coroutine_threadsafe(self._wake(), self._loop).result()

    async def _sleep(self) -> None:
        async with self._sleep_lock:
            self._awake.clear()
            if self._admitted:
                await asyncio.wait(self._admitted)
            await self._tell_replicas("sleep")

    async def _wake(self) -> None:
        async with self._sleep_lock:
            await self._tell_replicas("wake")
            self._awake.set()

    def load_unquantized(self) -> BaseInfo:
        return asyncio.run_coroutine_threadsafe(self._load_unquantized(), self._loop).result()

    def release_unquantized(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(lambda: self._spawn(self._release_unquantized()))

    async def _load_unquantized(self) -> BaseInfo:
        """Loads the unquantized weights on every replica or on none, since a job may go to any."""
        self._loads += 1
        try:
            async with self._load_lock:
                return (await self._tell_replicas("load_unquantized"))[0]
        except HubError:
            await self._release_unquantized()
            raise

    async def _release_unquantized(self) -> None:
        async with self._load_lock:
            self._loads -= 1
            if not self._loads:
                with suppress(HubError):  # a replica that was lost holds nothing
                    await self._tell_replicas("release_unquantized")

    async def _tell_replicas(self, method: str) -> list[Any]:
        try:
            return await self._handle.broadcast(method).results_async()
        except _RAY_ERRORS as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if isinstance(cause, HubError):
                raise cause.copy() from None
            raise Unavailable(f"A replica did not {method} ({type(cause).__name__}). Try again.") from error

    def _ship(self, adapter: AdapterHandle) -> asyncio.Task[Any]:
        """Puts an adapter's files in Ray's object store, once for all the jobs that hold the returned task."""
        task = self._shipping.get(adapter.digest)
        if task is None:
            task = asyncio.create_task(asyncio.to_thread(lambda: ray.put(_files_of(adapter))))
            self._shipping[adapter.digest] = task
        return task

    def _send_pins(self, pins: Pins) -> None:
        files = {(adapter.digest, precision): _files_of(adapter) for adapter, precision in pins}
        ray.get(self._board.pin.remote(files))

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            try:
                reports, pinned = await self._board.read.remote()
                self._totals.update(reports)
                self.failure = None if reports else f"No replica of {self.info.name} is up; Ray restarts them."
                if pinned != {(adapter.digest, precision) for adapter, precision in self._pins}:
                    await asyncio.to_thread(self._send_pins, self._pins)
            except RayError as error:
                self.failure = f"Ray does not answer ({type(error).__name__})."
            except HubError as error:
                log.warning("Adapters are no longer pinned. %s", error)
                self._pins = ()

    def pin(self, adapters: Pins) -> None:
        self._pins = adapters

    def forget(self, digest: str) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._board.forget.remote, digest)

    def stats(self) -> EngineStats:
        return self._totals.stats

    def close(self) -> None:
        self._closing = True
        self._loop.call_soon_threadsafe(lambda: [task.cancel() for task in self._tasks])
