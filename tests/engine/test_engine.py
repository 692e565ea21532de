"""Scheduling, on a runner that has no model and checks every block that it is handed."""

import re

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from adapter_hub.core.jobs import Job, Progress
from adapter_hub.engine.engine import Engine
from adapter_hub.engine.sequence import Sequence
from adapter_hub.errors import LimitExceeded, OutOfMemory, Unavailable
from tests.support.engines import Collected, run_all
from tests.support.scripted import Bench, NamedAdapter, ScriptedRunner, alone, job

JOBS = [
    job("a", 40, 30),
    job("b", 40, 30),
    job("a", 40, 5),
    job(None, 100, 12),
    job("c", 3, 40),
    job("a", 70, 0, score_from=33),
    job("b", 20, 10, background=True),
]


def run(jobs, **options):
    bench = Bench(ScriptedRunner(**options), slots=2)
    results = [bench.submit(one) for one in jobs]
    bench.drain()
    return bench, results


@pytest.mark.parametrize("error", [OutOfMemory("full"), RuntimeError("a kernel failed")])
def test_a_failure_at_any_step_strands_nobody_leaks_nothing_and_changes_no_answer(error):
    steps = len(run(JOBS)[0].runner.batches)
    assert steps > 30
    for failing in range(steps):

        def fail(step, chunks, failing=failing):
            if step == failing:
                raise error

        _, results = run(JOBS, fail=fail)
        assert [result.ids for result in results] == [alone(one) for one in JOBS]
        assert [token.id for token in results[5].scores] == JOBS[5].prompt[33:]


def test_only_the_request_that_keeps_failing_fails():
    def fail(step, chunks):
        if any(chunk.job is JOBS[1] and chunk.end > 50 for chunk in chunks):
            raise OutOfMemory("full")

    _, results = run(JOBS, fail=fail)
    assert [type(result.ends[0].error) for result in results].count(OutOfMemory) == 1
    assert all(r.ids == alone(one) for one, r in zip(JOBS, results, strict=True) if one is not JOBS[1])


def test_a_step_too_large_for_memory_is_retried_in_smaller_ones():
    def fail(step, chunks):
        if sum(chunk.size for chunk in chunks) > 10:
            raise OutOfMemory("full")

    assert [result.ids for result in run(JOBS, fail=fail)[1]] == [alone(one) for one in JOBS]


def test_a_full_kv_store_pauses_sequences_and_fails_none():
    jobs = [job("a", 10, 100, first=index) for index in range(4)]
    bench, results = run(jobs, blocks=9)
    assert bench.scheduler.stats.preemptions > 0
    assert [result.ids for result in results] == [alone(one) for one in jobs]


def test_one_step_serves_several_adapters_and_prefill_beside_decode():
    bench = Bench()
    bench.submit(job("a", 5, 30))
    for _ in range(3):
        bench.scheduler.step()
    for name in ("b", None):
        bench.submit(job(name, 18, 30))
    bench.drain()
    assert any(len({one.digest for one, _ in batch}) == 3 for batch in bench.runner.batches)
    assert any({1, 18} <= {size for _, size in batch} for batch in bench.runner.batches)


def test_requests_that_arrive_together_compute_their_prefix_once_but_only_within_an_adapter():
    _, results = run([job("a", 100, 2) for _ in range(3)] + [job("b", 100, 2)], blocks=40)
    assert sorted(result.ends[0].cached for result in results) == [0, 0, 96, 96]


def test_the_planted_bug_of_keying_blocks_by_tokens_alone_is_caught(monkeypatch):
    real = Sequence.block_key
    monkeypatch.setattr(Sequence, "block_key", lambda self, index: (None, real(self, index)[1]))
    with pytest.raises(AssertionError):
        run(JOBS)


def test_a_busy_adapter_does_not_starve_a_cold_one():
    bench = Bench(slots=1)
    bench.submit(job("busy"))
    cold = bench.submit(job("cold"))
    for _ in range(30):
        bench.submit(job("busy"))
        bench.scheduler.step()
        assert len(bench.runner.installed) <= 1
    assert cold.ended.is_set()
    bench.drain()


