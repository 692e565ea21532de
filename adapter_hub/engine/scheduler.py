"""Continuous batching: which sequences are in each step, and what its outcome means for them.

`schedule` admits waiting sequences fairly, gives each decoding sequence a token, shares the rest of the step
between prompts (chunked prefill), preempts when the KV cache is full, and adds draft tokens. `update` takes the
sampled tokens back, and `recover` handles a step that failed. There are no tensors here.

The next step may be scheduled while one is in flight. `assume_success` then moves its sequences on as if it had
ended, all but for the tokens that it samples.
"""

import logging
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from adapter_hub.core.images import whole_end
from adapter_hub.core.jobs import EngineStats, FinishReason, PackedAlternatives, Progress, Token
from adapter_hub.core.steps import Chunk, Outcome
from adapter_hub.engine.kv_cache import BlockKey, KVCacheManager, Reservation
from adapter_hub.engine.lora_manager import LoraManager
from adapter_hub.engine.runners import Runners
from adapter_hub.engine.sequence import Group, LoraKey, RequestKey, Sequence
from adapter_hub.engine.structured_output import GrammarMasks
from adapter_hub.errors import DeviceLost, HubError, NonFiniteLogits, OutOfMemory, Unavailable

log = logging.getLogger(__name__)
_LONE_ATTEMPTS = 3
_RECOVERY_STEPS = 16
_SMALL_STEP = 16  # tokens; a step this small that runs out of memory is not helped by halving
_MANY_ALTERNATIVES = 256
_NOT_FINITE = (
    "The model's logits were not finite. "
    "Check the adapter for diverged weights, or restart the hub with --dtype float32."
)


@dataclass
class Step:
    sequences: list[Sequence]
    chunks: list[Chunk]
    stops: list[int]  # each sequence's count when the step was scheduled
    began: float = field(default_factory=time.perf_counter)
    is_assumed: bool = False  # to succeed: its sequences have moved on, and its blocks are published
    published: list[BlockKey] = field(default_factory=list)

    def live(self) -> Iterator[tuple[int, Sequence, Chunk]]:
        """Leaves out the sequences that have ended or been preempted since."""
        for place, sequence in enumerate(self.sequences):
            if sequence.stops == self.stops[place]:
                yield place, sequence, self.chunks[place]


class WaitingQueue:
    """The sequences that wait for a slot: by priority and tenant, and within those by request."""

    def __init__(self) -> None:
        self._groups: OrderedDict[Group, OrderedDict[RequestKey, deque[Sequence]]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._groups)

    def append(self, sequence: Sequence) -> None:
        requests = self._groups.setdefault(sequence.group, OrderedDict())
        requests.setdefault(sequence.request, deque()).append(sequence)

    def prepend(self, sequence: Sequence) -> None:
        requests = self._groups.setdefault(sequence.group, OrderedDict())
        requests.setdefault(sequence.request, deque()).appendleft(sequence)
        requests.move_to_end(sequence.request, last=False)

    def remove(self, sequence: Sequence) -> None:
        requests = self._groups[sequence.group]
        requests[sequence.request].remove(sequence)
        if not requests[sequence.request]:
            del requests[sequence.request]
        if not requests:
            del self._groups[sequence.group]

    def end_turn(self, sequence: Sequence) -> None:
        """Sends its tenant and its request to the back."""
        if sequence.group in self._groups:
            self._groups.move_to_end(sequence.group)
            if sequence.request in self._groups[sequence.group]:
                self._groups[sequence.group].move_to_end(sequence.request)

    def sibling_of(self, sequence: Sequence) -> Sequence | None:
        """The first waiting sequence of the same request."""
        siblings = self._groups.get(sequence.group, OrderedDict()).get(sequence.request)
        return siblings[0] if siblings else None

    def next(self, room: "_Room") -> Sequence | None:
        """The lowest priority number, then the tenant with the fewest slots, then the request with the fewest.

        Among equals it is the one that has waited longest.
        """
        if not self._groups:
            return None
        group = min(self._groups, key=lambda one: (one.priority, room.tenant_slots[one.tenant]))
        requests = self._groups[group]
        for request, own in requests.items():
            if not room.request_slots[request]:
                return own[0]
        return requests[min(requests, key=room.request_slots.__getitem__)][0]


