"""A projection's weight, dense, 4-bit or in a GGUF file's blocks, apart from the module that it was loaded into."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from adapter_hub.model.ggml import Blocks, BlockTensor

if TYPE_CHECKING:
    import bitsandbytes as bnb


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
        import bitsandbytes as bnb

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


Weight = Tensor | Quantized | Blocks  # [outputs, inputs]


def is_plain_linear(module: nn.Module) -> bool:
    """Any other, such as BitNet's, does more than multiply. By name, since Unsloth replaces classes."""
    return isinstance(module, nn.Linear) and type(module).__name__ in ("Linear", "Linear4bit")


def weight_of(module: nn.Module) -> Weight:
    weight = module.get_parameter("weight")
    if isinstance(weight, BlockTensor) and weight.blocks:
        return weight.blocks
    state = getattr(weight, "quant_state", None)
    return weight.data if state is None else Quantized(weight.data.view(torch.uint8).view(-1, 1), state)


def dense(weight: Weight) -> Tensor:
    """A packed weight in float32. A dense one is not copied, whatever its type."""
    if isinstance(weight, Blocks):
        return weight.decoded(torch.float32)
    if isinstance(weight, Quantized):
        import bitsandbytes as bnb

        return bnb.functional.dequantize_4bit(weight.codes, weight.expanded_state(torch.float32))
    return weight


def rows_at_once(weight: Tensor) -> int:
    """How much of a weight to take to float32 at a time. All of a 7B model's head is 2.2 GB."""
    return max(1, (1 << 24) // weight.shape[1])
