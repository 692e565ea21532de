"""A projection's weight, dense or 4-bit, apart from the module that it was loaded into."""

from collections.abc import Sequence
from dataclasses import dataclass

import bitsandbytes as bnb
import torch
from torch import Tensor, nn


@dataclass
class Quantized:
    codes: Tensor  # [outputs * inputs / 2, 1] uint8
    scales: Tensor  # [outputs * inputs / block] float32
    code: Tensor  # [16]
    shape: tuple[int, int]
    block: int
    kind: str

    def state(self, dtype: torch.dtype) -> "bnb.functional.QuantState":
        return bnb.functional.QuantState(self.scales, torch.Size(self.shape), self.code, self.block, self.kind, dtype)


Weight = Tensor | Quantized  # [outputs, inputs]


def weight_of(module: nn.Module) -> Weight:
    weight = module.get_parameter("weight")
    state = getattr(weight, "quant_state", None)
    if state is None:
        return weight.data
    scales = state.absmax
    if state.nested:
        scales = bnb.functional.dequantize_blockwise(scales, state.state2) + state.offset
    codes = weight.data.view(torch.uint8).view(-1, 1)
    shape = (state.shape[0], state.shape[1])
    return Quantized(codes, scales.float().contiguous(), state.code, shape, state.blocksize, state.quant_type)


def dense(weight: Weight) -> Tensor:
    if isinstance(weight, Quantized):
        return bnb.functional.dequantize_4bit(weight.codes, weight.state(torch.float32))
    return weight.float()


def fuse(weights: Sequence[Weight], owners: Sequence[nn.Module]) -> Weight | None:
    """Stack weights by output, or return None where they are of different kinds.

    Each owner is pointed at its part of the result, so that the base is never held twice.
    """
    if len(weights) == 1:
        return weights[0]
    quantized = [weight for weight in weights if isinstance(weight, Quantized)]
    if quantized and (
        len(quantized) < len(weights)
        or len({(weight.block, weight.kind) for weight in quantized}) > 1
        or any(weight.shape[0] * weight.shape[1] % weight.block for weight in quantized)
    ):
        return None
    parts = [weight.codes if isinstance(weight, Quantized) else weight for weight in weights]
    stacked = torch.cat(parts)
    for weight, owner, view in zip(weights, owners, stacked.split([len(part) for part in parts]), strict=True):
        parameter = owner.get_parameter("weight")
        if isinstance(weight, Quantized):
            weight.codes = view
            parameter.data = view.flatten().view(parameter.dtype).view(parameter.shape)
        else:
            weight.set_(view)
            parameter.data = view
    if not quantized:
        return stacked
    first = quantized[0]
    shape = (sum(weight.shape[0] for weight in quantized), first.shape[1])
    scales = torch.cat([weight.scales for weight in quantized])
    return Quantized(stacked, scales, first.code, shape, first.block, first.kind)


class Linear:
    """x @ weight.T, without a module's per-call checks."""

    def __init__(self, weight: Weight, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._weight = weight
        self._repacked = False
        if not isinstance(weight, Quantized):
            return
        self._codes, self._state = weight.codes, weight.state(dtype)
        if has_vector_kernel(weight, dtype):
            # The repacked copy suits that kernel alone: dequantizing it would silently give other weights.
            self._codes, self._state = bnb.functional._convert_weight_packed_for_cpu(self._codes, self._state)
            self._repacked = True
            weight.codes = self._codes

    def __call__(self, x: Tensor) -> Tensor:
        if isinstance(self._weight, Quantized):
            return bnb.matmul_4bit(x, self._codes, self._state)
        return nn.functional.linear(x, self._weight)

    def dense(self) -> Tensor:
        if not self._repacked:
            return dense(self._weight)
        identity = torch.eye(self._weight.shape[1], dtype=self._dtype)
        return self(identity).T.float()


def has_vector_kernel(weight: Quantized, dtype: torch.dtype) -> bool:
    return (
        weight.codes.device.type == "cpu"
        and dtype == torch.bfloat16
        and weight.shape[0] % 32 == 0
        and weight.shape[1] % 64 == 0
        and bnb.functional.has_avx512bf16()
    )
