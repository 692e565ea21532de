"""What a step of Qwen2.5-7B's shape would ask of a card. These are counts, and say nothing of speed."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest
import torch
from msgspec.structs import replace

from adapter_hub.core.jobs import Sampling
from adapter_hub.model.lora.embeddings import Head
from adapter_hub.model.lora.weights import EmbeddingEdits, Lora
from adapter_hub.model.runners import graphs
from adapter_hub.model.runners.probes import decode_step
from tests.support.launches import CARDS, HIDDEN, KV, SHAPES, VOCAB, meta, tracing, weightless_runner

LAYERS, CONTEXT, RANK = 28, 1000, 16
SHARED_MEMORY = {75: 64, 80: 163, 89: 99, 90: 227, 120: 99}  # KiB for one block, from CUDA's programming guide
ADAPTERS = tuple("abcdefgh")
SAMPLINGS = {
    "greedy": Sampling(),
    "sampled": Sampling(0.7, top_p=0.8, top_k=20, repetition_penalty=1.1, frequency_penalty=0.1),
}


def nf4_bytes(outputs, inputs):
    return outputs * inputs * (1 / 2 + 1 / 64 + 4 / 64 / 256)


def least_bytes(rows, adapters):
    """The weights, the head, each row's keys and values, and the step's adapters, each read once."""
    layer = sum(nf4_bytes(*shape) + adapters * 2 * RANK * sum(shape) for shape in SHAPES) + rows * CONTEXT * 4 * KV
    return LAYERS * layer + 2 * VOCAB * HIDDEN


def launch_bytes(launch, rows, adapters):
    """Each tensor once, and partial sums written and read. What programs read again is taken to be in the cache."""
    given, name = launch.arguments, launch.kernel.__name__
    sizes = {key: value.nbytes for key, value in given.items() if isinstance(value, torch.Tensor)}
    for small in ("counters", "rope", "block_tables"):  # a few entries of each
        sizes[small] = min(sizes.get(small, 0), 8 * rows * 64)
    if name == "_penalize":  # each distinct token's entry, and its logit read and written
        return rows * CONTEXT * 16
    if "keys" in sizes:
        sizes["keys"] = sizes["values"] = rows * (CONTEXT if name == "_attend" else 1) * 2 * KV
    if sizes.get("shrunk"):
        sizes["shrunk"] = sizes["shrunk"] * RANK / given["rank_stride"]
    for twice in ("partials", "partial_scales", "squares", "residual"):
        sizes[twice] = 2 * sizes.get(twice, 0)
    if name == "_attend":  # one token's heads, for each span that a context of this length uses
        spans = min(launch.grid[2], -(-CONTEXT // given["least_span"]))
        sizes["partial_sums"] = 2 * rows * spans * HIDDEN * 4
    elif name == "_multiply":
        for part in range(3):
            if not given[f"outputs{part}"]:
                sizes[f"words{part}"] = sizes[f"scales{part}"] = 0
        sizes["a"] = adapters * given["parts"] * RANK * given["inputs"] * 2
    elif given.get("y") is not None:
        sizes["b"] = adapters * RANK * given["y"].shape[1] * 2
    return sum(sizes.values())


class Rerun:
    """A replay is traced by doing its work again. `inside` counts what a graph would hold."""

    trace, replays, inside = None, 0, 0

    def capture(self, work):
        def replay():
            before = count(Rerun.trace)
            work()
            Rerun.replays, Rerun.inside = Rerun.replays + 1, Rerun.inside + count(Rerun.trace) - before

        return replay, work()


def count(trace):
    return len(trace.operations) + len(trace.launches)


def traced_step(runner, chunks):
    """As the engine launches it while the step before is in flight."""
    with tracing() as Rerun.trace:
        runner.launch(chunks)
    with tracing() as Rerun.trace:
        Rerun.replays = Rerun.inside = 0
        runner.launch([replace(one, start=one.end, end=one.end + 1, awaits_token=True) for one in chunks])
    return Rerun.trace


@pytest.fixture(scope="module")
def runner():
    runner = weightless_runner(adapters=ADAPTERS, rank=RANK)
    with tracing(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphs, "Recorder", Rerun)
        runner.capture_graphs((1, 16, 64), runner.sampler.sample)
    return runner


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("rows", [1, 16, 64])
def test_a_decode_step_takes_few_operations_and_bytes_and_waits_once(runner, rows, sampling):
    chunks = decode_step(ADAPTERS, rows, list(range(CONTEXT)), 20_000)
    for chunk in chunks:
        chunk.job = dataclasses.replace(chunk.job, sampling=SAMPLINGS[sampling], vocab_limit=151_665)
    trace = traced_step(runner, chunks)
    adapters = min(rows, len(ADAPTERS))
    moved = sum(size for _, size in trace.operations) + sum(launch_bytes(one, rows, adapters) for one in trace.launches)
    operations, least = count(trace), least_bytes(rows, adapters)
    outside = operations - Rerun.inside + Rerun.replays
    print(f"\n{rows} rows, {sampling}: {operations} operations, {outside} outside the graph", end=", ")
    print(f"{moved / 1e9:.2f} GB of at least {least / 1e9:.2f}")
    assert operations <= 280 and outside <= 5
    assert least < moved <= 1.3 * least  # the repacked scales, in float32, are 0.3 GB more than as loaded
    assert trace.waits == 1


def test_log_probabilities_biases_and_grammars_add_no_wait_and_nothing_for_each_row(runner):
    def trace_of(rows):
        chunks = decode_step(ADAPTERS, rows, list(range(CONTEXT)), 20_000)
        for chunk in chunks:
            sampling = Sampling(chunk.key % 2, presence_penalty=1, logit_bias={5: 1.0})
            chunk.job = dataclasses.replace(chunk.job, sampling=sampling, top_logprobs=5, watch_ids=[1, 2])
            chunk.allowed = b"\xff" * (VOCAB // 8)
        trace = traced_step(runner, chunks)
        return len(trace.operations), trace.waits

    assert trace_of(16) == trace_of(64) and trace_of(64)[1] == 1


def test_many_ids_in_a_bias_or_held_back_add_a_few_operations_and_no_upload_of_their_size(runner):
    def trace_of(**options):
        chunks = decode_step(ADAPTERS[:1], 64, list(range(CONTEXT)), 20_000)
        for chunk in chunks:
            chunk.job = dataclasses.replace(chunk.job, **options)
        return traced_step(runner, chunks)

    plain, ids = count(trace_of()), range(49_000)
    for options in (
        {"sampling": Sampling(logit_bias=dict.fromkeys(ids, 1.0))},
        {"min_tokens": 9, "end_ids": frozenset(ids)},
    ):
        trace = trace_of(**options)
        assert count(trace) <= plain + 10
        assert [size for name, size in trace.operations if name == "_to_copy" and 49_000 <= size < 1 << 20] == []


def test_an_adapter_takes_its_own_size_whatever_else_is_installed():
    runner = weightless_runner(layers=2, adapters=ADAPTERS, rank=7)
    for adapter in runner.decoder.adapters.values():
        assert adapter.size == pytest.approx(2 * 2 * 7 * sum(map(sum, SHAPES)), rel=1e-3)


@pytest.mark.parametrize("dora", [False, True])
def test_an_adapter_on_the_head_never_copies_the_head(dora):
    head = meta(VOCAB, HIDDEN, dtype=torch.bfloat16)
    lora = Lora(meta(RANK, HIDDEN), meta(VOCAB, RANK), 2.0, magnitude=meta(VOCAB) if dora else None)
    with tracing() as trace:
        Head(EmbeddingEdits(lora), head, lambda: head)
    assert max(size for _, size in trace.operations) < head.nbytes / 5


@pytest.mark.slow
def test_each_kernel_compiles_for_each_card_within_its_shared_memory():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_kernels"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stderr
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    print("", *(" ".join(f"{key}={value}" for key, value in row.items()) for row in rows), sep="\n")
    kernels = {"_attend", "_multiply", "_sample", "shrink", "add_and_norm", "rotate_and_store", "activate"}
    kernels |= {"_penalize", "_routed_matmul"}
    assert {(row["capability"], row["kernel"]) for row in rows} == {(card, name) for card in CARDS for name in kernels}
    assert [row for row in rows if row["shared"] > SHARED_MEMORY[row["capability"]] << 10] == []
    counted = [row for row in rows if "instructions_per_weight" in row and row["capability"] in (80, 89, 90)]
    assert counted and all(row["instructions_per_weight"] <= 6 and not row["blocking_loads"] for row in counted)
