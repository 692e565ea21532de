"""One step: admit, plan, run, and advance each sequence or recover."""

import logging
import time

from adapter_hub.core.images import whole_end
from adapter_hub.core.steps import Chunk, Runner
from adapter_hub.engine.admission import admit
from adapter_hub.engine.batch import Batch
from adapter_hub.engine.outcomes import advance
from adapter_hub.engine.prefill import share_prefill
from adapter_hub.engine.residency import Residency
from adapter_hub.engine.sequence import Sequence
from adapter_hub.errors import DeviceLost, OutOfMemory

log = logging.getLogger(__name__)
_LONE_ATTEMPTS = 3
_RECOVERY_STEPS = 16
_SMALL_STEP = 16  # tokens; a step this small that runs out of memory is not helped by halving


class Scheduler:
    def __init__(self, runner: Runner, residency: Residency) -> None:
        self._runner, self._capacity = runner, runner.capacity
        self.residency = residency
        self.batch = Batch(runner)
        self._throttle = 0  # failed steps halve the batch this many times
        self._good_steps = 0

    def step(self) -> bool:
        """Returns False when nothing can be done until a job arrives or a read ends."""
        batch = self.batch
        self._install_adapters()
        admit(batch, self.residency, max(1, self._capacity.max_sequences >> self._throttle))
        # A sequence whose adapter is still being read keeps its slot, and holds up nobody.
        ready = [sequence for sequence in batch.running if self.residency.is_ready(sequence.job.digest)]
        if not (chunks := self._plan(ready)):
            return bool(ready)
        began = time.perf_counter()
        try:
            outcomes = self._runner.step(chunks)
        except DeviceLost:
            raise
        except Exception as error:
            self._recover(chunks, error)
            return True
        batch.stats.steps += 1
        batch.stats.step_sequences += len(chunks)
        self._good_steps += 1
        if self._throttle and self._good_steps % _RECOVERY_STEPS == 0:
            self._throttle -= 1
        for chunk, outcome in zip(chunks, outcomes, strict=True):
            advance(batch, chunk, outcome, began)
        return True

    def _install_adapters(self) -> None:
        batch = self.batch
        for digest in self.residency.finished_reads():
            try:
                is_installed = self.residency.install(digest, batch.digests)
            except DeviceLost:
                raise
            except Exception as error:
                for sequence in [s for s in batch.sequences.values() if s.job.digest == digest]:
                    batch.fail(sequence, error, "loading the adapter")
                continue
            if not is_installed:
                for sequence in [s for s in reversed(batch.running) if s.job.digest == digest]:
                    batch.preempt(sequence)

    def _plan(self, ready: list[Sequence]) -> list[Chunk]:
        """Every decoding sequence gets its token. Prompts share what is left of the step."""
        cache = self.batch.cache
        budget = max(1, self._capacity.step_tokens >> self._throttle)
        for sequence in ready:
            if sequence.pending > 1:
                cache.reuse_prefix(sequence)
        counts = {sequence: 1 for sequence in ready if sequence.pending == 1}
        for sequence, count in share_prefill(ready, max(budget - len(counts), budget // 4, 1), cache).items():
            counts[sequence] = whole_end(sequence.job.images, sequence.computed + count) - sequence.computed
        for sequence in [sequence for sequence in ready if sequence in counts]:
            while sequence in counts and not cache.allocate(sequence, sequence.computed + counts[sequence]):
                counts.pop(self._free_memory(), None)

        spare_rows = 0 if self._throttle else self._capacity.draft_rows - sum(counts.values())
        chunks = []
        for sequence, count in counts.items():
            chunk = cache.chunk(sequence, count)
            chunk.score_from = sequence.score_from
            if self._constrain(sequence, chunk):
                chunks.append(chunk)
                if spare_rows >= len(counts) and sequence.generated and sequence.pending == 1:
                    self._speculate(sequence, chunk, spare_rows // len(counts))
        return chunks

    def _free_memory(self) -> Sequence:
        """Takes one sequence out of the batch, and returns it."""
        victim, _ = self.batch.preemption_order()[0]
        if len(self.batch.running) > 1:
            self.batch.preempt(victim)
        else:
            error = OutOfMemory("This request is longer than the KV store. Raise --kv-memory.")
            self.batch.fail(victim, error, "computing this request")
        return victim

    def _constrain(self, sequence: Sequence, chunk: Chunk) -> bool:
        if sequence.job.grammar and chunk.sampled:
            try:
                sequence.constraint = sequence.constraint or sequence.job.grammar.start()
                chunk.allowed = sequence.constraint.allowed()
            except Exception as error:
                self.batch.fail(sequence, error, "applying the grammar")
                return False
        return True

    def _speculate(self, sequence: Sequence, chunk: Chunk, most: int) -> None:
        cache, job = self.batch.cache, sequence.job
        most = min(most, job.max_tokens - sequence.generated - 1)
        if most > 0 and not job.grammar and cache.can_speculate(len(self.batch.running)):
            draft = sequence.drafter.guess(sequence.tokens, most)
            if cache.allocate(sequence, chunk.end + len(draft)):
                chunk.draft = draft

    def _recover(self, chunks: list[Chunk], error: Exception) -> None:
        """Retry in ever smaller steps, and give up only a sequence that keeps failing on its own."""
        log.warning("A step of %d sequences failed, and is retried in smaller ones: %r", len(chunks), error)
        batch = self.batch
        self._good_steps = 0
        self._throttle = min(self._throttle + 1, self._capacity.step_tokens.bit_length())
        if isinstance(error, OutOfMemory):
            self.residency.evict_idle(batch.digests)
        # An image may have to be read whole, however small the step should be.
        cannot_shrink = chunks[0].size <= _SMALL_STEP or self._capacity.step_tokens >> self._throttle <= 1
        if len(chunks) == 1 and (cannot_shrink or not isinstance(error, OutOfMemory)):
            sequence = batch.sequences[chunks[0].key]
            sequence.lone_failures += 1
            if sequence.lone_failures >= _LONE_ATTEMPTS:
                self._throttle = 0
                return batch.fail(sequence, error, "computing this request")
        for sequence in reversed(batch.running.copy()):
            batch.preempt(sequence)
