"""The CPU kernel on ARM, under emulation: whole engines against PEFT and against the x86 kernel.

Its matmuls, its step and its shortlist are tested beside x86's, wherever `INSTRUCTION_SETS` is a parameter.
"""

import ctypes
import dataclasses
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

from adapter_hub.model.kernels.native import building
from adapter_hub.model.kernels.native.base import NativeBase
from adapter_hub.model.loading import quantize
from tests.model.test_generic import adapters_of, reference
from tests.model.test_integer_matmuls import INPUTS, KINDS, matmul, packed_as
from tests.model.variants import job_for, largest_error, prompt_of
from tests.support.arm import MACHINES, arm_machine
from tests.support.emulation import kernel_for
from tests.support.engines import needs_kernel, real_engine, run_all, run_together

pytestmark = [*needs_kernel("avx2"), pytest.mark.slow]


@pytest.mark.parametrize(
    ("instructions", "architecture", "runner", "options", "tolerance"),
    [
        ("neon-dotprod", "qwen3", "packed", {"quant": "nf4", "dtype": "auto"}, 0.02),
        ("neon", "qwen2", "packed", {"quant": "nf4"}, 1e-3),
        ("neon-dotprod", "gemma2", "generic", {}, 1e-3),
        ("neon", "qwen3_5", "generic", {"quant": "nf4", "dtype": "auto"}, 0.02),
    ],
)
def test_a_mixed_batch_equals_peft_and_the_x86_kernel(
    bases, tmp_path, monkeypatch, caplog, instructions, architecture, runner, options, tolerance
):
    base = bases(architecture)
    folders = [*adapters_of(base, tmp_path), None]
    scored = [job_for(folder, prompt_of(length)) for folder, length in zip(folders, (37, 1, 17), strict=True)]
    greedy = dataclasses.replace(scored[0], top_logprobs=None, score_from=None)  # which takes the shortlist
    with real_engine(base, cpu_kernel="avx2", runner=runner, **options) as engine:
        on_x86 = run_all(engine, scored)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with arm_machine(instructions), real_engine(base, **options) as engine:
        assert engine.info.runner.startswith(f"{runner} ({instructions} kernel") and "FAILED" not in caplog.text
        on_arm = run_together(engine, scored)
        assert run_all(engine, [greedy])[0].ids == on_arm[0].ids
    for folder, job, arm, x86 in zip(folders, scored, on_arm, on_x86, strict=True):
        assert largest_error(reference(base, folder, options.get("quant", "none")), job, arm) < tolerance
        assert arm.ids == x86.ids and arm.logprobs == pytest.approx(x86.logprobs, abs=tolerance / 2)


@pytest.mark.parametrize("instructions", MACHINES)
@pytest.mark.parametrize("kind", KINDS)
def test_each_format_gives_the_x86_kernels_bits(instructions, kind):
    """The inputs are small whole numbers, so that no sum of magnitudes depends on the number of lanes."""
    results = []
    for kernel in (kernel_for("avx2"), kernel_for(instructions)):
        torch.manual_seed(0)
        packed, _ = packed_as(kernel, kind, torch.randint(-99, 99, (72, INPUTS)) / 64)
        x = torch.randint(-99, 99, (9, INPUTS)).float()
        results.append([matmul(kernel, packed, x[:rows], integer) for rows in (1, 9) for integer in (True, False)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("instructions", MACHINES)
def test_quantizing_gives_bitsandbytes_codes(instructions):
    weight = torch.randn(300, 64, generator=torch.Generator().manual_seed(0))
    weight[1], weight[2], weight[3, 0], weight[4, 0] = 0, 1e-39, torch.inf, torch.nan
    with arm_machine(instructions), mock.patch.object(torch.library, "register_kernel") as register:
        quantize.speed_up_quantization.__wrapped__()
    on_arm = register.call_args.args[2]
    for one in (weight, weight.bfloat16()):
        arguments = one, 64, "nf4", torch.uint8
        wanted = quantize.bitsandbytes_own(*arguments)
        torch.testing.assert_close(on_arm(*arguments), wanted, rtol=0, atol=0, equal_nan=True)


def test_a_wrong_arm_kernel_is_given_up_loudly(base, monkeypatch, caplog):
    """As if a compiler had got `sdot` wrong, which only the greedy shortlist uses, and then a plain matmul too."""
    head, shortlist = NativeBase.head, NativeBase.shortlist

    def wrong_on(name, right):
        return lambda self, *more: right(self, *more).roll(int(self.kernel is kernel_for(name)), 1)

    monkeypatch.setattr(NativeBase, "shortlist", wrong_on("neon-dotprod", shortlist))
    monkeypatch.setattr(NativeBase, "head", wrong_on("neon", head))
    kernel_for("neon")
    with arm_machine("neon-dotprod"), real_engine(base) as engine:
        assert engine.info.runner == "packed (torch)"
    assert "Not serving with the neon-dotprod kernel, which FAILED the self-check: its shortlist" in caplog.text
    assert "Not serving with the neon kernel, which FAILED the self-check: reading a mixed batch" in caplog.text


@pytest.mark.parametrize(
    ("system", "features", "tried"),
    [
        (("linux", "aarch64"), "fp asimd atomics asimdrdm asimddp", ["neon-dotprod", "neon"]),
        (("linux", "aarch64"), "fp asimd evtstrm crc32 cpuid", ["neon"]),
        (("darwin", "arm64"), "", ["neon-dotprod", "neon"]),
    ],
)
def test_sdot_is_used_only_where_the_cpu_has_it(monkeypatch, system, features, tried):
    cpuinfo = f"processor\t: 0\nBogoMIPS\t: 243.75\nFeatures\t: {features}\n"
    monkeypatch.setattr(building, "_system", lambda: system)
    monkeypatch.setattr(building, "_compiler_takes", lambda flags: True)
    monkeypatch.setattr(building, "open", mock.mock_open(read_data=cpuinfo), raising=False)
    assert building.fallbacks(building.instruction_set("auto")) == building.fallbacks(tried[0]) == tried
    with pytest.raises(building.KernelUnavailable, match="does not have avx2, only neon"):
        building.instruction_set("avx2")


@pytest.mark.parametrize("compiler", ["false", "no-such-compiler"])
def test_a_mac_without_a_compiler_is_told_how_to_get_one(monkeypatch, tmp_path, compiler):
    monkeypatch.setattr(building, "_system", lambda: ("darwin", "arm64"))
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(building.KernelUnavailable, match="xcode-select --install"):
        building.build_library(building.FOLDER / "decoder.c", "neon")


def test_without_openmp_callers_share_a_pool_whose_threads_all_work(monkeypatch):
    monkeypatch.setattr(building, "thread_flags", lambda: ["-pthread"])
    library = building.build_library(Path(__file__).with_name("team_check.c"), "avx2")
    library.wrong_sums.argtypes = [ctypes.c_int, ctypes.c_int]
    assert [library.threads_that_meet(threads) for threads in (1, 2, 5, 3)] == [1, 2, 5, 3]
    with ThreadPoolExecutor() as callers:
        assert list(callers.map(library.wrong_sums, (2, 3, 8), [2000] * 3)) == [0, 0, 0]
