"""The native kernel for any instruction set: as it is served where this CPU has the set, and otherwise emulated."""

import ctypes
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest

from adapter_hub.model.kernels.native import building
from adapter_hub.model.kernels.native.kernel import KernelUnavailable, instruction_set, load_kernel, with_signatures
from tests.support.arm import MACHINES, arm_machine

# With few rows a VNNI kernel takes the plain instructions, so this covers AVX-512 without VNNI too.
X86_SETS = ["avx2", "avx2-vnni", "avx512-vnni", "avx512-zen"]
INSTRUCTION_SETS = [*X86_SETS, *MACHINES]


def _runs_here(instructions):
    try:
        fastest = instruction_set(instructions.partition("-")[0])
        return instructions in ("avx2", fastest) or {instructions, fastest} == {"avx512-vnni", "avx512-zen"}
    except KernelUnavailable:
        return False


@cache
def kernel_for(instructions):
    if _runs_here(instructions):
        return load_kernel(instructions)
    if instructions in MACHINES:
        with arm_machine(instructions):
            return load_kernel(instructions)
    if not Path("/usr/include/simde").exists() and not os.environ.get("CI"):
        pytest.skip(f"emulating {instructions} needs libsimde-dev")
    flags = [*building.FLAGS, *building.EXTRA_FLAGS["avx2"], *building.thread_flags()]
    flags += ["-Og", "-Wno-psabi", "-include", str(Path(__file__).with_suffix(".h"))]
    flags += ["-DEMULATE_AVX512"] * instructions.startswith("avx512") + ["-DWINOGRAD"] * instructions.endswith("zen")
    with tempfile.TemporaryDirectory() as scratch:
        library = Path(scratch, "emulated.so")
        subprocess.run(["cc", *flags, building.FOLDER / "decoder.c", "-o", library, "-lm"], check=True)
        return with_signatures(ctypes.CDLL(str(library)))
