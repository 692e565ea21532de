"""A token that is still on the device reaches the next step, with and without graphs, in both batching runners."""

import dataclasses
import logging
from contextlib import contextmanager
from unittest import mock

import pytest
from msgspec.structs import replace
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from adapter_hub.core.jobs import Job, Sampling
from adapter_hub.model.kernels.triton.launch import Launcher
from adapter_hub.model.runners import graphs
from adapter_hub.model.runners.last_tokens import LastTokens
from adapter_hub.model.runners.probes import decode_step
from adapter_hub.model.runners.self_check import SelfCheck, Verdict
from tests.model.test_generic import STATEFUL, adapters_of, reference
from tests.model.variants import job_for, largest_error, prompt_of
from tests.support.engines import real_engine, run_all, run_together
from tests.support.interpreter import DEVICE, INTERPRETED, TapeRecorder, quicker, with_graphs
from tests.support.waiting_device import waiting_device

TRITON = {"gpu_kernel": "triton", "device": DEVICE.type}
SAMPLINGS = [
    Sampling(),
    Sampling(1.0, top_p=0.9, seed=1),
    Sampling(presence_penalty=-50),
    Sampling(1.2, repetition_penalty=3, frequency_penalty=1, seed=2),
]
interpreted = pytest.mark.skipif(not INTERPRETED, reason="it stands in for a GPU")


@contextmanager
def graph_engine(base, adjust=None, checked=False, **options):
    """With two small graphs, since each costs the interpreter a capture and a check."""
    verdict = SelfCheck.verdict if checked else lambda *_: Verdict(None)
    with (
        quicker(),
        with_graphs(),
        mock.patch.object(graphs, "graph_sizes", lambda _: (1, 4)),
        mock.patch.object(SelfCheck, "verdict", verdict),
        real_engine(base, adjust, **TRITON | {"speculation": False} | options) as engine,
    ):
        yield engine


def count_awaited(counts, overlaps=True):
    def adjust(runner):
        runner.capacity, launch = dataclasses.replace(runner.capacity, overlaps=overlaps), runner.launch
        runner.launch = lambda chunks: counts.append(sum(chunk.awaits_token for chunk in chunks)) or launch(chunks)

    return adjust


def sampled_jobs(folders, tokens):
    adapters = [job_for(folder, [1]).adapter for folder in folders]
    return [
        Job(prompt_of(5 + 4 * index, index), tokens, adapters[index % len(adapters)], sampling, vocab_limit=200)
        for index, sampling in enumerate(SAMPLINGS)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "kernel"), [("qwen2", "auto"), ("qwen2", "torch"), ("gemma4", "auto")])
def test_overlap_changes_no_token_on_a_cpu(bases, tmp_path, architecture, kernel):
    """Gemma 4 reads the token ids a second time, for its embeddings for each layer."""
    base, results, awaited = bases(architecture), [], []
    jobs = sampled_jobs([*adapters_of(base, tmp_path), None], 24)
    for overlaps in (False, True):
        with real_engine(base, count_awaited(awaited, overlaps), cpu_kernel=kernel, speculation=False) as engine:
            results.append([result.ids for result in run_together(engine, jobs)])
    assert results[0] == results[1] and sum(awaited) > 80


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "quant"), [("qwen2", "nf4"), ("qwen3_5", "none"), ("gemma4", "none"), ("gpt_oss", "none")]
)
def test_graphs_sample_the_tokens_that_torch_samples(bases, tmp_path, architecture, quant):
    """Three rows in a graph of four, across the edge of a block, where a recurrent state moves, and past windows."""
    base, awaited = bases(architecture), []
    jobs = sampled_jobs([*adapters_of(base, tmp_path), None], 5)[1:]
    with real_engine(base, quant=quant, cpu_kernel="torch", speculation=False) as engine:
        wanted = [result.ids for result in run_together(engine, jobs)]
    with graph_engine(base, count_awaited(awaited), quant=quant) as engine:
        assert "CUDA graphs" in engine.info.runner
        replays = TapeRecorder.replays
        assert [result.ids for result in run_together(engine, jobs)] == wanted
    assert sum(awaited) >= 9 and (TapeRecorder.replays >= replays + 4 or not INTERPRETED)


