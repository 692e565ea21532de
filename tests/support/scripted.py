"""A runner with no model, which checks every promise that the engine makes to a real one."""

from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from types import SimpleNamespace

from msgspec.structs import replace

from adapter_hub.core.jobs import Job, Token
from adapter_hub.core.steps import BLOCK, Capacity, Outcome
from adapter_hub.engine.engine import EngineCore
from adapter_hub.engine.lora_manager import LoraManager
from adapter_hub.engine.runners import Runners
from adapter_hub.engine.scheduler import Scheduler
from adapter_hub.engine.sequence import Sequence
from adapter_hub.engine.structured_output import GrammarMasks
from tests.support.engines import Collected


@dataclass(frozen=True)
class NamedAdapter:
    digest: str
    size: int = 10  # on the device
    padding: int = 0  # what the runner's estimate misses

    @property
    def manifest(self):
        return self

    def read(self):
        return self


def next_token(job, history):
    """Mostly short cycles, so that drafts are often right, and sometimes not."""
    weights = sum(map(ord, (job.digest or "") + (job.precision or "")))
    return (history[-1] * 2 + weights + (len(history) % 23 == 0)) % 5 + 1


class NoRepeats:
    """A grammar that forbids the token before."""

    def __init__(self):
        self.last = 0

    def compile(self):
        pass

    def start(self):
        return NoRepeats()

    def allowed(self):
        return bytes([0xFF ^ (1 << self.last)])

    def advance(self, token):
        self.last = token


def _within(mask, token):
    return token if mask is None or mask[0] >> token & 1 else 6


def alone(job):
    history, grammar = list(job.prompt), job.grammar and NoRepeats()
    for _ in range(job.max_tokens):
        history.append(_within(grammar and grammar.allowed(), next_token(job, history)))
        if grammar:
            grammar.advance(history[-1])
        if history[-1] in job.end_ids:
            break
    return history[len(job.prompt) :]


def job(adapter=None, prompt=20, output=8, first=1, **options):
    tokens = [first] + [index % 7 + 1 for index in range(prompt - 1)]
    return Job(tokens, output, NamedAdapter(adapter) if adapter else None, **options)


def _states(chunk, job):
    """Like real keys and values, each depends on the salt, and on every token so far with the weights that read it.

    `job` is the one that was submitted, which says what those weights must be.
    """
    start = hash((job.precision, job.cache_salt))
    text = chunk.history[: chunk.end] + chunk.draft
    read = [(token, job.digest if position >= job.adapter_from else None) for position, token in enumerate(text)]
    return list(accumulate(read, lambda state, one: hash((state, one)), initial=start))[1:]


def _has_its_weights(chunk, job):
    """A runner applies the chunk's adapter to all of its rows."""
    if chunk.start >= job.adapter_from:
        return chunk.job.digest == job.digest
    return chunk.job.digest is None and chunk.start + chunk.size <= job.adapter_from


