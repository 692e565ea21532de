"""Every sequence in the engine, and its moves between waiting, running and ended."""

import logging
from collections import Counter

from adapter_hub.core.jobs import EngineStats, Progress
from adapter_hub.core.steps import Runner
from adapter_hub.engine.kv_cache import KVCacheManager
from adapter_hub.engine.sequence import Sequence
from adapter_hub.engine.waiting import WaitingQueue
from adapter_hub.errors import DeviceLost, HubError

log = logging.getLogger(__name__)


class Batch:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.cache = KVCacheManager(runner.capacity)
        self.stats = EngineStats()
        self.sequences: dict[int, Sequence] = {}
        self.running: list[Sequence] = []  # those with a slot, oldest first
        self.waiting, self.background = WaitingQueue(), WaitingQueue()

    @property
    def digests(self) -> set[str | None]:
        """The weights that the running sequences need."""
        return {sequence.job.digest for sequence in self.running}

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.key] = sequence
        self.cache.add(sequence)
        self._queue_of(sequence).append(sequence)

    def start(self, sequence: Sequence) -> None:
        self._queue_of(sequence).remove(sequence)
        self.running.append(sequence)

    def preempt(self, sequence: Sequence) -> None:
        """Back to the head of its queue. The prefix cache usually has most of it when it resumes."""
        self._stop(sequence)
        self._queue_of(sequence).prepend(sequence)
        self.stats.preemptions += 1

    def end(self, sequence: Sequence, progress: Progress) -> None:
        """The one way out, so that every job ends exactly once."""
        if sequence in self.running:
            self._stop(sequence)
            self._queue_of(sequence).end_turn(sequence.request)
        else:
            self._queue_of(sequence).remove(sequence)
        self.cache.remove(sequence)
        del self.sequences[sequence.key]  # not sooner: if the runner raises, the engine ends it
        sequence.sink(progress)

    def fail(self, sequence: Sequence, error: Exception, doing: str) -> None:
        """Raises `DeviceLost` again, since that ends every sequence and not one."""
        if isinstance(error, DeviceLost):
            raise error
        if isinstance(error, HubError):
            told = type(error)(error.message, error.param)  # without frames, which may hold tensors
        else:
            log.error("Failed while %s", doing, exc_info=error)
            told = HubError(f"The engine failed while {doing}: {error!r}. The server's log has the details.")
        self.end(sequence, Progress(finish="error", error=told))

    def preemption_order(self) -> list[tuple[Sequence, int]]:
        """Background work, then the requests with the most slots, the youngest sequence first.

        Each comes with the number of slots that its request would keep.
        """
        held: Counter[object] = Counter()
        order = []
        for sequence in self.running:
            order.append((sequence, held[sequence.request]))
            held[sequence.request] += 1
        return sorted(order, key=lambda pair: (pair[0].job.background, pair[1]))[::-1]

    def _queue_of(self, sequence: Sequence) -> WaitingQueue:
        return self.background if sequence.job.background else self.waiting

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.cache.free(sequence)
        self._runner.release(sequence.key)
