"""Loads decoder.c, and mirrors its structs."""

import ctypes as c
from functools import cache

import torch

from adapter_hub.model.kernels.native.building import (
    FOLDER,
    KernelUnavailable,
    build_id,
    build_library,
    fallbacks,
    instruction_set,
)

__all__ = ["KernelUnavailable", "build_id", "build_library", "fallbacks", "instruction_set", "load_kernel"]

F32, F16, BF16, Q4, I16, Q4_0, Q5_0, Q8_0, Q4_K, Q6_K, U4, U4_32, F8 = range(13)
FORMATS = {torch.float32: F32, torch.float16: F16, torch.bfloat16: BF16}


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(c.Structure):
    _fields_ = (
        _fields(c.c_void_p, "data code")
        + _fields(c.c_int32, "format inputs outputs width integer")
        + _fields(c.c_void_p, "order")
    )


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


@cache
def load_kernel(instructions: str) -> c.CDLL:
    return with_signatures(build_library(FOLDER / "decoder.c", instructions))


def with_signatures(kernel: c.CDLL) -> c.CDLL:
    matrix, pointer = c.POINTER(Matrix), c.c_void_p
    kernel.hub_bytes.argtypes, kernel.hub_bytes.restype = [matrix], c.c_long
    kernel.hub_pack_dense.argtypes = kernel.hub_pack_i16.argtypes = [matrix, pointer, c.c_int]
    kernel.hub_pack_blocks.argtypes = [matrix, pointer, c.c_long, c.c_int]
    kernel.hub_sketch_bytes.argtypes, kernel.hub_sketch_bytes.restype = [matrix], c.c_long
    kernel.hub_pack_sketch.argtypes = [matrix, pointer, pointer, c.c_int, c.c_int]
    kernel.hub_shortlist.argtypes = [matrix, pointer, pointer, c.c_long, c.c_long, pointer, c.c_int]
    kernel.hub_look_up.argtypes = [matrix, pointer, c.c_long, pointer]
    kernel.hub_pack_q4.argtypes = kernel.hub_pack_f8.argtypes = [matrix, pointer, pointer]
    kernel.hub_unpack.argtypes = [matrix, pointer]
    kernel.hub_multiply.argtypes = [matrix, pointer, c.c_long, pointer, c.c_int]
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
