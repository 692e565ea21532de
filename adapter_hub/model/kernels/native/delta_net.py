"""Qwen3.5's Gated DeltaNet on a flat batch, in C."""

import ctypes as c
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adapter_hub.model.kernels.native.layer_kinds import WIDTH
from adapter_hub.model.kernels.native.recording import Kernel

_FAMILIES = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")


class _DeltaNet(c.Structure):
    _fields_ = (
        *((name, c.c_void_p) for name in ("taps", "rate", "shift", "gain")),
        *((name, c.c_int64) for name in ("width", "key_heads", "heads", "key_dim", "dim")),
        ("epsilon", c.c_float),
    )


def is_delta_net(module: Any, state: tuple[Tensor, ...]) -> bool:
    return (
        type(module).__name__ in _FAMILIES
        and module.activation == "silu"
        and module.conv1d.bias is None
        and module.head_k_dim % WIDTH == module.head_v_dim % WIDTH == 0
        and all(part.dtype == torch.float32 for part in state)
    )


class NativeDeltaNet:
    """It lays the convolution's state out in its own way."""

    def __init__(self, library: c.CDLL, module: Any) -> None:
        self._run, self._module = Kernel(library, "hub_delta_net"), module
        parts = (module.conv1d.weight[:, 0].T, -module.A_log.float().exp(), module.dt_bias, module.norm.weight)
        self._held = [part.detach().float().contiguous() for part in parts]
        sizes = (len(parts[0]), module.num_k_heads, module.num_v_heads, module.head_k_dim, module.head_v_dim)
        self._struct = _DeltaNet(*(part.data_ptr() for part in self._held), *sizes, module.norm.variance_epsilon)

    def __call__(self, x: Tensor, stores: list[Tensor], chunks: np.ndarray) -> Tensor:
        """x: [1, rows, hidden]. `chunks` is a `chunk_table` of slots in `stores`."""
        module = self._module
        inputs = (module.in_proj_qkv, module.in_proj_a, module.in_proj_b, module.in_proj_z)
        projected = [project(x).float().contiguous() for project in inputs]
        self._run(c.addressof(self._struct), *(store.data_ptr() for store in stores), chunks.ctypes.data, *projected)
        return module.out_proj(projected[-1])