@pytest.mark.slow
@interpreted
def test_the_self_check_passes_generic_graphs_and_gives_up_those_that_read_on_the_host(
    bases, tmp_path, monkeypatch, caplog
):
    base = bases("qwen3_5_moe")
    folder = adapters_of(base, tmp_path)[0]
    job = job_for(folder, prompt_of(3), 2)
    with graph_engine(base, checked=True, max_seq=24) as engine:
        assert engine.info.runner == "generic (Triton, CUDA graphs, interpreted)"
        assert largest_error(reference(base, folder), job, run_all(engine, [job])[0]) < 1e-3

    monkeypatch.setattr(LastTokens, "fill_in", lambda _, ids, sources: ids.sum().item())
    with caplog.at_level(logging.WARNING), graph_engine(base, max_seq=24) as engine:
        assert engine.info.runner == "generic (Triton, interpreted)"
    assert "Not serving with generic on CUDA graphs, which FAILED" in caplog.text


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize("architecture", [*STATEFUL, "gemma2", "gemma3", "gemma4_moe", "gpt_oss", "qwen3_moe", "phi3"])
def test_a_generic_decode_step_needs_no_value_and_leaves_its_graph_only_to_copy(bases, monkeypatch, architecture):
    """Fake tensors have shapes alone, so reading one on the host raises."""
    copies, runners = [], []

    class WithoutValues:
        def capture(self, work):
            with FakeTensorMode(allow_non_fake_inputs=True):
                work()
            return lambda: copies.append("replay"), work()

    class Outside(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if not operation.is_view and "empty" not in str(operation):
                copies.append(operation.overloadpacket.__name__)
            return operation(*args, **kwargs or {})

    monkeypatch.setattr(Launcher, "__call__", lambda *_, **__: None)
    monkeypatch.setattr("tests.support.interpreter.TapeRecorder", WithoutValues)
    with graph_engine(bases(architecture), runners.append) as engine:
        assert "CUDA graphs" in engine.info.runner
        step = decode_step([None], 3, prompt_of(40), 50)
        for chunk in step:
            chunk.job = dataclasses.replace(chunk.job, sampling=SAMPLINGS[3])
        runners[0].launch(step)
        copies.clear()
        with Outside():
            runners[0].launch([replace(chunk, start=40, end=41, awaits_token=True) for chunk in step])
    assert copies[-2:] == ["replay", "_to_copy"] and set(copies[:-2]) == {"copy_"} and len(copies) <= 5


@pytest.mark.slow
@interpreted
def test_a_step_is_collected_as_it_was_launched_whatever_happens_meanwhile(base):
    runners, tokens = [], prompt_of(20)
    with graph_engine(base, runners.append):
        runner = runners[0]
        steps = [decode_step([None], 3, [token], 50) for token in (20, 90)]
        wanted = [runner.launch(step).collect() for step in steps]
        launched = [runner.launch(step) for step in steps]
        for chunk in steps[0] + steps[1]:
            runner.release(chunk.key)
            chunk.history.clear()
            chunk.blocks.clear()
        assert [step.collect() for step in launched] == wanted and wanted[0] != wanted[1]
        stranger = replace(decode_step([None], 9, tokens, 50)[-1], awaits_token=True)
        with pytest.raises(ValueError, match="awaits a token that the last step did not sample"):
            runner.launch([stranger])


@interpreted
def test_a_waiting_device_runs_the_host_s_side_of_every_step(base):
    jobs = [Job(prompt_of(length), 5, sampling=SAMPLINGS[length % 4]) for length in (3, 300)]
    with waiting_device(0.001, token=7) as device, real_engine(base, speculation=False, **TRITON) as engine:
        assert [result.ids for result in run_all(engine, jobs)] == [[7] * 5] * 2
    assert device.steps >= 5 and device.busy_seconds == pytest.approx(device.steps * 0.001)
