"""A runner with no model, which checks every promise that the engine makes to a real one."""

from concurrent.futures import Future
from dataclasses import dataclass
from itertools import accumulate

from adapter_hub.core.jobs import Job, Token
from adapter_hub.core.steps import BLOCK, Capacity, Outcome
from adapter_hub.engine.residency import Residency
from adapter_hub.engine.scheduler import Scheduler
from adapter_hub.engine.sequence import Sequence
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


def next_token(digest, history):
    """Mostly short cycles, so that guesses are often right, and sometimes not."""
    return (history[-1] * 2 + sum(map(ord, digest or "")) + (len(history) % 23 == 0)) % 5 + 1


def alone(job):
    history = list(job.prompt)
    for _ in range(job.max_tokens):
        history.append(next_token(job.digest, history))
    return history[len(job.prompt) :]


def job(adapter=None, prompt=20, output=8, first=1, **options):
    tokens = [first] + [index % 7 + 1 for index in range(prompt - 1)]
    return Job(tokens, output, NamedAdapter(adapter) if adapter else None, **options)


def _states(chunk):
    """Like real keys and values, each depends on the weights, the salt and every token so far."""
    start = hash((chunk.job.digest, chunk.job.cache_salt))
    text = chunk.history[: chunk.end] + chunk.draft
    return list(accumulate(text, lambda state, token: hash((state, token)), initial=start))[1:]


class ScriptedRunner:
    info = None

    def __init__(self, slots=4, step_tokens=48, blocks=16, fail=lambda step, chunks: None, **other_stores):
        self.capacity = Capacity(
            slots, step_tokens, blocks, 1, True, 12, window_block_bytes=1, state_bytes=1, **other_stores
        )
        self.fail = fail
        self.installed, self.store, self.batches, self.violations = {}, {}, [], []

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

    def step(self, chunks):
        self.batches.append([(chunk.job, chunk.size) for chunk in chunks])
        states = [_states(chunk) for chunk in chunks]
        for chunk, own in zip(chunks, states, strict=True):
            if self.capacity.states and self.store.get(("state", chunk.state.source)) != [None, *own][chunk.start]:
                self.violations.append(chunk)
        for chunk, own in zip(chunks, states, strict=True):  # a real step writes before it can fail
            for position in range(chunk.start, len(own)):
                self.store[chunk.blocks[position // BLOCK], position % BLOCK] = own[position]
                if self.capacity.window:
                    self.store[self._window_slot(chunk, position)] = own[position]
            if self.capacity.states:
                assert chunk.state.target < self.capacity.states
                self.store["state", chunk.state.target] = own[-1]
        self.fail(len(self.batches) - 1, chunks)
        return [self._outcome(chunk, own) for chunk, own in zip(chunks, states, strict=True)]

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
        tokens = [Token(next_token(digest, text[: position + 1])) for position in chunk.sampled]
        return Outcome([Token(chunk.history[position + 1]) for position in chunk.scored], tokens)


class ManualReader:
    """Reads finish when the test says so."""

    def __init__(self):
        self.pending, self.paused = [], False

    def submit(self, work):
        self.pending.append((future := Future(), work))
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
        self.runner, self.reader = runner or ScriptedRunner(), ManualReader()
        self.scheduler = Scheduler(self.runner, Residency(self.runner, budget, slots, self.reader, lambda: None))
        self.batch, self.submitted = self.scheduler.batch, []

    def submit(self, job):
        self.submitted.append((job, result := Collected()))
        self.batch.add(Sequence(len(self.submitted), job, result))
        return result

    def step(self, count=1):
        for _ in range(count):
            self.scheduler.step()

    def drain(self):
        for _ in range(20_000):
            self.reader.finish()
            if not self.batch.sequences:
                break
            self.scheduler.step()
        assert not self.batch.sequences, "a request is stranded"
        assert self.batch.cache.usage()["kv_used_bytes"] == 0, "a block has leaked"
        assert not self.runner.violations, "a sequence read what is not its own"
        assert all(len(result.ends) == 1 for _, result in self.submitted)
