"""The base's products, through bitsandbytes or torch."""

from collections.abc import Sequence

import bitsandbytes as bnb
import torch
from torch import Tensor

from adapter_hub.model.ggml import Blocks
from adapter_hub.model.weights import Quantized, Weight, dense


class Linear:
    """x @ weight.T, without a module's per-call checks."""

    def __init__(self, weight: Weight, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self.repacked = isinstance(weight, Quantized) and has_vector_kernel(weight, dtype)
        if isinstance(weight, Quantized) and weight.codes.is_cpu:
            # A GPU reads nested scales as they are. A CPU would expand them again for each call.
            weight = Quantized(weight.codes, weight.expanded_state(dtype))
            if self.repacked:
                weight = Quantized(*bnb.functional._convert_weight_packed_for_cpu(weight.codes, weight.state))
        self.weight = weight

    def __call__(self, x: Tensor) -> Tensor:
        if isinstance(self.weight, Quantized):
            return bnb.matmul_4bit(x, self.weight.codes, self.weight.state)
        if isinstance(self.weight, Blocks):
            return self.weight.multiply(x)
        return torch.nn.functional.linear(x, self.weight)

    def dense(self) -> Tensor:
        if not self.repacked:
            return dense(self.weight)
        # Dequantizing the repacked copy would silently give other weights.
        return self(torch.eye(self.weight.shape[1], dtype=self._dtype)).T.float()


def has_vector_kernel(weight: Quantized, dtype: torch.dtype) -> bool:
    return (
        weight.codes.is_cpu
        and dtype == torch.bfloat16
        and weight.shape[0] % 32 == 0
        and weight.shape[1] % 64 == 0
        and bnb.functional.has_avx512bf16()
    )


class TorchProduct:
    def __init__(self, linears: Sequence[Linear]) -> None:
        self._linears = linears

    def __call__(self, x: Tensor) -> Tensor:
        products = [linear(x) for linear in self._linears]
        return products[0] if len(products) == 1 else torch.cat(products, dim=1)
