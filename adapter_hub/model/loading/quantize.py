"""bitsandbytes' NF4 quantization on a CPU, code for code, without its binary search for each weight."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
from torch import Tensor

_AT_ONCE = 1 << 17  # numbers; fifteen passes over them stay in a core's own cache


def _quantize_part(values: Tensor, bounds: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
    """values: [blocks, blocksize]. A code is the number of bounds below its value, and 15 for a NaN."""
    if values.dtype == torch.bfloat16:  # torch's own conversion would start a team of threads in each of ours
        scaled = np.left_shift(values.view(torch.uint16).numpy(), 16, dtype=np.uint32).view(np.float32)
    else:
        scaled = values.numpy().astype(np.float32)
    # As integers, magnitudes sort as they do as floats, and numpy finds their maximum sooner.
    scales[:] = (scaled.view(np.int32) & 0x7FFFFFFF).max(axis=1).view(np.float32)
    with np.errstate(all="ignore"):
        scaled *= (np.float32(1) / np.maximum(scales, np.float32(1e-38)))[:, None]
    levels, below = np.full(scaled.shape, 15, np.uint8), np.empty(scaled.shape, np.bool_)
    for bound in bounds:
        levels -= np.less_equal(scaled, bound, out=below).view(np.uint8)
    pairs = levels.view("<u2")
    codes[:] = pairs << 4 | pairs >> 8  # the earlier input in the high four bits


def quantize_nf4(weight: Tensor, blocksize: int, levels: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, [numbers / 2, 1], and a scale for each block. `weight` is whole blocks."""
    blocks, bounds = weight.detach().reshape(-1, blocksize), ((levels[:-1] + levels[1:]) / 2).numpy()
    codes = torch.empty(len(blocks), blocksize // 2, dtype=torch.uint8)
    scales = torch.empty(len(blocks), dtype=torch.float32)
    parts = zip(*(one.split(_AT_ONCE // blocksize) for one in (blocks, codes, scales)), strict=True)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(lambda part: _quantize_part(part[0], bounds, part[1].numpy(), part[2].numpy()), parts))
    return codes.view(-1, 1), scales


def bitsandbytes_own(weight: Tensor, blocksize: int, kind: str, storage: torch.dtype) -> tuple[Tensor, Tensor]:
    operator = torch.ops.bitsandbytes.quantize_4bit.default
    for_any_device = torch._C.DispatchKey.CompositeExplicitAutograd
    return operator._op_dk(for_any_device, weight, blocksize, kind, storage)


@cache
def speed_up_quantization() -> None:
    """For the rest of the process. bitsandbytes has no CPU kernel for this, and torch lets anyone give it one."""
    import bitsandbytes as bnb

    levels = bnb.functional.get_4bit_type("nf4", device="cpu")

    def quantize(weight: Tensor, blocksize: int, kind: str, storage: torch.dtype) -> tuple[Tensor, Tensor]:
        if kind != "nf4" or storage != torch.uint8 or weight.numel() % blocksize or not weight.numel():
            return bitsandbytes_own(weight, blocksize, kind, storage)
        return quantize_nf4(weight, blocksize, levels)

    torch.library.register_kernel("bitsandbytes::quantize_4bit", "cpu", quantize)
