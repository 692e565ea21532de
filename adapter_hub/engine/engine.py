"""The thread that owns the device. Loading, swapping, evicting and forward passes all happen on it."""

import itertools
import logging
import queue
import threading
from collections.abc import Callable
from collections.abc import Sequence as Many
from concurrent.futures import Future, ThreadPoolExecutor

from msgspec.structs import replace

from adapter_hub.core.adapters import AdapterHandle, BaseInfo
from adapter_hub.core.jobs import Cancel, EngineStats, Job, Progress, Sink
from adapter_hub.core.steps import Runner
from adapter_hub.engine.residency import Residency
from adapter_hub.engine.scheduler import Scheduler
from adapter_hub.engine.sequence import Sequence
from adapter_hub.engine.sleep import Sleep, SleepRequest
from adapter_hub.errors import DeviceLost, Unavailable

log = logging.getLogger(__name__)
Command = Callable[[], None]


class Engine:
    info: BaseInfo

    def __init__(self, open_runner: Callable[[], Runner], adapter_memory: int, max_adapters: int) -> None:
        """Starts loading at once; `ready` tells when that has ended."""
        self.ready: Future[None] = Future()
        self.failure: str | None = None
        self.asleep = False  # from when `sleep` is called until `wake` has succeeded
        self._sleep_lock = threading.Lock()
        self._failure_kind = Unavailable
        self._inbox: queue.SimpleQueue[Sequence | SleepRequest | Command] = queue.SimpleQueue()
        self._inbox_lock = threading.Lock()  # no job enters once the inbox was emptied for good
        self._keys = itertools.count()
        self._stats = EngineStats()
        self._closing = False
        self._reader = ThreadPoolExecutor(1, "adapter-reader")
        arguments = (open_runner, adapter_memory, max_adapters)
        self._thread = threading.Thread(target=self._main, args=arguments, name="device", daemon=True)
        self._thread.start()

    def submit(self, job: Job, sink: Sink) -> Cancel:
        key = next(self._keys)
        self._post(Sequence(key, job, sink))
        return lambda: self._inbox.put(lambda: self._cancel(key))

    def pin(self, adapters: Many[AdapterHandle]) -> None:
        self._inbox.put(lambda: self._pin(adapters))

    def forget(self, digest: str) -> None:
        self._inbox.put(lambda: self._forget(digest))

    def stats(self) -> EngineStats:
        return self._stats

    def sleep(self) -> None:
        """Blocks until the jobs submitted so far have ended and the KV store's memory is given back.

        The prefix cache is lost. Adapters stay on the device, and new jobs wait for `wake`.
        """
        with self._sleep_lock:
            self.asleep = True
            self._post(SleepRequest(True, done := Future[None]()))
            done.result()

    def wake(self) -> None:
        """Blocks. Raises `OutOfMemory`, and sleeps on, if the memory is no longer free."""
        with self._sleep_lock:
            self._post(SleepRequest(False, done := Future[None]()))
            done.result()
            self.asleep = False

    def close(self) -> None:
        self._closing = True
        self._nudge()
        if self.ready.done():
            self._thread.join()

    def _post(self, item: Sequence | SleepRequest) -> None:
        with self._inbox_lock:
            if self.failure:
                raise self._failure_kind(self.failure)
            self._inbox.put(item)

    def _nudge(self) -> None:
        self._inbox.put(lambda: None)

    def _cancel(self, key: int) -> None:
        batch = self._scheduler.batch
        if sequence := batch.sequences.get(key):
            batch.end(sequence, Progress(finish="cancelled"))
        elif sequence := self._sleep.held.pop(key, None):
            sequence.sink(Progress(finish="cancelled"))

    def _pin(self, adapters: Many[AdapterHandle]) -> None:
        residency, in_use = self._scheduler.residency, self._scheduler.batch.digests
        residency.pinned = frozenset(adapter.digest for adapter in adapters)
        for adapter in adapters:
            try:
                if residency.has_room(adapter, in_use):
                    residency.claim(adapter, in_use)
            except DeviceLost:
                raise
            except Exception as error:
                log.warning("The pinned adapter %s is not loaded. %s", adapter.digest[:12], error)

    def _forget(self, digest: str) -> None:
        batch, residency = self._scheduler.batch, self._scheduler.residency
        in_use = {sequence.job.digest for sequence in batch.sequences.values()}
        if digest not in in_use | residency.pinned:
            residency.forget(digest)
            batch.cache.forget(digest)

    def _main(self, open_runner: Callable[[], Runner], adapter_memory: int, max_adapters: int) -> None:
        try:
            runner = open_runner()
        except BaseException as error:
            self.failure = str(error)
            return self.ready.set_exception(error)
        self.info = runner.info
        residency = Residency(runner, adapter_memory, max_adapters, self._reader, self._nudge)
        self._scheduler = Scheduler(runner, residency)
        self._sleep = Sleep(runner, self._scheduler.batch)
        self._publish_stats()
        self.ready.set_result(None)
        reason = "The hub is shutting down. Send the request again when it is back."
        try:
            busy = False
            while not self._closing:
                self._read_inbox(wait=not busy)
                busy = self._scheduler.step()
                busy |= self._sleep.advance()
                self._publish_stats()
        except DeviceLost as error:
            log.critical("The device was lost", exc_info=error)
            reason, self._failure_kind = error.message, DeviceLost
        except BaseException as error:
            log.critical("The device thread died", exc_info=error)
            reason = f"The device thread died ({error!r}). Restart the hub."
        self._turn_everyone_away(reason)

    def _read_inbox(self, wait: bool) -> None:
        while wait or not self._inbox.empty():
            item, wait = self._inbox.get(), False
            if isinstance(item, SleepRequest):
                self._sleep.request = item
            elif not isinstance(item, Sequence):
                item()
            elif self._sleep.holds_new_jobs:
                self._sleep.held[item.key] = item
            else:
                self._scheduler.batch.add(item)

    def _turn_everyone_away(self, reason: str) -> None:
        with self._inbox_lock:
            self.failure = reason
        stranded: list[object] = [*self._scheduler.batch.sequences.values(), *self._sleep.held.values()]
        while not self._inbox.empty():
            stranded.append(self._inbox.get())
        for item in (*stranded, self._sleep.request):
            if isinstance(item, Sequence):
                item.sink(Progress(finish="error", error=self._failure_kind(reason)))
            elif isinstance(item, SleepRequest):
                item.done.set_exception(self._failure_kind(reason))
        self._reader.shutdown(wait=False, cancel_futures=True)
        del self._scheduler, self._sleep  # and with them the runner

    def _publish_stats(self) -> None:
        batch, residency = self._scheduler.batch, self._scheduler.residency
        self._stats = replace(
            batch.stats,
            running=len(batch.running),
            waiting=len(batch.sequences) - len(batch.running) + len(self._sleep.held),
            adapter_loads=residency.loads,
            adapter_bytes=residency.size,
            resident=residency.resident,
            **{name: size * self._sleep.has_memory for name, size in batch.cache.usage().items()},
        )
