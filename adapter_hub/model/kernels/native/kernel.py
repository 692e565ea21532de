"""Compiles decoder.c for this CPU on first use, and mirrors its structs."""

import ctypes as c
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import platformdirs
import torch
from blake3 import blake3

_FLAGS = ["-O3", "-ffp-contract=off", "-fopenmp", "-shared", "-fPIC", "-mavx2", "-mfma", "-mf16c"]
# Named instruction sets, never -march=native: a home folder can be shared between different CPUs.
_EXTRA_FLAGS = {"avx512": ["-mavx512f"], "avx2": []}
_RUNS_ON = {"AVX512": ("avx512", "avx2"), "AVX2": ("avx2",)}
INTEGER_PRODUCTS = "avx2"  # the instruction set that gains from them

F32, F16, BF16, Q4, I16 = range(5)
FORMATS = {torch.float32: F32, torch.float16: F16, torch.bfloat16: BF16}


class KernelUnavailable(Exception):
    pass


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(c.Structure):
    _fields_ = _fields(c.c_void_p, "data code") + _fields(c.c_int32, "format inputs outputs width integer")


class Lora(c.Structure):
    _fields_ = _fields(Matrix, "a b") + _fields(c.c_void_p, "bias gain") + _fields(c.c_float, "scale")


class Layer(c.Structure):
    _fields_ = (
        ("weights", Matrix * 7),
        ("biases", c.c_void_p * 7),
        *_fields(c.c_void_p, "attention_norm mlp_norm q_norm k_norm"),
    )


class Model(c.Structure):
    _fields_ = (
        _fields(c.c_void_p, "layers final_norm frequencies kv")
        + _fields(c.c_int32, "kv_format layer_count hidden inner heads kv_heads head_dim")
        + _fields(c.c_float, "epsilon rope_scale")
    )


def instruction_set(wanted: str) -> str:
    supported = _RUNS_ON.get(torch.backends.cpu.get_cpu_capability(), ()) if sys.platform == "linux" else ()
    if not supported:
        raise KernelUnavailable("it needs Linux on a CPU with AVX2")
    if wanted == "auto":
        return supported[0]
    if wanted not in supported:
        raise KernelUnavailable(f"this CPU does not have {wanted}")
    return wanted


def _compile(instructions: str) -> Path:
    folder = Path(__file__).parent
    flags = _FLAGS + _EXTRA_FLAGS[instructions]
    sources = b"".join(path.read_bytes() for path in sorted(folder.glob("*.[ch]")))
    name = f"decoder-{instructions}-{blake3(sources + repr(flags).encode()).hexdigest(8)}.so"
    library = platformdirs.user_cache_path("adapter-hub", ensure_exists=True) / name
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            built = Path(scratch, name)
            command = [os.environ.get("CC", "cc"), *flags, str(folder / "decoder.c"), "-o", str(built), "-lm"]
            result = subprocess.run(command, capture_output=True, text=True, timeout=300)
            if result.returncode:
                raise KernelUnavailable(f"{command[0]} failed: {result.stderr.strip()[-300:]}")
            built.replace(library)
    return library


@cache
def load_kernel(instructions: str) -> c.CDLL:
    try:
        kernel = c.CDLL(str(_compile(instructions)))
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KernelUnavailable(f"it could not be built ({error}); install gcc to get it") from error
    matrix, pointer = c.POINTER(Matrix), c.c_void_p
    kernel.hub_pack_dense.argtypes = [matrix, pointer, c.c_int]
    if instructions == INTEGER_PRODUCTS:
        kernel.hub_pack_i16.argtypes = [matrix, pointer]
    kernel.hub_pack_q4.argtypes = [matrix, pointer, pointer]
    kernel.hub_unpack.argtypes = [matrix, pointer]
    kernel.hub_multiply.argtypes = [matrix, pointer, c.c_long, pointer, c.c_int]
    kernel.hub_project.argtypes = [pointer, c.c_long, pointer, c.c_long, pointer, pointer, c.c_long, c.c_int]
    kernel.hub_forward.argtypes = [
        c.POINTER(Model),
        pointer,  # x
        pointer,  # chunks
        c.c_long,
        pointer,  # block tables
        pointer,  # adapter spans
        c.c_long,
        c.c_int,  # threads
    ]
    return kernel