def test_long_and_short_prompts_do_not_starve_each_other():
    bench = Bench(ScriptedRunner(seats=64, step_tokens=64, blocks=400))
    long, short = bench.submit(job(None, 600, 1)), bench.submit(job(None, 8, 1, first=9))
    bench.scheduler.step()
    assert short.ended.is_set() and not long.ended.is_set()
    for index in range(40):
        for _ in range(2):
            bench.submit(job(None, 40, 1, first=100 + index, use_cache=False))
        bench.scheduler.step()
    assert long.ended.is_set()


def test_reading_an_adapter_stalls_nobody_else():
    bench = Bench()
    bench.reader.paused = True
    cold, warm = bench.submit(job("cold")), bench.submit(job(None))
    for _ in range(12):
        bench.scheduler.step()
    assert warm.ended.is_set() and not cold.tokens
    bench.drain()


def test_adapters_leave_least_recently_used_first_and_pinned_ones_stay():
    bench = Bench(budget=30)
    bench.scheduler.residency.pinned = frozenset(["pinned"])
    for name in ("pinned", "a", "b", "a", "c"):
        bench.submit(job(name))
        bench.drain()
    assert bench.runner.installed == {"pinned", "a", "c"}
    too_large = bench.submit(Job([1], 1, NamedAdapter("huge", 25)))
    bench.drain()
    assert isinstance(too_large.ends[0].error, LimitExceeded)


def test_background_work_gives_its_seat_to_an_interactive_request():
    bench = Bench(ScriptedRunner(seats=1))
    background = bench.submit(job("a", 20, 100, background=True))
    for _ in range(5):
        bench.scheduler.step()
    interactive, written = bench.submit(job("b", 20, 8)), len(background.tokens)
    while not interactive.ended.is_set():
        bench.scheduler.step()
    assert 0 < written == len(background.tokens)
    bench.drain()
    assert background.ids == alone(bench.submitted[0][0])


def test_when_the_device_thread_dies_everyone_is_told():
    def die(step, chunks):
        if step == 3:
            raise SystemExit

    engine = Engine(lambda: ScriptedRunner(fail=die), 1000, 8)
    results = [Collected() for _ in range(20)]
    for result in results:
        try:
            engine.submit(job("a", 20, 50), result)
        except Unavailable as error:
            result(Progress(finish="error", error=error))
    assert all(result.ended.wait(30) and isinstance(result.ends[0].error, Unavailable) for result in results)
    with pytest.raises(Unavailable, match="device thread died"):
        run_all(engine, [job()])


class SchedulerMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.failures = []
        self.bench = Bench(ScriptedRunner(blocks=10, fail=self.maybe_fail), slots=2)

    def maybe_fail(self, step, chunks):
        if self.failures:
            raise self.failures.pop()

    @rule(
        adapter=st.sampled_from([None, "a", "b", "c"]),
        prompt=st.sampled_from([1, 15, 16, 17, 33, 90]),
        output=st.integers(0, 60),
        first=st.integers(1, 2),
        background=st.booleans(),
        score_from=st.sampled_from([None, 1, 17]),
    )
    def submit(self, **options):
        self.bench.submit(job(**options))

    @rule(count=st.integers(1, 12))
    def step(self, count):
        for _ in range(count):
            self.bench.scheduler.step()

    @precondition(lambda self: self.bench.scheduler.sequences)
    @rule(which=st.integers(0, 50))
    def cancel(self, which):
        live = list(self.bench.scheduler.sequences.values())
        self.bench.scheduler.end(live[which % len(live)], Progress(finish="cancelled"))

    @rule(error=st.sampled_from([OutOfMemory("full"), ValueError("bug")]))
    def fail_next_step(self, error):
        self.failures = [error]

    @rule(paused=st.booleans())
    def disk(self, paused):
        self.bench.reader.paused = paused
        self.bench.reader.finish()

    @invariant()
    def every_answer_is_a_prefix_of_the_right_one(self):
        assert not self.bench.runner.violations and len(self.bench.runner.installed) <= 2
        for submitted, result in self.bench.submitted:
            assert result.ids == alone(submitted)[: len(result.ids)]

    def teardown(self):
        self.bench.drain()
        for submitted, result in self.bench.submitted:
            assert not result.ends[0].error or re.search("full|bug", result.ends[0].error.message)
            if result.ends[0].finish == "length":
                assert result.ids == alone(submitted)
                assert [token.id for token in result.scores] == submitted.prompt[submitted.score_from or 999 :]


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(max_examples=120, stateful_step_count=40)
