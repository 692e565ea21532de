"""bitsandbytes' NF4 quantization on a CPU, code for code, without its binary search for each weight."""

import ctypes as c
import logging
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from adapter_hub.model.kernels.native.building import KernelUnavailable, build_library, fallbacks, instruction_set

log = logging.getLogger(__name__)
_BLOCK = 64


def bitsandbytes_own(weight: Tensor, blocksize: int, kind: str, storage: torch.dtype) -> tuple[Tensor, Tensor]:
    operator = torch.ops.bitsandbytes.quantize_4bit.default
    for_any_device = torch._C.DispatchKey.CompositeExplicitAutograd
    return operator._op_dk(for_any_device, weight, blocksize, kind, storage)


@cache
def speed_up_quantization() -> None:
    """For the rest of the process. bitsandbytes has no CPU kernel for this, and torch lets anyone give it one."""
    import bitsandbytes as bnb

    try:
        plainest = fallbacks(instruction_set("auto"))[-1]
        kernel = build_library(Path(__file__).with_suffix(".c"), plainest).hub_quantize
    except KernelUnavailable as reason:
        return log.info("Quantizing without the faster CPU kernel: %s.", reason)
    kernel.argtypes = [c.c_void_p, c.c_int, c.c_long, c.c_void_p, c.c_void_p, c.c_void_p, c.c_int]
    levels = bnb.functional.get_4bit_type("nf4", device="cpu")
    bounds = (levels[:-1] + levels[1:]) / 2

    def quantize(weight: Tensor, blocksize: int, kind: str, storage: torch.dtype) -> tuple[Tensor, Tensor]:
        """The codes, [numbers / 2, 1], and a scale for each block."""
        if (blocksize, kind, storage) != (_BLOCK, "nf4", torch.uint8) or weight.numel() % _BLOCK:
            return bitsandbytes_own(weight, blocksize, kind, storage)
        is_bfloat16, blocks = weight.dtype == torch.bfloat16, weight.numel() // _BLOCK
        values = (weight if is_bfloat16 else weight.float()).contiguous()
        codes = values.new_empty(blocks * _BLOCK // 2, 1, dtype=torch.uint8)
        scales = values.new_empty(blocks, dtype=torch.float32)
        addresses = (one.data_ptr() for one in (bounds, codes, scales))
        kernel(values.data_ptr(), is_bfloat16, blocks, *addresses, torch.get_num_threads())
        return codes, scales

    torch.library.register_kernel("bitsandbytes::quantize_4bit", "cpu", quantize)
