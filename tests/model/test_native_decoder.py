"""The native kernel's whole step and its head's shortlist, with every instruction set."""

import dataclasses

import pytest
import torch
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from adapter_hub.core.jobs import Job, Sampling
from adapter_hub.core.steps import Chunk
from adapter_hub.model.architecture import PROJECTIONS, Architecture, DecoderWeights, LayerWeights
from adapter_hub.model.batch import Batch
from adapter_hub.model.kernels.native import building
from adapter_hub.model.kernels.native import kernel as native
from adapter_hub.model.kernels.native.base import NativeBase
from adapter_hub.model.kernels.native.decoder import NativeDecoder
from adapter_hub.model.kernels.native.packing import pack_head
from adapter_hub.model.lora.weights import Lora
from adapter_hub.model.quant.dense import DenseWeight
from adapter_hub.model.runners.probes import probe_job
from tests.model.variants import prompt_of
from tests.support.emulation import INSTRUCTION_SETS, X86_SETS, kernel_for
from tests.support.engines import FolderAdapter, needs_kernel, real_engine, run_all

pytestmark = needs_kernel("avx2")
HIDDEN, INNER, VOCAB = 64, 128, 3000


@pytest.fixture(params=INSTRUCTION_SETS)
def instructions(request, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(native, "load_kernel", kernel_for)
    return request.param


def plain_forward(shape, weights, loras, x):
    cosine, sine = shape.rope_table(len(x)).unbind(1)

    def project(number, kind, x):
        y, lora = (
            x @ weights.layers[number].weights[kind].dequantize().T,
            loras.get(f"layers.{number}.{PROJECTIONS[kind]}"),
        )
        return y + lora.scale * x @ lora.a.T @ lora.b.T if lora else y

    def rotated(heads):
        a, b = heads.chunk(2, -1)
        return torch.cat([a * cosine - b * sine, b * cosine + a * sine], -1)

    for number in range(shape.layers):
        normed = rms_norm(x, (HIDDEN,), eps=shape.epsilon)
        q, k, v = (project(number, kind, normed).view(len(x), -1, shape.head_dim).transpose(0, 1) for kind in range(3))
        attended = scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
        x = x + project(number, 3, attended.transpose(0, 1).flatten(1))
        normed = rms_norm(x, (HIDDEN,), eps=shape.epsilon)
        x = x + project(number, 6, silu(project(number, 4, normed)) * project(number, 5, normed))
    return rms_norm(x, (HIDDEN,), eps=shape.epsilon)


def random_matrix(outputs, inputs):
    return torch.randn(outputs, inputs) / inputs**0.5


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(2, 2, 64), (3, 1, 64), (7, 1, 48), (2, 1, 128)])
@pytest.mark.parametrize(("compact", "tolerance"), [(False, 1e-4), (True, 1e-2)])
def test_a_ragged_step_equals_the_plain_forward(instructions, heads, kv_heads, head_dim, compact, tolerance):
    shape = Architecture(2, HIDDEN, INNER, heads, kv_heads, head_dim, 1e-5, torch.rand(head_dim // 2), 1)
    q, kv, ones = heads * head_dim, kv_heads * head_dim, torch.ones(HIDDEN)
    sizes = [(q, HIDDEN), (kv, HIDDEN), (kv, HIDDEN), (HIDDEN, q), (INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)]
    matrices = [[DenseWeight(random_matrix(*size)) for size in sizes] for _ in range(2)]
    layers = [LayerWeights(own, [None] * 7, ones, ones, None, None) for own in matrices]
    weights = DecoderWeights(layers, ones, DenseWeight(random_matrix(16, HIDDEN)), torch.float32)
    decoder = NativeDecoder(shape, weights, NativeBase(instructions, compact, [], weights.head, False), blocks=20)
    loras = {
        f"layers.{number}.{name}": Lora(random_matrix(5, inputs), random_matrix(outputs, 5), 0.5)
        for number in range(2)
        for name, (outputs, inputs) in zip(PROJECTIONS, sizes, strict=True)
    }
    decoder.install("tuned", decoder.stage(loras))
    inputs, tokens = torch.randn(2, 140, HIDDEN), [0] * 140
    wanted = [plain_forward(shape, weights, own, x) for own, x in zip(({}, loras), inputs, strict=True)]
    jobs = [probe_job(name, tokens) for name in (None, "tuned")]
    for cuts in ([(0, 70), (0, 61)], [(70, 71), (61, 139)], [(71, 140), (139, 140)]):
        chunks = [
            Chunk(key, jobs[key], tokens, *cut, list(range(key, 20, 2)), score_from=100 if key else None)
            for key, cut in enumerate(cuts)
        ]
        x = torch.cat([inputs[chunk.key, chunk.start : chunk.end] for chunk in chunks])
        for chunk, hidden in zip(
            chunks, decoder.forward(x, Batch(chunks)).split([c.size for c in chunks]), strict=True
        ):
            read = torch.tensor([*chunk.scored, chunk.end - 1])
            assert (hidden[read - chunk.start] - wanted[chunk.key][read]).abs().max() < tolerance


def awkward_head():
    """A shared mean, uneven inputs, a token at the mean, twins, and tokens whose one large weight hides the rest."""
    head = torch.randn(VOCAB, 2 * HIDDEN) * torch.rand(2 * HIDDEN) + torch.randn(2 * HIDDEN)
    head[:200, 3] = 40
    head[7], head[2000:2100] = head.mean(0), head[1000:1100]
    return head.bfloat16()


@pytest.mark.parametrize("rounded", [True, False])
@pytest.mark.parametrize("limit", [None, 2990, 3])
def test_the_shortlist_holds_the_same_largest_logit_as_the_whole_head(instructions, rounded, limit):
    head = awkward_head()
    base = NativeBase(instructions, True, [], pack_head(instructions, DenseWeight(head), rounded), True)
    base._head.integer = rounded
    x = torch.cat([torch.randn(60, 2 * HIDDEN), head[[5, 7, 1050, 2995]].float(), torch.zeros(1, 2 * HIDDEN)])
    x[:50, 3], x[:10, 9] = 0, 300
    whole = base.head(x)
    for rows in (slice(None), *(slice(60, 60 + count) for count in range(1, 6)), slice(20, 21)):
        short = base.shortlist(x[rows], limit)
        assert short[:, :limit].argmax(1).equal(whole[rows, :limit].argmax(1))
        assert ((short == whole[rows]) | (short == -torch.inf)).all()
    if limit != 3:
        assert base.shortlist(x[10:50], limit).isinf().float().mean() > 0.02
    x[:3, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert base.shortlist(x[:4], limit).amax(1).isfinite().tolist() == [False, False, False, True]


@pytest.mark.parametrize("instructions", X86_SETS, indirect=True)  # the bounds are the same code on ARM, and slow there
@pytest.mark.parametrize(("outlier", "size"), [(1, 1), (500, 1), (1000, 1), (500, 1e-22), (500, 1e15)])
def test_the_shortlist_is_exact_beside_an_activation_that_drowns_the_rest(instructions, outlier, size):
    """At a 7B model's width. The small activations all point at one token, as a model's do, so they add up."""
    torch.manual_seed(0)
    head = torch.randn(1024, 3584) / 50
    x = head[::10] * 50
    x[:, 5] = outlier
    base = NativeBase(instructions, True, [], pack_head(instructions, DenseWeight(head), rounded=True), True)
    base._head.integer = True
    short = base.shortlist(x * size, None)
    assert short.argmax(1).equal(base.head(x * size).argmax(1))
    assert outlier > 1 or short.isinf().any()


def test_no_request_can_tell_whether_the_head_took_a_shortlist(base, adapters):
    greedy = Job(prompt_of(12), 8, FolderAdapter(adapters[0]))
    samplings = [Sampling(1.0), Sampling(logit_bias={77: 50}), Sampling(repetition_penalty=9, presence_penalty=9)]
    jobs = [greedy, *(dataclasses.replace(greedy, sampling=sampling) for sampling in samplings)]
    jobs += [dataclasses.replace(greedy, **change) for change in ({"vocab_limit": 40}, {"top_logprobs": 200})]
    runners = []
    with real_engine(base, runners.append, runner="packed", cpu_kernel="avx2") as engine:
        first = run_all(engine, [greedy])[0].ids[0]
        jobs.append(dataclasses.replace(greedy, end_ids=frozenset([first]), min_tokens=4))
        decoder, results, calls = runners[0].decoder, [], []

        def only_the_largest(hidden, limit):
            calls.append(limit)
            logits = decoder.head(hidden)
            return logits.masked_fill(logits < logits[:, :limit].amax(1, keepdim=True), -torch.inf)

        for shortlist in (decoder.shortlist, only_the_largest, None):
            decoder.shortlist = shortlist
            results.append([run_all(engine, [job])[0].tokens for job in jobs])
    assert results[0] == results[1] == results[2] and set(calls) == {None, 40}


@pytest.mark.parametrize(
    ("capability", "flags", "wanted", "tried"),
    [
        ("AVX512", "avx512_vnni avx_vnni", "auto", ["avx512-vnni", "avx512", "avx2"]),
        ("AVX512", "avx512_vnni sse4a", "auto", ["avx512-zen", "avx512", "avx2"]),
        ("AVX2", "sse4a", "auto", ["avx2"]),
        ("AVX512", "avx512_vnni", "avx2", ["avx2"]),
        ("AVX512", "", "auto", ["avx512", "avx2"]),
        ("AVX2", "avx_vnni", "auto", ["avx2-vnni", "avx2"]),
    ],
)
def test_vnni_is_used_only_where_the_cpu_has_it(monkeypatch, capability, flags, wanted, tried):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(building, "_cpu_flags", lambda: set(flags.split()))
    assert native.fallbacks(native.instruction_set(wanted)) == tried


@pytest.mark.parametrize("instructions", ["avx512-zen", "avx2-vnni"])
def test_the_assembly_that_emulation_replaces_builds(instructions, tmp_path):
    source = tmp_path / "sum.c"
    source.write_text(
        f'#include "{building.FOLDER}/vector.h"\n'
        "ivec sum(ivec a, ivec b) { return add_pair_products(add_byte_products(a, a, b), a, b, 8); }\n"
        "#ifdef WINOGRAD\nivec other(ivec a, ivec b) { return add_products_of_sums(a, a, b, b, a); }\n#endif"
    )
    assert native.build_library(source, instructions).sum
