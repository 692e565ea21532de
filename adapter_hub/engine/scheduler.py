"""Decides what each step computes, and what its outcome means for each sequence."""

import logging
import time
from collections import deque
from itertools import chain

from adapter_hub.core.jobs import EngineStats, FinishReason, Progress, Token
from adapter_hub.core.steps import BLOCK, Chunk, Outcome, Runner, blocks_for
from adapter_hub.engine.blocks import BlockKey, BlockPool
from adapter_hub.engine.residency import Residency
from adapter_hub.engine.sequence import Sequence
from adapter_hub.errors import HubError, NonFiniteLogits, OutOfMemory

log = logging.getLogger(__name__)
_LONE_ATTEMPTS = 3
_RECOVERY_STEPS = 16


def as_hub_error(error: Exception, doing: str) -> HubError:
    if isinstance(error, HubError):
        return type(error)(error.message, error.param)  # without the frames, which may hold tensors
    log.error("Failed while %s", doing, exc_info=error)
    return HubError(f"The engine failed while {doing}: {error!r}. The server's log has the details.")


class Scheduler:
    def __init__(self, runner: Runner, residency: Residency) -> None:
        self._runner, self._capacity = runner, runner.capacity
        self.residency = residency
        self.pool = BlockPool(runner.capacity.blocks)
        self.stats = EngineStats()
        self.sequences: dict[int, Sequence] = {}
        self.running: list[Sequence] = []  # oldest first
        self._waiting: deque[Sequence] = deque()
        self._background: deque[Sequence] = deque()
        self._throttle = 0  # failed steps halve the batch this many times
        self._good_steps = 0
        self._step_began = 0.0

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.key] = sequence
        self._queue_of(sequence).append(sequence)

    def _queue_of(self, sequence: Sequence) -> deque[Sequence]:
        return self._background if sequence.job.background else self._waiting

    def end(self, sequence: Sequence, progress: Progress) -> None:
        """The one way out, so that every job ends exactly once."""
        del self.sequences[sequence.key]
        if sequence in self.running:
            self._stop(sequence)
        else:
            self._queue_of(sequence).remove(sequence)
        sequence.sink(progress)

    def fail(self, sequence: Sequence, error: HubError) -> None:
        self.end(sequence, Progress(finish="error", error=error))

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.blocks)
        self._runner.release(sequence.key)
        sequence.blocks, sequence.computed = [], 0

    def _pause(self, sequence: Sequence) -> None:
        """Back to the head of its queue. The prefix cache usually still has its blocks when it resumes."""
        self._stop(sequence)
        self._queue_of(sequence).appendleft(sequence)
        self.stats.preemptions += 1

    def step(self) -> bool:
        """Returns False when nothing can be done until a job arrives or a read ends."""
        for digest, error in self.residency.install_finished_reads().items():
            for sequence in [s for s in self.sequences.values() if s.job.digest == digest]:
                self.fail(sequence, as_hub_error(error, "loading the adapter"))
        self._admit()
        had_work = bool(self.running)
        if not (chunks := self._plan()):
            return had_work
        self._step_began = time.perf_counter()
        try:
            outcomes = self._runner.step(chunks)
        except Exception as error:
            self._recover(chunks, error)
            return True
        self.stats.steps += 1
        self.stats.step_sequences += len(chunks)
        self._good_steps += 1
        if self._throttle and self._good_steps % _RECOVERY_STEPS == 0:
            self._throttle -= 1
        for chunk, outcome in zip(chunks, outcomes, strict=True):
            self._advance(self.sequences[chunk.key], chunk, outcome)
        return True

    def _admit(self) -> None:
        while not self._admit_from(self._waiting, self._capacity.seats):
            background = [sequence for sequence in self.running if sequence.job.background]
            if not background:
                return
            self._pause(background[-1])
        if not self._waiting:
            self._admit_from(self._background, self._capacity.seats // 2)

    def _admit_from(self, queue: deque[Sequence], seats: int) -> bool:
        """Start sequences in arrival order, and return False at the first that does not fit.

        Skipping past that one would let a busy adapter starve a cold one for ever. One that is only waiting
        for the disk keeps its seat and its blocks, and lets others by.
        """
        if not queue:
            return True
        holders = list(self.running)
        spare = self.pool.available - sum(max(0, blocks_for(len(s.tokens)) - len(s.blocks)) for s in holders)
        index = 0
        while index < len(queue):
            sequence = queue[index]
            needed = blocks_for(len(sequence.tokens))
            if len(holders) >= max(1, seats >> self._throttle) or (holders and needed + len(holders) > spare):
                return False
            try:
                adapter = sequence.job.adapter
                if adapter and not self.residency.claim(adapter, {s.job.digest for s in holders}):
                    return False
            except HubError as error:
                self.fail(sequence, as_hub_error(error, "loading the adapter"))
                continue
            holders.append(sequence)
            spare -= needed
            if self.residency.is_ready(sequence.job.digest):
                del queue[index]
                self.running.append(sequence)
            else:
                index += 1
        return True

    def _plan(self) -> list[Chunk]:
        """Every decoding sequence gets its token. Prompts share what is left of the step."""
        budget = max(1, self._capacity.step_tokens >> self._throttle)
        for sequence in self.running:
            self._reuse_cached_blocks(sequence)
        decoding = [sequence for sequence in self.running if sequence.pending == 1]
        counts = dict.fromkeys(decoding, 1) | self._share_prefill(max(budget - len(decoding), budget // 4, 1))
        spare_rows = 0 if self._throttle else self._capacity.draft_rows - sum(counts.values())
        chunks = []
        for sequence in sorted(self.running, key=lambda sequence: sequence.job.background):
            if sequence not in counts or sequence not in self.running:
                continue
            end = sequence.computed + counts[sequence]
            chunk = Chunk(sequence.key, sequence.job, sequence.tokens, sequence.computed, end, sequence.blocks)
            chunk.score_from = sequence.score_from
            if self._grow(sequence, end) and self._constrain(sequence, chunk):
                chunks.append(chunk)
                if spare_rows >= len(counts) and sequence.generated and counts[sequence] == sequence.pending == 1:
                    self._speculate(sequence, chunk, spare_rows // len(counts))
        return chunks

    def _reuse_cached_blocks(self, sequence: Sequence) -> None:
        while self._capacity.shares_blocks and (key := sequence.next_reusable_key()):
            if (block := self.pool.share(key)) is None:
                return
            sequence.blocks.append(block)
            sequence.computed += BLOCK

    def _share_prefill(self, budget: int) -> dict[Sequence, int]:
        """The oldest prompt is sure of a quarter. The rest goes to the shortest, so neither kind starves."""
        leaders: dict[BlockKey | int, Sequence] = {}
        for sequence in sorted(self.running, key=lambda sequence: sequence.job.background):
            if sequence.pending > 1:
                # Of sequences about to compute the same block, one does, and the others find it in the cache.
                key = sequence.next_reusable_key() if self._capacity.shares_blocks else None
                leaders.setdefault(key or sequence.key, sequence)
        candidates = list(leaders.values())
        if any(not sequence.job.background for sequence in self.running):
            interactive = [sequence for sequence in candidates if not sequence.job.background]
            candidates, budget = (interactive, budget) if interactive else (candidates, max(1, budget // 8))
        counts: dict[Sequence, int] = {}
        shares = chain(
            [(sequence, max(1, budget // 4)) for sequence in candidates[:1]],
            [(sequence, budget) for sequence in sorted(candidates, key=lambda sequence: sequence.pending)],
        )
        for sequence, most in shares:
            have = counts.get(sequence, 0)
            count = min(have + min(most, budget), sequence.pending)
            whole_blocks = count - (sequence.computed + count) % BLOCK  # keeps it able to share the next block
            if count < sequence.pending and whole_blocks > 0:
                count = max(have, whole_blocks)
            if count:
                counts[sequence], budget = count, budget - (count - have)
        return counts

    def _grow(self, sequence: Sequence, tokens: int) -> bool:
        """Take blocks for `tokens`, pausing younger sequences, and at last this one, when none is free."""
        while len(sequence.blocks) < blocks_for(tokens):
            if self.pool.available:
                sequence.blocks.append(self.pool.take())
                continue
            youngest = max(reversed(self.running), key=lambda sequence: sequence.job.background)
            if len(self.running) == 1:
                self.fail(sequence, OutOfMemory("This request is longer than the KV store. Raise --kv-memory."))
                return False
            self._pause(youngest)
            if youngest is sequence:
                return False
        return True

    def _constrain(self, sequence: Sequence, chunk: Chunk) -> bool:
        if sequence.job.grammar and chunk.sampled:
            try:
                sequence.constraint = sequence.constraint or sequence.job.grammar.start()
                chunk.allowed = sequence.constraint.allowed()
            except Exception as error:
                self.fail(sequence, as_hub_error(error, "applying the grammar"))
                return False
        return True

    def _speculate(self, sequence: Sequence, chunk: Chunk, most: int) -> None:
        most = min(most, sequence.job.max_tokens - sequence.generated - 1)
        if most > 0 and not sequence.job.grammar and self.pool.available > 2 * len(self.running):
            chunk.draft = sequence.drafter.guess(sequence.tokens, most)
            self._grow(sequence, chunk.end + len(chunk.draft))

    def _advance(self, sequence: Sequence, chunk: Chunk, outcome: Outcome) -> None:
        job, stats = sequence.job, self.stats
        if not outcome.finite:
            cure = "Check the adapter for diverged weights, or restart the hub with --dtype float32."
            return self.fail(sequence, NonFiniteLogits(f"The model's logits were not finite. {cure}"))
        if not sequence.reached:
            sequence.queued = self._step_began - sequence.arrived
            stats.prompt_tokens += len(job.prompt)
        if chunk.start > sequence.reached:
            sequence.cached += chunk.start - sequence.reached
            stats.cached_tokens += chunk.start - sequence.reached
        tokens, finish = _accept(sequence, chunk, outcome.tokens)
        sequence.tokens += [token.id for token in tokens]
        sequence.computed = chunk.end + max(0, len(tokens) - 1)
        sequence.reached = max(sequence.reached, sequence.computed)
        sequence.scored += len(outcome.scores)
        stats.generated_tokens += len(tokens)
        if chunk.draft:
            sequence.drafter.record(len(tokens) - 1)
            stats.drafted_tokens += len(chunk.draft)
            stats.accepted_tokens += len(tokens) - 1
        if self._capacity.shares_blocks and job.use_cache:
            for index in range(chunk.start // BLOCK, sequence.computed // BLOCK):
                self.pool.publish(sequence.blocks[index], sequence.block_key(index))
        if sequence.constraint and tokens and not finish:
            try:
                sequence.constraint.advance(tokens[0].id)
            except Exception as error:
                return self.fail(sequence, as_hub_error(error, "applying the grammar"))
        progress = Progress(tokens, outcome.scores, sequence.cached, sequence.queued, finish)
        if finish:
            self.end(sequence, progress)
        elif tokens or outcome.scores:
            sequence.lone_failures = 0
            sequence.sink(progress)

    def _recover(self, chunks: list[Chunk], error: Exception) -> None:
        """Retry in ever smaller steps, so that only a sequence that keeps failing on its own is given up."""
        log.warning("A step of %d sequences failed, and is retried in smaller ones: %r", len(chunks), error)
        sequences = [self.sequences[chunk.key] for chunk in chunks]
        self._good_steps = 0
        self._throttle = min(self._throttle + 1, self._capacity.step_tokens.bit_length())
        if isinstance(error, OutOfMemory):
            self.residency.evict_idle({sequence.job.digest for sequence in self.running})
        if len(sequences) == 1 and (chunks[0].size <= BLOCK or not isinstance(error, OutOfMemory)):
            sequences[0].lone_failures += 1
            if sequences[0].lone_failures >= _LONE_ATTEMPTS:
                self._throttle = 0
                return self.fail(sequences[0], as_hub_error(error, "computing this request"))
        for sequence in reversed(self.running.copy()):
            self._pause(sequence)


def _accept(sequence: Sequence, chunk: Chunk, sampled: list[Token]) -> tuple[list[Token], FinishReason | None]:
    """Each token is the model's own choice, and counts while the guesses before it were right."""
    job = sequence.job
    if not job.max_tokens:
        return [], "length" if chunk.end == len(job.prompt) else None
    for count, token in enumerate(sampled, 1):
        if token.id in job.end_ids:
            return sampled[:count], "stop"
        if sequence.generated + count >= job.max_tokens:
            return sampled[:count], "length"
        if chunk.draft[count - 1 : count] != [token.id]:
            return sampled[:count], None
    return [], None