class _Victim(NamedTuple):
    """A running sequence, and the slots that its request and its tenant would keep without it and those before it."""

    sequence: Sequence
    request_keeps: int
    tenant_keeps: int

    def yields_to(self, taker: Sequence, room: "_Room") -> bool:
        """A slot is given up only by whoever still has as many as the taker, so none is taken back."""
        own, other = self.sequence.group, taker.group
        if self.sequence.job.background:
            return True
        if own.priority != other.priority:
            return own.priority > other.priority
        if own.tenant != other.tenant:
            return self.tenant_keeps > room.tenant_slots[other.tenant]
        return self.request_keeps > room.request_slots[taker.request]


class _Room:
    """The slots, KV memory and adapter memory that `holders` leave."""

    def __init__(self, holders: list[Sequence], slots: int, cache: KVCacheManager, loras: LoraManager) -> None:
        self.holders, self.slots = list(holders), slots
        self._cache, self._loras = cache, loras
        self.request_slots = Counter(holder.request for holder in holders)
        self.tenant_slots = Counter(holder.group.tenant for holder in holders if not holder.job.background)
        self.loras_in_use = {holder.lora for holder in holders}

    @cached_property
    def _memory(self) -> Reservation:
        memory = self._cache.reservation()
        for holder in self.holders:
            memory.add(holder)
        return memory

    def fits(self, sequence: Sequence) -> bool:
        if len(self.holders) >= self.slots:
            return False
        if self.holders and not self._memory.fits(sequence):
            return False
        if sequence.lora and sequence.job.adapter:
            return self._loras.has_room(sequence.lora, sequence.job.adapter, self.loras_in_use)
        return True

    def add(self, sequence: Sequence) -> None:
        self._memory.add(sequence)
        self.holders.append(sequence)
        self.request_slots[sequence.request] += 1
        if not sequence.job.background:
            self.tenant_slots[sequence.group.tenant] += 1
        self.loras_in_use.add(sequence.lora)

    def without(self, leaving: list[Sequence]) -> "_Room":
        gone = set(leaving)
        return _Room([holder for holder in self.holders if holder not in gone], self.slots, self._cache, self._loras)


