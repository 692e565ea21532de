"""A recorded step does on new inputs what the code would have done, or is refused."""

import logging
from unittest import mock

import pytest
import torch
from torch.nn import functional

from adapter_hub.core.steps import Chunk
from adapter_hub.model.kernels.native.kernel import instruction_set
from adapter_hub.model.kernels.native.layer_kinds import load_layer_kinds
from adapter_hub.model.kernels.native.recording import NotRecordable, Recording
from adapter_hub.model.runners.generic.recorded import RECORDED_ROWS
from adapter_hub.model.runners.probes import decode_step, installed, probe_job, probe_tokens, probe_weights, run_step
from adapter_hub.model.startup import open_runner
from adapter_hub.settings import Settings
from tests.support.engines import needs_kernel

pytestmark = needs_kernel("auto")
ROWS = 7


def recorded(function, x):
    recording = Recording(load_layer_kinds(instruction_set("auto")), ROWS)
    with recording.record([]):
        return recording, function(recording, x)


def in_place_on_a_literal(x):
    total = torch.tensor([1.0, 2.0])
    total += x[0, :2]
    y = x + total[1]
    y[:, 3:9] *= total[0]
    return y


def with_tensors_dropped_and_views_kept(x):
    kept = (x * 2)[:, 5:]
    for _ in range(4):
        x = (x + 1).cos() * 0.5
    return kept + x[:, 5:]


FUNCTIONS = {
    "arithmetic": lambda x: (x + x[0]) * x[:, :1] / 3 - (-x),
    "activations": lambda x: torch.stack([x.sigmoid(), functional.silu(x), functional.gelu(x, approximate="tanh")]),
    "options": lambda x: functional.gelu(x).add(x, alpha=2) + x.div(3, rounding_mode="floor"),
    "strides": lambda x: torch.cat([-x[:, 1::2], x[:, :21] * x[:, 21:42]], -1).T.contiguous(),
    "five dimensions": lambda x: x.view(7, 3, 5, 10, 30)[::2, ::2, ::2, ::3, ::4] * 2,
    "integers": lambda x: x[:, x[0].topk(3).indices] * (x[:, :3].long() + 1),
    "in place": in_place_on_a_literal,
    "reused memory": with_tensors_dropped_and_views_kept,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_replay_on_new_values_equals_torch(name):
    torch.manual_seed(0)
    x = torch.randn(ROWS, 4500)
    recording, y = recorded(lambda _, x: FUNCTIONS[name](x), x)
    for scale in (1, 60):
        x.normal_(0, scale)
        recording.replay(ROWS, [])
        torch.testing.assert_close(y, FUNCTIONS[name](x), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * x[0].tolist()[0],
        lambda x: torch.from_numpy(x.numpy() * 2),
        lambda x: x[x > 0],
        lambda x: x.unique(),
    ],
)
def test_code_that_reads_values_is_refused_unless_it_runs_again_in_python(function):
    x = torch.rand(ROWS, 4) + 1
    with pytest.raises(NotRecordable, match="reads a tensor's values"):
        recorded(lambda _, x: function(x), x)

    def summed(x):
        return x + function(x).sum()

    recording, y = recorded(lambda recording, x: recording.run_eagerly(summed, x * 2) + 1, x)
    x.normal_()
    recording.replay(3, [])
    torch.testing.assert_close(y[:3], summed(x[:3] * 2) + 1)


def runner_of(base, **options):
    return open_runner(Settings((base,), loader="transformers", runner="generic", max_seq=96, **options), base, base)


def logprobs_in_steps(runner, digests, sizes):
    """Each sequence takes so many more tokens in each step."""
    tokens, start, seen = probe_tokens(96, runner.info.vocab), 0, []
    jobs = [probe_job(digest, tokens, watch_ids=range(40)) for digest in digests]
    for size in sizes:
        blocks = [list(range(6 * key, 6 * key + 6)) for key in range(len(jobs))]
        chunks = [
            Chunk(key, job, tokens, start, start + 1, blocks[key], draft=tokens[start + 1 : start + size])
            for key, job in enumerate(jobs)
        ]
        seen += [list(token.watched) for outcome in run_step(runner, chunks) for token in outcome.tokens]
        start += size
    return torch.tensor(seen)


@pytest.mark.parametrize("architecture", ["qwen3_5_moe", "gemma3n", "gemma4", "gpt_oss", "lfm2"])
def test_replays_need_no_model_code_and_equal_it_with_new_adapters_and_after_sleep(bases, architecture):
    runner = runner_of(bases(architecture), dtype="float32")
    assert runner.info.runner.endswith("recorded steps)")
    adapters = {f"rank {rank}": probe_weights(runner.info, rank, seed=rank) for rank in (3, 40)}
    steps = [([*adapters, None], [21, 1, 5, 6, 1]), (["rank 40"], [1, 16, 2, 1])]
    with installed(runner, adapters):
        with mock.patch.object(runner.decoder, "_recorded", ()):
            expected = [logprobs_in_steps(runner, *one) for one in steps]
        before = runner.decoder._attention.caches.tensors  # held, so that the new cache is somewhere else
        runner.sleep()
        runner.wake()
        for cache in before:
            cache.fill_(torch.nan)
        with mock.patch.object(runner.decoder.model, "forward", side_effect=AssertionError):
            for one, own in zip(steps, expected, strict=True):
                torch.testing.assert_close(logprobs_in_steps(runner, *one), own, atol=1e-4, rtol=0)
    assert all(cache.isnan().all() for cache in before)


@pytest.mark.parametrize("rows", RECORDED_ROWS)
@pytest.mark.parametrize("architecture", ["gemma3", "qwen3_5"])
def test_the_self_check_finds_a_wrong_recording_of_any_size(bases, monkeypatch, caplog, architecture, rows):
    replay = Recording.replay

    def stale(recording, *arguments):
        if recording.rows != rows:
            replay(recording, *arguments)

    monkeypatch.setattr(Recording, "replay", stale)
    with caplog.at_level(logging.WARNING):
        assert runner_of(bases(architecture)).info.runner.endswith("kernel)")
    assert "with recorded steps, which FAILED the self-check" in caplog.text


def test_a_model_that_reads_values_is_served_by_its_own_code_and_says_so(bases, monkeypatch, caplog):
    monkeypatch.setattr("transformers.activations.GELUTanh.forward", lambda self, x: x if x.any() else -x)
    with caplog.at_level(logging.WARNING):
        assert runner_of(bases("gemma3")).info.runner.endswith("kernel)")
    assert "Serving without recorded steps" in caplog.text and "FAILED" not in caplog.text


def test_greedy_steps_take_the_shortlist_of_the_head_under_a_soft_cap(bases):
    runner = runner_of(bases("gemma4"))
    step = decode_step([None], 1, [5], 1)
    with mock.patch.object(runner.decoder, "shortlist", wraps=runner.decoder.shortlist) as shortlist:
        (short,) = run_step(runner, step)
    with mock.patch.object(runner.decoder, "shortlist", None):
        (whole,) = run_step(runner, step)
    assert shortlist.called and short.tokens[0].id == whole.tokens[0].id
