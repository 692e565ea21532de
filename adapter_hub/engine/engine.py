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
from adapter_hub.errors import HubError, Unavailable

log = logging.getLogger(__name__)
Command = Callable[[], None]


class Engine:
    info: BaseInfo

    def __init__(self, open_runner: Callable[[], Runner], adapter_memory: int, max_adapters: int) -> None:
        """Starts loading at once; `ready` tells when that has ended."""
        self.ready: Future[None] = Future()
        self.failure: str | None = None
        self._inbox: queue.SimpleQueue[Sequence | Command] = queue.SimpleQueue()
        self._door = threading.Lock()  # nothing enters the inbox once the last call has emptied it
        self._keys = itertools.count()
        self._stats = EngineStats()
        self._closing = False
        self._reader = ThreadPoolExecutor(1, "adapter-reader")
        arguments = (open_runner, adapter_memory, max_adapters)
        self._thread = threading.Thread(target=self._main, args=arguments, name="device", daemon=True)
        self._thread.start()

    def submit(self, job: Job, sink: Sink) -> Cancel:
        key = next(self._keys)
        with self._door:
            if self.failure:
                raise Unavailable(self.failure)
            self._inbox.put(Sequence(key, job, sink, list(job.prompt)))
        return lambda: self._inbox.put(lambda: self._cancel(key))

    def pin(self, adapters: Many[AdapterHandle]) -> None:
        self._inbox.put(lambda: self._pin(adapters))

    def forget(self, digest: str) -> None:
        self._inbox.put(lambda: self._forget(digest))

    def stats(self) -> EngineStats:
        return self._stats

    def close(self) -> None:
        self._closing = True
        self._wake()
        if self.ready.done():
            self._thread.join()

    def _wake(self) -> None:
        self._inbox.put(lambda: None)

    def _cancel(self, key: int) -> None:
        if sequence := self._scheduler.sequences.get(key):
            self._scheduler.end(sequence, Progress(finish="cancelled"))

    def _pin(self, adapters: Many[AdapterHandle]) -> None:
        residency = self._scheduler.residency
        residency.pinned = frozenset(adapter.digest for adapter in adapters)
        for adapter in adapters:
            try:
                residency.claim(adapter, {sequence.job.digest for sequence in self._scheduler.running})
            except HubError as error:
                log.warning("The pinned adapter %s is not loaded. %s", adapter.digest[:12], error)

    def _forget(self, digest: str) -> None:
        in_use = {sequence.job.digest for sequence in self._scheduler.sequences.values()}
        if digest not in in_use | self._scheduler.residency.pinned:
            self._scheduler.residency.evict(digest)
            self._scheduler.pool.forget(digest)

    def _main(self, open_runner: Callable[[], Runner], adapter_memory: int, max_adapters: int) -> None:
        try:
            runner = open_runner()
        except BaseException as error:
            self.failure = str(error)
            return self.ready.set_exception(error)
        self.info, self._block_bytes = runner.info, runner.capacity.block_bytes
        residency = Residency(runner, adapter_memory, max_adapters, self._reader, self._wake)
        self._scheduler = Scheduler(runner, residency)
        self._publish_stats()
        self.ready.set_result(None)
        reason = "The hub is shutting down. Send the request again when it is back."
        try:
            busy = False
            while not self._closing:
                self._read_inbox(wait=not busy)
                busy = self._scheduler.step()
                self._publish_stats()
        except BaseException as error:
            log.critical("The device thread died", exc_info=error)
            reason = f"The device thread died ({error!r}). Restart the hub."
        self._turn_everyone_away(reason)

    def _read_inbox(self, wait: bool) -> None:
        while wait or not self._inbox.empty():
            item, wait = self._inbox.get(), False
            if isinstance(item, Sequence):
                self._scheduler.add(item)
            else:
                item()

    def _turn_everyone_away(self, reason: str) -> None:
        with self._door:
            self.failure = reason
        stranded = list(self._scheduler.sequences.values())
        while not self._inbox.empty():
            if isinstance(item := self._inbox.get(), Sequence):
                stranded.append(item)
        for sequence in stranded:
            sequence.sink(Progress(finish="error", error=Unavailable(reason)))
        self._reader.shutdown(wait=False, cancel_futures=True)
        del self._scheduler

    def _publish_stats(self) -> None:
        scheduler, pool = self._scheduler, self._scheduler.pool
        self._stats = replace(
            scheduler.stats,
            running=len(scheduler.running),
            waiting=len(scheduler.sequences) - len(scheduler.running),
            adapter_loads=scheduler.residency.loads,
            adapter_bytes=scheduler.residency.size,
            resident=scheduler.residency.resident,
            kv_used_bytes=pool.used * self._block_bytes,
            kv_cached_bytes=pool.cached * self._block_bytes,
            kv_total_bytes=pool.size * self._block_bytes,
        )