class ScriptedRunner:
    """With `fails_late`, a failed step spoils what it wrote, and says so only when it is collected."""

    info = None

    def __init__(
        self, slots=4, step_tokens=48, blocks=16, fail=lambda step, chunks: None, fails_late=False, **capacity
    ):
        self.capacity = Capacity(
            slots, step_tokens, blocks, 1, True, 12, window_block_bytes=1, state_bytes=1, **capacity
        )
        self.fail, self.fails_late = fail, fails_late
        self.installed, self.store, self.batches, self.violations = {}, {}, [], []
        self.in_flight, self.awaited = [], 0
        self.jobs = {}  # as submitted, by key, where a `Bench` tells it
        self._sampled = {}  # by the last launch, as a device would hold them
        self._is_spoiled = False  # a step that failed is in flight, and the next is built on it

    def twin(self):
        """A runner for other weights, on the same KV cache."""
        twin = ScriptedRunner()
        twin.capacity, twin.store, twin.violations = self.capacity, self.store, self.violations
        twin.jobs = self.jobs
        return twin

    def footprint(self, manifest):
        return manifest.size

    def stage(self, data):
        return data

    def install(self, digest, staged):
        self.installed[digest] = staged.size + staged.padding
        return self.installed[digest]

    def evict(self, digest):
        self.installed.pop(digest, None)

    def release(self, key):
        pass

    def sleep(self):
        self.store = None

    def wake(self):
        self.store = {}

    def launch(self, chunks):
        assert len(self.in_flight) <= self.capacity.overlaps
        self.batches.append([(chunk.job, chunk.size) for chunk in chunks])
        chunks = [self._with_its_token(chunk) for chunk in chunks]
        self._sampled, violations = {}, len(self.violations)
        states = []
        for chunk in chunks:
            submitted = self.jobs.get(chunk.key, chunk.job)
            states.append(_states(chunk, submitted))
            is_too_long = not self.capacity.chunked_prefill and chunk.start and chunk.size > 1
            if is_too_long or not _has_its_weights(chunk, submitted):
                self.violations.append(chunk)
        for chunk, own in zip(chunks, states, strict=True):
            if self.capacity.states and self.store.get(("state", chunk.state.source)) != [None, *own][chunk.start]:
                self.violations.append(chunk)
        for chunk, own in zip(chunks, states, strict=True):  # a real step writes before it can fail
            self._write(chunk, own)
        outcomes = [self._outcome(chunk, own) for chunk, own in zip(chunks, states, strict=True)]
        self._sampled = {
            chunk.key: one.tokens[-1].id for chunk, one in zip(chunks, outcomes, strict=True) if one.tokens
        }
        if self._is_spoiled:
            del self.violations[violations:]
            outcomes = [Outcome(tokens=[Token(0)]) for _ in chunks]
        try:
            self.fail(len(self.batches) - 1, chunks)
        except Exception as error:
            if not self.fails_late:
                raise
            for chunk, own in zip(chunks, states, strict=True):
                self._write(chunk, ["spoiled"] * len(own))
            outcomes, self._is_spoiled = error, True
        self.in_flight.append(outcomes)
        return SimpleNamespace(collect=partial(self._collect, outcomes))

    def _collect(self, outcomes):
        assert self.in_flight.pop(0) is outcomes
        self._is_spoiled = any(isinstance(later, Exception) for later in self.in_flight)
        if isinstance(outcomes, Exception):
            raise outcomes
        return outcomes

    def _with_its_token(self, chunk):
        if not chunk.awaits_token:
            return chunk
        self.awaited += 1
        if (chunk.start, chunk.size, chunk.allowed) != (len(chunk.history), 1, None) or chunk.key not in self._sampled:
            self.violations.append(chunk)
        return replace(chunk, history=[*chunk.history, self._sampled[chunk.key]], awaits_token=False)

    def _write(self, chunk, states):
        for position in range(chunk.start, len(states)):
            self.store[chunk.blocks[position // BLOCK], position % BLOCK] = states[position]
            if self.capacity.window:
                self.store[self._window_slot(chunk, position)] = states[position]
        if self.capacity.states:
            assert chunk.state.target < self.capacity.states
            self.store["state", chunk.state.target] = states[-1]

    def _window_slot(self, chunk, position):
        if not 0 <= (block := chunk.window_blocks[position // BLOCK]) < self.capacity.window_blocks:
            self.violations.append(chunk)
        return "window", block, position % BLOCK

    def _outcome(self, chunk, states):
        if window := self.capacity.window:
            seen = range(max(0, chunk.start - window + 1), len(states))
            if [self.store.get(self._window_slot(chunk, position)) for position in seen] != states[seen.start :]:
                self.violations.append(chunk)
        digest, text = chunk.job.digest, chunk.history[: chunk.end] + chunk.draft
        stored = [self.store.get((chunk.blocks[p // BLOCK], p % BLOCK)) for p in range(len(text))]
        if stored != states or (digest and digest not in self.installed):
            self.violations.append(chunk)
        tokens = [
            Token(_within(chunk.allowed, next_token(chunk.job, text[: position + 1]))) for position in chunk.sampled
        ]
        return Outcome([Token(chunk.history[position + 1]) for position in chunk.scored], tokens)


class ManualExecutor:
    """Its tasks finish when the test says so."""

    def __init__(self):
        self.pending, self.paused = [], False

    def submit(self, work, *arguments):
        self.pending.append((future := Future(), partial(work, *arguments)))
        if not self.paused:
            self.finish()
        return future

    def finish(self):
        while self.pending:
            future, work = self.pending.pop(0)
            future.set_result(work())


class Bench:
    """A scheduler that is stepped by hand, with no thread."""

    def __init__(self, runner=None, slots=8, budget=1000):
        self.runner, self.reader, self.grammars = runner or ScriptedRunner(), ManualExecutor(), ManualExecutor()
        self.runners, self.submitted = Runners(self.runner), []
        loras = LoraManager(self.runners, budget, slots, self.reader, lambda: None)
        self.scheduler = Scheduler(self.runners, loras, GrammarMasks(self.grammars, lambda: None))
        self.core = EngineCore(self.runners, self.scheduler)

    def submit(self, job):
        self.submitted.append((job, result := Collected()))
        self.runner.jobs[len(self.submitted)] = job
        self.scheduler.add(Sequence(len(self.submitted), job, result))
        return result

    def step(self, count=1):
        for _ in range(count):
            self.core.step()

    def drain(self):
        """Steps for as long as an engine would."""
        for _ in range(20_000):
            is_busy = self.core.step() or bool(self.reader.pending or self.grammars.pending)
            self.reader.finish()
            self.grammars.finish()
            if not is_busy and not self.scheduler.loras.reading:
                break
        assert not self.scheduler.sequences, "a request is stranded"
        assert not self.runner.in_flight, "a step was never collected"
        assert self.scheduler.cache.usage()["kv_used_bytes"] == 0, "a block has leaked"
        assert not self.runner.violations, "a sequence read what is not its own"
        assert all(len(result.ends) == 1 for _, result in self.submitted)
