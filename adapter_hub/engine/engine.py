"""The engine's loop, and the thread that runs it. That thread owns the device."""

import itertools
import logging
import queue
import threading
from collections import abc
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from adapter_hub.core.adapters import AdapterHandle, BaseInfo
from adapter_hub.core.jobs import Cancel, EngineStats, Job, Progress, Sink
from adapter_hub.core.steps import LaunchedStep, Runner
from adapter_hub.engine.lora_manager import LoraManager
from adapter_hub.engine.runners import Runners
from adapter_hub.engine.scheduler import Scheduler, Step
from adapter_hub.engine.sequence import LoraKey, Sequence
from adapter_hub.engine.structured_output import GrammarMasks
from adapter_hub.errors import DeviceLost, Unavailable

log = logging.getLogger(__name__)
T = TypeVar("T")
_GRAMMAR_THREADS = 4
SHUTTING_DOWN = "The hub is shutting down. Send the request again when it is back."


class _InFlight(NamedTuple):
    step: Step
    launched: LaunchedStep


class EngineCore:
    """Schedule, launch, collect. On a GPU, each step is prepared while the one before it runs."""

    def __init__(self, runners: Runners, scheduler: Scheduler) -> None:
        self._runners, self._scheduler = runners, scheduler
        self._in_flight: _InFlight | None = None

    def step(self) -> bool:
        """Returns False when nothing can be done until a job, an adapter or a grammar's mask arrives."""
        scheduler = self._scheduler
        if self._in_flight:
            scheduler.assume_success(self._in_flight.step)
        preemptions = scheduler.stats.preemptions
        sequences = len(scheduler.sequences)
        step = scheduler.schedule()
        if not step:
            made_room = scheduler.stats.preemptions > preemptions or len(scheduler.sequences) < sequences
            had_work = bool(self._in_flight)
            self.collect()
            return had_work or made_room
        try:
            launched = self._runners.launch(step.chunks)  # returns at once
        except DeviceLost:
            raise
        except Exception as error:
            self.collect()
            scheduler.recover(step, error)
            return True
        self.collect()  # the step before, while this one runs
        self._in_flight = _InFlight(step, launched)
        if scheduler.needs_outcome(step):
            self.collect()
        return True

    def collect(self) -> None:
        """Waits for the step in flight, if there is one, and hands out its tokens."""
        if not self._in_flight:
            return
        step, launched = self._in_flight
        self._in_flight = None
        try:
            outcomes = launched.collect()
        except DeviceLost:
            raise
        except Exception as error:
            self._scheduler.recover(step, error)
        else:
            self._scheduler.update(step, outcomes)


@dataclass
class _Task:
    """Work for the device thread that needs the device to itself."""

    work: Callable[[], Any]
    is_due: Callable[[], bool]
    done: Future[Any]