class Scheduler:
    def __init__(self, runners: Runners, loras: LoraManager, masks: GrammarMasks) -> None:
        self._runners, self.loras, self._masks = runners, loras, masks
        self._capacity = runners.first.capacity
        self.cache = KVCacheManager(self._capacity)
        self.stats = EngineStats()
        self.sequences: dict[int, Sequence] = {}
        self.running: list[Sequence] = []  # those with a slot, oldest first
        self._waiting, self._background = WaitingQueue(), WaitingQueue()
        self._throttle = 0  # failed steps halve the batch this many times
        self._good_steps = 0

    def schedule(self) -> Step | None:
        """The next step, or None if no sequence is ready for one."""
        self._install_adapters()
        self._admit()
        counts = self._count_tokens(self._ready())
        self._allocate(counts)
        if not counts:
            return None
        sequences = list(counts)
        chunks = [self._chunk(sequence, count) for sequence, count in counts.items()]
        self._add_drafts(sequences, chunks, rows=sum(counts.values()))
        return Step(sequences, chunks, [sequence.stops for sequence in sequences])

    @property
    def loras_in_use(self) -> set[LoraKey | None]:
        return {sequence.lora for sequence in self.running}

    # Admission. It goes by priority. Within one it is fair between tenants, and then between a tenant's requests,
    # however many sequences each has.

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.key] = sequence
        self.cache.add(sequence)
        self._queue_of(sequence).append(sequence)
        if sequence.job.precision not in self._runners.by_precision:
            error = Unavailable(f"The base's {sequence.job.precision} weights were released. Send the request again.")
            self._fail(sequence, error, "starting this request")

    def _queue_of(self, sequence: Sequence) -> WaitingQueue:
        return self._background if sequence.job.background else self._waiting

    def _admit(self) -> None:
        """Background work gets at most half of the slots, and only while nobody else waits."""
        slots = max(1, self._capacity.max_sequences >> self._throttle)
        if self._waiting:
            self._admit_from(self._waiting, slots)
        if self._background and not self._waiting:
            self._admit_from(self._background, max(1, slots // 2))

    def _admit_from(self, queue: WaitingQueue, slots: int) -> None:
        """Starts sequences in the queue's order, up to the first that does not fit.

        Skipping past that one would let a busy adapter starve a cold one for ever. But a request
        whose turn has just come takes all that fits: two that cannot run side by side would
        otherwise alternate, one sequence at a time.
        """
        room = _Room(self.running, slots, self.cache, self.loras)
        begun = []
        while sequence := queue.next(room):
            is_first = not room.request_slots[sequence.request]
            room_left = self._start(sequence, room, may_preempt=not sequence.job.background)
            if not room_left:
                break
            room = room_left
            if is_first:
                begun.append(sequence)
        for first in begun:
            sibling = queue.sibling_of(first)
            while sibling and self._start(sibling, room, may_preempt=False):
                sibling = queue.sibling_of(first)

    def _start(self, sequence: Sequence, room: _Room, may_preempt: bool) -> _Room | None:
        """Gives it a slot, or ends it if it can never run. Returns the room left, or None if it must wait."""
        job = sequence.job
        try:
            if not room.fits(sequence):
                victims = self._victims_for(sequence, room) if may_preempt else []
                if not victims:
                    return None
                for victim in victims:
                    self.preempt(victim)
                room = room.without(victims)
            if sequence.lora and job.adapter:
                self.loras.claim(sequence.lora, job.adapter, room.loras_in_use)
        except Exception as error:
            self._fail(sequence, error, "loading the adapter")
            return room
        self._queue_of(sequence).remove(sequence)
        self.running.append(sequence)
        room.add(sequence)
        sequence.admitted = time.perf_counter()
        if job.grammar and not sequence.grammar:
            sequence.grammar = self._masks.start(job.grammar, sequence.request)
        return room

    def _victims_for(self, sequence: Sequence, room: _Room) -> list[Sequence]:
        """As few sequences as would make room for it, and none if no number would."""
        candidates = [victim.sequence for victim in self._preemption_order() if victim.yields_to(sequence, room)]
        if not candidates or not room.without(candidates).fits(sequence):
            return []
        count = 1
        while not room.without(candidates[:count]).fits(sequence):
            count += 1
        return candidates[:count]

    def _preemption_order(self) -> list[_Victim]:
        """Background work, then the least urgent, the tenant with the most slots, its largest request, the youngest."""
        request_slots: Counter[RequestKey] = Counter()
        by_request = []
        for sequence in self.running:
            by_request.append((sequence, request_slots[sequence.request]))
            request_slots[sequence.request] += 1
        by_request.sort(key=lambda pair: (pair[0].urgency, pair[1]))

        tenant_slots: Counter[str | None] = Counter()
        victims = []
        for sequence, request_keeps in by_request:
            victims.append(_Victim(sequence, request_keeps, tenant_slots[sequence.group.tenant]))
            tenant_slots[sequence.group.tenant] += 1
        victims.sort(key=lambda victim: (victim.sequence.urgency, victim.tenant_keeps))
        return victims[::-1]

    def _install_adapters(self) -> None:
        for key in self.loras.finished_reads():
            try:
                is_installed = self.loras.install(key, self.loras_in_use)
            except DeviceLost:
                raise
            except Exception as error:
                for sequence in [other for other in self.sequences.values() if other.lora == key]:
                    self._fail(sequence, error, "loading the adapter")
                continue
            for sequence in [other for other in reversed(self.running) if other.lora == key]:
                if not sequence.reached:
                    sequence.loading += time.perf_counter() - sequence.admitted
                if not is_installed:
                    self.preempt(sequence)

    # The tokens of a step.

    def _ready(self) -> list[Sequence]:
        """The running sequences that can take part. Any other keeps its slot, and holds up nobody."""
        self._masks.wait_briefly()
        ready, reading = [], self.loras.reading
        for sequence in self.running.copy():
            grammar = sequence.grammar
            if grammar and grammar.error:
                self._fail(sequence, grammar.error, "applying the grammar")
                continue
            if grammar and (grammar.mask is None or sequence.awaits_token):
                continue
            if sequence.awaits_token and sequence.generated + 1 >= sequence.job.max_tokens:
                continue  # the token in flight is its last
            if reading and sequence.lora in reading:
                continue
            ready.append(sequence)
        return ready

    def _count_tokens(self, ready: list[Sequence]) -> dict[Sequence, int]:
        """Every decoding sequence gets its token. Prompts share what is left of the step."""
        counts, prompts = {}, []
        for sequence in ready:
            pending = sequence.pending
            if pending > 1:
                self.cache.reuse_prefix(sequence)
                pending = sequence.pending
            if pending > 1:
                prompts.append(sequence)
            elif pending:
                counts[sequence] = 1
        if not prompts:
            return counts
        step_tokens = max(1, self._capacity.step_tokens >> self._throttle)
        budget = max(step_tokens - len(counts), step_tokens // 4, 1)
        prompts = self._without_duplicates(prompts)
        interactive = [sequence for sequence in prompts if not sequence.job.background]
        if interactive:
            prompts = interactive
        elif any(not sequence.job.background for sequence in ready):
            budget = max(1, budget // 8)
        for sequence, count in self._share_prefill(prompts, budget).items():
            counts[sequence] = whole_end(sequence.job.images, sequence.computed + count) - sequence.computed
        return counts

    def _without_duplicates(self, prompts: list[Sequence]) -> list[Sequence]:
        """Of sequences about to compute the same block, one does, and the others find it cached a step later."""
        leaders: dict[Hashable, Sequence] = {}
        for sequence in sorted(prompts, key=lambda other: other.urgency):
            leaders.setdefault(self.cache.next_work(sequence), sequence)
        return list(leaders.values())

    def _share_prefill(self, prompts: list[Sequence], budget: int) -> dict[Sequence, int]:
        """Chunked prefill: how many of `budget` tokens each prompt gets.

        The oldest is sure of a quarter. The rest goes by priority, and then to the tenants and the requests with
        the least left to compute. So neither long prompts nor short ones starve.
        """
        pending: Counter[RequestKey] = Counter()
        tenant_pending: Counter[str | None] = Counter()
        for sequence in prompts:
            pending[sequence.request] += sequence.pending
            tenant_pending[sequence.group.tenant] += sequence.pending
        newcomers = [pending[one.request] for one in prompts if not one.reached and not one.job.background]
        if newcomers:  # a step with short newcomers stays short, since their first tokens wait for it
            shortest = min(newcomers)
            short = sum(count for count in pending.values() if count <= 2 * shortest)
            budget = min(budget, max(budget // 4, 2 * short))

        def turn(one: Sequence) -> tuple[int, ...]:
            return one.group.priority, tenant_pending[one.group.tenant], pending[one.request], one.pending

        oldest = prompts[0]
        counts = {oldest: self.cache.cut(oldest, max(1, budget // 4))}
        left = budget - counts[oldest]
        for sequence in sorted(prompts, key=turn):
            if not left:
                break
            have = counts.get(sequence, 0)
            counts[sequence] = max(have, self.cache.cut(sequence, have + left))
            left -= counts[sequence] - have
        return counts

    def _allocate(self, counts: dict[Sequence, int]) -> None:
        """Finds KV blocks for the step, oldest sequence first. Whoever must make room leaves `counts`."""
        for sequence in self.running.copy():
            while sequence in counts and not self.cache.allocate(sequence, sequence.computed + counts[sequence]):
                victim = self._preemption_order()[0].sequence
                counts.pop(victim, None)
                if len(self.running) > 1:
                    self.preempt(victim)
                elif not victim.awaits_token:  # which may be its last
                    error = OutOfMemory("This request is longer than the KV cache. Raise --kv-memory.")
                    self._fail(victim, error, "computing this request")

    def _chunk(self, sequence: Sequence, count: int) -> Chunk:
        chunk = self.cache.chunk(sequence, count)
        if sequence.job.score_from:
            chunk.score_from = sequence.score_from
        chunk.pool_from = sequence.pool_from
        if sequence.grammar and chunk.sampled:
            chunk.allowed = sequence.grammar.mask
        return chunk

    # Speculative decoding.

    def _add_drafts(self, sequences: list[Sequence], chunks: list[Chunk], rows: int) -> None:
        if any(sequence.awaits_token for sequence in sequences):
            return
        for place, draft in self._propose(sequences, rows).items():
            sequence, chunk = sequences[place], chunks[place]
            if self.cache.can_speculate(len(self.running)) and self.cache.allocate(sequence, chunk.end + len(draft)):
                chunk.draft = draft

    def _propose(self, sequences: list[Sequence], rows: int) -> dict[int, list[int]]:
        """Draft tokens by place in `sequences`, while a step of `rows` leaves the device arithmetic to spare."""
        rows_each = (self._capacity.draft_rows - rows) // len(sequences)
        if rows_each < 1 or self._throttle or not self.cache.can_speculate(len(self.running)):
            return {}
        # A step with drafts cannot overlap the next, so on a device that would, they must promise more.
        overlap = self._runners.overlap
        drafts = {}
        for place, sequence in enumerate(sequences):
            most = min(rows_each, sequence.job.max_tokens - sequence.generated - 1)
            if most > 0 and sequence.generated and sequence.pending == 1 and not sequence.grammar:
                draft = sequence.proposer.propose(sequence.tokens, most, shortest_match=4 if overlap else 2)
                if draft:
                    drafts[place] = draft
        if overlap and sum(map(len, drafts.values())) < len(sequences):
            return {}
        return drafts

    # A step in flight.

    def needs_outcome(self, step: Step) -> bool:
        """Whether the next step should wait for this one's tokens to reach the host."""
        if not self._runners.overlap:
            return True
        constrained = 0
        for chunk in step.chunks:
            if chunk.draft:  # how far its sequence gets depends on how much is accepted
                return True
            constrained += chunk.allowed is not None
        if 2 * constrained >= len(step.chunks):  # a few sit the next step out instead, and slow nobody
            return True
        return bool(self._propose(step.sequences, rows=len(step.sequences)))

    def assume_success(self, step: Step) -> None:
        step.is_assumed = True
        for _, sequence, chunk in step.live():
            sequence.computed = chunk.end
            sequence.awaits_token = chunk.end == len(sequence.tokens) and sequence.job.max_tokens > 0
            step.published += self.cache.publish(sequence, since=chunk.start)

    # A step's outcome.

    def update(self, step: Step, outcomes: list[Outcome]) -> None:
        self.stats.steps += 1
        self.stats.step_sequences += len(outcomes)
        self._good_steps += 1
        if self._throttle and self._good_steps % _RECOVERY_STEPS == 0:
            self._throttle -= 1
        for place, sequence, chunk in step.live():
            if outcomes[place].finite:
                self._advance(sequence, chunk, outcomes[place], step)
            else:
                self._fail(sequence, NonFiniteLogits(_NOT_FINITE), "computing this request")

    def _advance(self, sequence: Sequence, chunk: Chunk, outcome: Outcome, step: Step) -> None:
        stats, job = self.stats, sequence.job
        if not sequence.reached:
            sequence.queued = step.began - sequence.arrived
            stats.prompt_tokens += len(job.prompt)
        if chunk.start > sequence.reached:
            sequence.cached += chunk.start - sequence.reached
            stats.cached_tokens += chunk.start - sequence.reached

        tokens, finish = _accept(sequence, chunk, outcome.tokens)
        stats.generated_tokens += len(tokens)
        end = chunk.end
        if chunk.draft:
            accepted = len(tokens) - 1
            end += accepted
            sequence.proposer.record(accepted, len(sequence.tokens))
            stats.drafted_tokens += len(chunk.draft)
            stats.accepted_tokens += accepted
        if end > sequence.reached:
            sequence.reached = end
        if step.is_assumed:
            sequence.awaits_token = False
        else:
            sequence.computed = end
            self.cache.publish(sequence, since=chunk.start)

        sequence.scored += len(outcome.scores)
        if job.top_logprobs and job.top_logprobs > _MANY_ALTERNATIVES:
            for token in (*tokens, *outcome.scores):
                token.top = PackedAlternatives(token.top) if token.top else ()
        progress = Progress(tokens, outcome.scores, sequence.cached, sequence.queued, finish, loading=sequence.loading)
        if job.pooling and outcome.pooled is not None:
            earlier = sequence.pooled
            sequence.pooled = outcome.pooled if earlier is None else job.pooling.join(earlier, outcome.pooled)
            progress.pooled = sequence.pooled
        if finish:
            self.finish(sequence, progress)
        elif tokens or outcome.scores:
            if sequence.grammar and tokens:
                self._masks.advance(sequence.grammar, tokens[0].id)
            sequence.lone_failures = 0
            sequence.sink(progress)

    def recover(self, step: Step, error: Exception) -> None:
        """Retries a failed step in ever smaller ones, and gives up only a sequence that keeps failing on its own."""
        log.warning("A step of %d sequences failed, and is retried in smaller ones: %r", len(step.chunks), error)
        self._good_steps = 0
        self._throttle = min(self._throttle + 1, self._capacity.step_tokens.bit_length())
        is_memory = isinstance(error, OutOfMemory)
        if is_memory:
            self.loras.evict_idle(self.loras_in_use)
        # An image may have to be computed whole, however small the step should be.
        can_shrink = step.chunks[0].size > _SMALL_STEP and self._capacity.step_tokens >> self._throttle > 1
        if len(step.chunks) == 1 and not (is_memory and can_shrink):
            for _, sequence, _ in step.live():
                sequence.lone_failures += 1
                if sequence.lone_failures >= _LONE_ATTEMPTS:
                    self._throttle = 0
                    self._fail(sequence, error, "computing this request")
        self.preempt_all()
        self.cache.withdraw(step.published)

    # Leaving the batch.

    def preempt(self, sequence: Sequence) -> None:
        """Sends it back to the head of its queue. The prefix cache usually has most of it when it resumes."""
        self._stop(sequence)
        self._queue_of(sequence).prepend(sequence)
        self.stats.preemptions += 1

    def preempt_all(self) -> None:
        for sequence in self.running[::-1]:
            self.preempt(sequence)

    def reset_cache(self) -> None:
        """Drops the prefix cache, and takes up the runner's capacity anew. Nothing may be running."""
        self._capacity = self._runners.first.capacity
        self.cache.reset(self._capacity)

    def finish(self, sequence: Sequence, progress: Progress) -> None:
        """The one way out, so that every job ends exactly once."""
        if sequence in self.running:
            self._stop(sequence)
            self._queue_of(sequence).end_turn(sequence)
        else:
            self._queue_of(sequence).remove(sequence)
        if sequence.grammar:
            sequence.grammar.is_wanted = False
        self.cache.remove(sequence)
        del self.sequences[sequence.key]  # not sooner: if the runner raises, the engine ends it
        sequence.sink(progress)

    def _fail(self, sequence: Sequence, error: Exception, doing: str) -> None:
        """Ends it with an error. `DeviceLost` is raised again, since that ends every sequence and not one."""
        if isinstance(error, DeviceLost):
            raise error
        if isinstance(error, HubError):
            told = error.copy()
        else:
            log.error("Failed while %s", doing, exc_info=error)
            told = HubError(f"The engine failed while {doing}: {error!r}. The server's log has the details.")
        self.finish(sequence, Progress(finish="error", error=told))

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        sequence.stops += 1
        sequence.awaits_token = False
        self.cache.free(sequence)
        self._runners[sequence.job.precision].release(sequence.key)


def _accept(sequence: Sequence, chunk: Chunk, sampled: list[Token]) -> tuple[list[Token], FinishReason | None]:
    """Appends the tokens that count. Each is the model's own choice, and counts if the draft before it was right."""
    job = sequence.job
    if not job.max_tokens:
        return [], "length" if chunk.end == len(job.prompt) else None
    for count, token in enumerate(sampled, 1):
        sequence.append(token.id)
        if token.id in job.end_ids:
            return sampled[:count], "stop"
        if sequence.generated >= job.max_tokens:
            return sampled[:count], "length"
        if count > len(chunk.draft) or chunk.draft[count - 1] != token.id:
            return sampled[:count], None
    return [], None
