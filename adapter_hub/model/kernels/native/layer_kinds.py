"""The generic runner's layers in C, on float32 tensors: attention, RoPE and RMS norms."""

import ctypes as c
from array import array
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adapter_hub.model.batch import Batch
from adapter_hub.model.kernels.interface import AttentionOptions
from adapter_hub.model.kernels.native.kernel import build_library
from adapter_hub.model.kernels.native.recording import Kernel

WIDTH = 16  # heads and norms must be multiples of this wide
Rotate = Callable[..., tuple[Tensor, Tensor]]  # takes q and k as [1, heads, rows, dim], then the cosines and the sines


class _Attention(c.Structure):
    _fields_ = (
        ("sinks", c.c_void_p),
        *((name, c.c_int64) for name in ("half", "heads", "kv_heads", "dim", "window")),
        *((name, c.c_float) for name in ("scale", "cap")),
    )


@cache
def load_layer_kinds(instructions: str) -> c.CDLL:
    return build_library(Path(__file__).with_name("layer_kinds.c"), instructions)


def chunk_table(batch: Batch, places: Iterable[int]) -> np.ndarray:
    """The kernel's `Chunks`."""
    table = [len(batch.chunks)]
    for chunk, row, place in zip(batch.chunks, batch.first_rows, places, strict=True):
        table += (row, chunk.size, chunk.start, place)
    return np.array(table, np.int64)


def _heads(parts: Iterable[Tensor]) -> list[int | Tensor]:
    """The kernel's `Heads` for each."""
    return [field for x in parts for field in (x, x.stride(1), x.stride(2))]


def _is_plain(x: Tensor) -> bool:
    return x.dtype is torch.float32 and x.stride(-1) == 1


class _Tables:
    def __init__(self, batch: Batch) -> None:
        blocks, offsets = batch.block_tables
        self._arrays = (chunk_table(batch, offsets), blocks, batch.last_visible)
        self._struct = array("q", [part.ctypes.data for part in self._arrays])
        self.address, _ = self._struct.buffer_info()


class NativeAttention:
    """One layer's. It lays the store out in its own way."""

    plan = _Tables

    def __init__(
        self, library: c.CDLL, heads: int, kv_heads: int, dim: int, options: AttentionOptions, storage: torch.dtype
    ) -> None:
        self._attend, self._heads, self._dim = Kernel(library, "hub_attend"), heads, dim
        self._sinks = None if options.sinks is None else options.sinks.detach().float().contiguous()
        self._struct = _Attention(
            sinks=None if self._sinks is None else self._sinks.data_ptr(),
            half=storage == torch.float16,
            heads=heads,
            kv_heads=kv_heads,
            dim=dim,
            window=options.window or 0,
            scale=options.scale,
            cap=options.soft_cap or 0,
        )

    def __call__(self, store: Tensor, tables: _Tables, *qkv: Tensor) -> Tensor:
        parts = [x if _is_plain(x) else x.float().contiguous() for x in qkv]
        no_keys = [0] * 3 * (3 - len(parts))
        out = parts[0].new_empty((1, parts[0].shape[2], self._heads, self._dim))
        self._attend(c.addressof(self._struct), store.data_ptr(), tables.address, out, *_heads(parts), *no_keys)
        return out


class NativeNorm:
    """x / sqrt(mean(x ** 2) + epsilon) * gain"""

    def __init__(self, library: c.CDLL, gain: Tensor | None, epsilon: float) -> None:
        self._norm, self._epsilon = Kernel(library, "hub_rms_norm"), c.c_float(epsilon)
        self._gain = 0 if gain is None else gain.float().contiguous()
        self._size = None if gain is None else len(gain)

    def __call__(self, x: Tensor) -> Tensor:
        x = (x if x.dtype is torch.float32 else x.float()).contiguous()
        y, size = torch.empty_like(x), self._size or x.shape[-1]
        self._norm(x, self._gain, c.addressof(self._epsilon), y, x.numel() // size, size)
        return y


def native_rope(library: c.CDLL, own: Rotate) -> Rotate:
    """In place. Arguments of any other form go to the model's `own` function."""
    kernel = Kernel(library, "hub_rotate")

    def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *more: Any, **named: Any) -> tuple[Tensor, Tensor]:
        (_, heads, rows, dim), width = q.shape, cos.shape[-1]
        is_usual = not more and not named and cos.shape == sin.shape == (1, rows, width) and width <= dim
        if not (is_usual and all(map(_is_plain, (q, k, cos, sin))) and cos.is_contiguous() and sin.is_contiguous()):
            return own(q, k, cos, sin, *more, **named)
        kernel(*_heads((q, k)), heads, k.shape[1], rows, cos, sin, width)
        return q, k

    return rotate