class Engine:
    """Runs an `EngineCore` on a thread of its own. Other threads reach it only through its inbox."""

    info: BaseInfo  # these two exist once it is ready
    runner: Runner

    def __init__(
        self,
        open_runner: Callable[[], Runner],
        adapter_memory: int,
        max_adapters: int,
        on_step_end: Callable[["Engine"], None] | None = None,
    ) -> None:
        """Starts loading at once; `ready` tells when that has ended.

        `on_step_end` runs on the device thread whenever the sinks have had a step's output, and `stats` are up to date.
        """
        self.ready: Future[None] = Future()
        self.error: Unavailable | None = None  # once it has stopped
        self.asleep = False  # from when `sleep` is called until `wake` has succeeded
        self._sleep_lock = threading.Condition(threading.Lock())
        self._on_step_end = on_step_end
        self._inbox: queue.SimpleQueue[Sequence | _Task | Callable[[], None]] = queue.SimpleQueue()
        self._inbox_lock = threading.Lock()  # nothing enters once the inbox was emptied for good
        self._keys = itertools.count()
        self._stats = EngineStats()
        self._closing = False
        self._tasks: list[_Task] = []
        self._has_kv_memory = True
        self._holds_jobs = False  # from when it starts to fall asleep
        self._held: dict[int, Sequence] = {}
        self._reader = ThreadPoolExecutor(1, "adapter-reader")
        self._grammar_workers = ThreadPoolExecutor(_GRAMMAR_THREADS, "grammar")
        arguments = (open_runner, adapter_memory, max_adapters)
        self._thread = threading.Thread(target=self._main, args=arguments, name="device", daemon=True)
        self._thread.start()

    # For any thread.

    @property
    def failure(self) -> str | None:
        return self.error.message if self.error else None

    def submit(self, job: Job, sink: Sink) -> Cancel:
        key = next(self._keys)
        self._post(Sequence(key, job, sink))
        return lambda: self._inbox.put(lambda: self._cancel(key))

    def pin(self, adapters: abc.Sequence[tuple[AdapterHandle, str | None]]) -> None:
        self._inbox.put(lambda: self._pin(adapters))

    def forget(self, digest: str) -> None:
        self._inbox.put(lambda: self._forget(digest))

    def stats(self) -> EngineStats:
        return self._stats

    def between_steps(self, work: Callable[[], T], empties_cache: bool = False) -> T:
        """Blocks, and runs `work` on the device thread with no step in flight.

        With `empties_cache`, every sequence is preempted first, and `work` may resize the KV cache.
        """

        def with_empty_cache() -> T:
            self._scheduler.preempt_all()
            try:
                return work()
            finally:
                self._scheduler.reset_cache()

        return self._run(with_empty_cache if empties_cache else work).result()

    def attach(self, precision: str, runner: Runner) -> None:
        """Blocks. From then on `runner` serves the jobs of that precision. It must use the first runner's KV cache."""
        self.between_steps(lambda: self._attach(precision, runner))

    def detach(self, precision: str) -> Future[None]:
        """Lets go of that precision's runner, once no job needs it."""

        def is_unused() -> bool:
            sequences = itertools.chain(self._scheduler.sequences.values(), self._held.values())
            return all(sequence.job.precision != precision for sequence in sequences)

        return self._run(lambda: self._detach(precision), when=is_unused)

    def sleep(self) -> None:
        """Blocks until the jobs submitted so far have ended and the KV cache's memory is given back.

        The prefix cache is lost. Adapters stay on the device, and new jobs wait for `wake`.
        """
        with self._sleep_lock:
            self.asleep = True
            self._inbox.put(self._hold_jobs)
            self._run(self._sleep, when=lambda: not self._scheduler.sequences).result()

    def wake(self) -> None:
        """Blocks. Raises `OutOfMemory`, and sleeps on, if the memory is no longer free."""
        with self._sleep_lock:
            self.between_steps(self._wake)
            self.asleep = False
            self._sleep_lock.notify_all()

    @contextmanager
    def kept_awake(self) -> Iterator[None]:
        """Waits until the engine is awake. `sleep` then waits for the block to end."""
        with self._sleep_lock:
            while self.asleep and not self.failure:
                self._sleep_lock.wait(1)  # a failure wakes nobody
            if self.error:
                raise self.error.copy()
            yield

    def close(self) -> None:
        self._closing = True
        self._nudge()
        if self.ready.done():
            self._thread.join()

    def _run(self, work: Callable[[], T], when: Callable[[], bool] = lambda: True) -> Future[T]:
        done: Future[T] = Future()
        self._post(_Task(work, when, done))
        return done

    def _post(self, item: Sequence | _Task) -> None:
        with self._inbox_lock:
            if self.error:
                raise self.error.copy()
            self._inbox.put(item)

    def _nudge(self) -> None:
        self._inbox.put(lambda: None)

    # On the device thread.

    def _main(self, open_runner: Callable[[], Runner], adapter_memory: int, max_adapters: int) -> None:
        try:
            self.runner = open_runner()
        except BaseException as error:
            self.error = Unavailable(str(error))
            self.ready.set_exception(error)
            return
        self.info = self.runner.info
        self._runners = Runners(self.runner)
        loras = LoraManager(self._runners, adapter_memory, max_adapters, self._reader, self._nudge)
        self._scheduler = Scheduler(self._runners, loras, GrammarMasks(self._grammar_workers, self._nudge))
        self._core = EngineCore(self._runners, self._scheduler)
        self._publish()
        self.ready.set_result(None)
        reason = Unavailable(SHUTTING_DOWN)
        try:
            self._loop()
        except DeviceLost as error:
            log.critical("The device was lost", exc_info=error)
            reason = error.copy()
        except BaseException as error:
            log.critical("The device thread died", exc_info=error)
            reason = Unavailable(f"The device thread died ({error!r}). Restart the hub.")
        self._turn_everyone_away(reason)

    def _loop(self) -> None:
        is_busy = False
        while not self._closing:
            self._read_inbox(wait=not is_busy)
            is_busy = self._core.step()
            is_busy |= self._run_due_tasks()
            self._publish()

    def _read_inbox(self, wait: bool) -> None:
        while wait or not self._inbox.empty():
            item = self._inbox.get()
            wait = False
            if isinstance(item, _Task):
                self._tasks.append(item)
            elif not isinstance(item, Sequence):
                item()
            elif self._holds_jobs:
                self._held[item.key] = item
            else:
                self._scheduler.add(item)

    def _run_due_tasks(self) -> bool:
        due = [task for task in self._tasks if task.is_due()]
        for task in due:
            self._core.collect()
            try:
                result = task.work()
            except DeviceLost:
                raise
            except Exception as error:
                task.done.set_exception(error)
            else:
                self._publish()
                task.done.set_result(result)
            self._tasks.remove(task)
        return bool(due)

    def _cancel(self, key: int) -> None:
        if key in self._scheduler.sequences:
            self._scheduler.finish(self._scheduler.sequences[key], Progress(finish="cancelled"))
        elif key in self._held:
            self._held.pop(key).sink(Progress(finish="cancelled"))

    def _pin(self, adapters: abc.Sequence[tuple[AdapterHandle, str | None]]) -> None:
        loras, in_use = self._scheduler.loras, self._scheduler.loras_in_use
        wanted = {LoraKey(adapter.digest, precision): adapter for adapter, precision in adapters}
        loras.pinned = frozenset(wanted)
        for key, adapter in wanted.items():
            try:
                if key.precision in self._runners.by_precision and loras.has_room(key, adapter, in_use):
                    loras.claim(key, adapter, in_use)
            except DeviceLost:
                raise
            except Exception as error:
                log.warning("The pinned adapter %s is not loaded. %s", key.digest[:12], error)

    def _forget(self, digest: str) -> None:
        scheduler = self._scheduler
        needed = {sequence.lora for sequence in scheduler.sequences.values()} | scheduler.loras.pinned
        keys = [LoraKey(digest, precision) for precision in self._runners.by_precision]
        if needed.isdisjoint(keys):
            for key in keys:
                scheduler.loras.forget(key)
            scheduler.cache.forget(digest)

    def _attach(self, precision: str, runner: Runner) -> None:
        if precision in self._runners.by_precision:
            raise ValueError(f"The {precision} runner is still attached. Wait for `detach` to end.")
        self._runners.by_precision[precision] = runner

    def _detach(self, precision: str) -> None:
        loras = self._scheduler.loras
        for key in loras.known:
            if key.precision == precision:
                loras.forget(key)
        self._runners.by_precision.pop(precision, None)

    def _hold_jobs(self) -> None:
        self._holds_jobs = True

    def _sleep(self) -> None:
        if self._has_kv_memory:
            self._has_kv_memory = False
            self._scheduler.reset_cache()
            self._runners.sleep()

    def _wake(self) -> None:
        if not self._has_kv_memory:
            self._runners.wake()
            self._has_kv_memory = True
        self._holds_jobs = False
        for key in list(self._held):
            self._scheduler.add(self._held.pop(key))

    def _turn_everyone_away(self, reason: Unavailable) -> None:
        with self._inbox_lock:
            self.error = reason
        stranded: list[object] = [*self._scheduler.sequences.values(), *self._held.values(), *self._tasks]
        while not self._inbox.empty():
            stranded.append(self._inbox.get())
        for item in stranded:
            if isinstance(item, Sequence):
                item.sink(Progress(finish="error", error=reason.copy()))
            elif isinstance(item, _Task):
                item.done.set_exception(reason.copy())
        if self._on_step_end:
            self._on_step_end(self)
        for executor in (self._reader, self._grammar_workers):
            executor.shutdown(wait=False, cancel_futures=True)
        self._held.clear()
        self._tasks.clear()
        del self._core, self._scheduler, self._runners, self.runner  # and with them the weights

    def _publish(self) -> None:
        scheduler, loras = self._scheduler, self._scheduler.loras
        kv_bytes = scheduler.cache.usage()
        self._stats = replace(
            scheduler.stats,
            running=len(scheduler.running),
            waiting=len(scheduler.sequences) - len(scheduler.running) + len(self._held),
            adapter_loads=loras.loads,
            adapter_bytes=loras.size,
            resident=[key.digest for key in loras.resident],
            **(kv_bytes if self._has_kv_memory else dict.fromkeys(kv_bytes, 0)),
        )
        if self._on_step_end:
            self._on_step_end(self)
