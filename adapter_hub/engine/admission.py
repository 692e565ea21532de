"""Which waiting sequences get a slot. It is fair between requests, however many sequences each has."""

from collections import Counter
from functools import cached_property

from adapter_hub.engine.batch import Batch
from adapter_hub.engine.kv_cache import KVCacheManager
from adapter_hub.engine.reservation import Reservation
from adapter_hub.engine.residency import Residency
from adapter_hub.engine.sequence import Sequence
from adapter_hub.engine.waiting import WaitingQueue


def admit(batch: Batch, residency: Residency, slots: int) -> None:
    """Background work gets at most half of the slots, and only while nobody else waits."""
    if batch.waiting:
        _Round(batch, residency, slots).admit(batch.waiting)
    if batch.background and not batch.waiting:
        _Round(batch, residency, max(1, slots // 2)).admit(batch.background)


class _Budget:
    """The slots, KV memory and adapter memory that `holders` leave."""

    def __init__(self, holders: list[Sequence], slots: int, cache: KVCacheManager, residency: Residency) -> None:
        self._holders, self._slots = list(holders), slots
        self._cache, self._residency = cache, residency

    @cached_property
    def _memory(self) -> Reservation:
        memory = self._cache.reservation()
        for holder in self._holders:
            memory.add(holder)
        return memory

    def fits(self, sequence: Sequence) -> bool:
        if len(self._holders) >= self._slots or (self._holders and not self._memory.fits(sequence)):
            return False
        adapter, in_use = sequence.job.adapter, {holder.job.digest for holder in self._holders}
        return not adapter or self._residency.has_room(adapter, in_use)

    def add(self, sequence: Sequence) -> None:
        self._memory.add(sequence)
        self._holders.append(sequence)


class _Round:
    def __init__(self, batch: Batch, residency: Residency, slots: int) -> None:
        self._batch, self._residency, self._slots = batch, residency, slots
        self._budget = self._budget_beside(batch.running)
        self._held = Counter(sequence.request for sequence in batch.running)

    def admit(self, queue: WaitingQueue) -> None:
        """Start sequences in the queue's order, up to the first that does not fit.

        Skipping past that one would let a busy adapter starve a cold one for ever. But a request
        whose turn has just come takes all that fits: two that cannot run side by side would
        otherwise alternate, one sequence at a time.
        """
        begun = []
        while sequence := queue.next(self._held):
            is_first = not self._held[sequence.request]
            if not self._place(sequence, may_preempt=not sequence.job.background):
                break
            if is_first:
                begun.append(sequence.request)
        for request in begun:
            while (sequence := queue.first_of(request)) and self._place(sequence, may_preempt=False):
                pass

    def _place(self, sequence: Sequence, may_preempt: bool) -> bool:
        """Start it, or end it if it can never run. False means that it must wait."""
        try:
            if not self._budget.fits(sequence) and not (may_preempt and self._preempt_for(sequence)):
                return False
            if sequence.job.adapter:
                self._residency.claim(sequence.job.adapter, self._batch.digests)
        except Exception as error:
            self._batch.fail(sequence, error, "loading the adapter")
            return True
        self._batch.start(sequence)
        self._budget.add(sequence)
        self._held[sequence.request] += 1
        return True

    def _preempt_for(self, sequence: Sequence) -> bool:
        """Preempt as few as make room, and none if no number would.

        A request gives up a slot only if it still has as many as the taker, so none is taken back.
        """
        victims = [
            other
            for other, kept in self._batch.preemption_order()
            if other.job.background or kept > self._held[sequence.request]
        ]
        if not victims or not self._budget_beside(self._without(victims)).fits(sequence):
            return False
        for victim in victims:
            self._batch.preempt(victim)
            self._held[victim.request] -= 1
            self._budget = self._budget_beside(self._batch.running)
            if self._budget.fits(sequence):
                return True
        return False

    def _without(self, victims: list[Sequence]) -> list[Sequence]:
        return [sequence for sequence in self._batch.running if sequence not in victims]

    def _budget_beside(self, holders: list[Sequence]) -> _Budget:
        return _Budget(holders, self._slots, self._batch.cache, self._residency)
