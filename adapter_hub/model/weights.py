"""A projection's weight, dense or 4-bit, apart from the module that it was loaded into."""

from dataclasses import dataclass

import bitsandbytes as bnb
import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Quantized:
    """As bitsandbytes holds it. The scales in `state` may be quantized in their turn (nested)."""

    codes: Tensor  # [outputs * inputs / 2, 1] uint8, the earlier input in the high four bits
    state: "bnb.functional.QuantState"

    @property
    def shape(self) -> tuple[int, int]:
        return self.state.shape[0], self.state.shape[1]

    def expanded_state(self, dtype: torch.dtype) -> "bnb.functional.QuantState":
        """With one float32 scale for each block, and dequantizing to `dtype`."""
        state, scales = self.state, self.state.absmax
        if state.nested:
            scales = bnb.functional.dequantize_blockwise(scales, state.state2) + state.offset
        return bnb.functional.QuantState(
            absmax=scales.float().contiguous(),
            shape=torch.Size(self.shape),
            code=state.code,
            blocksize=state.blocksize,
            quant_type=state.quant_type,
            dtype=dtype,
        )


Weight = Tensor | Quantized  # [outputs, inputs]


def is_plain_linear(module: nn.Module) -> bool:
    """Any other, such as BitNet's, does more than multiply. By name, since Unsloth replaces classes."""
    return isinstance(module, nn.Linear) and type(module).__name__ in ("Linear", "Linear4bit")


def weight_of(module: nn.Module) -> Weight:
    weight = module.get_parameter("weight")
    state = getattr(weight, "quant_state", None)
    return weight.data if state is None else Quantized(weight.data.view(torch.uint8).view(-1, 1), state)


def dense(weight: Weight) -> Tensor:
    """A 4-bit weight in float32. A dense one is not copied, whatever its type."""
    if isinstance(weight, Quantized):
        return bnb.functional.dequantize_4bit(weight.codes, weight.expanded_state(torch.float32))
    return weight


def rows_at_once(weight: Tensor) -> int:
    """How much of a weight to take to float32 at a time. All of a 7B model's head is 2.2 GB."""
    return max(1, (1 << 24) // weight.shape[1])
