"""LoRA for many adapters and ranks, through each adapter's table of addresses.

    y = gain * (y + (x @ a.T) @ b + lora_bias) + bias

`shrink` computes x @ a.T. The rest is `adapted`, inside whichever kernel reads y next. A tile is up
to 16 rows of one adapter, so no row ever meets another adapter's numbers.
"""

import triton
import triton.language as tl

from adapter_hub.model.adapters.placed import TABLE_FIELDS
from adapter_hub.model.kernels.triton.launch import pointer_at

TILE_ROWS = tl.constexpr(16)
MOST_SPLITS = tl.constexpr(8)
MOST_PARTS = tl.constexpr(3)  # modules in one projection
_RANKS = tl.constexpr(16)  # at a time
_FIELDS = tl.constexpr(TABLE_FIELDS)


@triton.jit
def read_tile(tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows, which of them are real, how many are, and their adapter's table."""
    tile = tiles + 3 * tl.program_id(0)
    count = tl.load(tile + 1)
    offsets = tl.arange(0, TILE_ROWS)
    return tl.load(tile) + offsets, offsets < count, count, pointer_at(tile + 2, tl.int64)


@triton.jit(do_not_specialize=["first_module"])
def shrink(
    x: tl.tensor,
    shrunk: tl.tensor,  # [rows, MOST_PARTS, splits, rank_stride]: partial sums over the inputs
    tiles: tl.tensor,
    first_module: int,
    rank_stride: int,
    INPUTS: tl.constexpr,
    K: tl.constexpr,
) -> None:
    rows, live, count, table = read_tile(tiles)
    if count == 0:
        return
    part, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    entry = table + (first_module + part) * _FIELDS
    rank, a = tl.load(entry).to(tl.int32), pointer_at(entry + 1, x.dtype.element_ty)
    for first_rank in range(0, rank, _RANKS):
        ranks = first_rank + tl.arange(0, _RANKS)
        total = tl.full([TILE_ROWS, _RANKS], 0.0, tl.float32)
        for first in range(split * K, INPUTS, splits * K):
            k = tl.multiple_of(first, K) + tl.arange(0, K)
            own_x = tl.load(x + rows[:, None] * INPUTS + k, mask=live[:, None] & (k < INPUTS), other=0.0)
            own_a = tl.load(a + ranks[:, None] * INPUTS + k, mask=(ranks < rank)[:, None] & (k < INPUTS), other=0.0)
            total = tl.dot(own_x, tl.trans(own_a), total, input_precision="ieee")
        at = ((rows * MOST_PARTS + part) * splits + split)[:, None] * rank_stride + ranks
        tl.store(shrunk + at, total, mask=live[:, None])


@triton.jit
def adapted(
    y: tl.tensor,
    bias: tl.tensor,
    shrunk: tl.tensor,
    first_module: tl.tensor,
    splits: tl.tensor,
    rank_stride: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    table: tl.tensor,
    part: tl.tensor,
    first_column: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """[TILE_ROWS, columns] of one module's output, in float32.

    The module has `outputs` columns, which begin at `first_column` of y: [rows, WIDTH].
    """
    at = rows[:, None] * WIDTH + first_column + columns
    result = tl.load(y + at, mask=live[:, None] & inside, other=0.0).to(tl.float32)
    entry = table + (first_module + part) * _FIELDS
    rank = tl.load(entry).to(tl.int32)
    if rank > 0:
        b = pointer_at(entry + 2, y.dtype.element_ty)
        split = tl.arange(0, MOST_SPLITS)[:, None]
        partials = ((rows * MOST_PARTS + part)[:, None, None] * splits + split) * rank_stride
        for first_rank in range(0, rank, _RANKS):
            ranks = first_rank + tl.arange(0, _RANKS)
            low = tl.load(shrunk + partials + ranks, mask=live[:, None, None] & (split < splits), other=0.0)
            own_b = tl.load(b + ranks[:, None] * outputs + columns, mask=(ranks < rank)[:, None] & inside, other=0.0)
            result = tl.dot(tl.sum(low, 1).to(own_b.dtype), own_b, result, input_precision="ieee")
        if tl.load(entry + 3) != 0:
            result += tl.load(pointer_at(entry + 3, tl.float32) + columns, mask=inside, other=0.0)
        if tl.load(entry + 4) != 0:
            result *= tl.load(pointer_at(entry + 4, tl.float32) + columns, mask=inside, other=0.0)
    if bias is not None:
        result += tl.load(bias + first_column + columns, mask=inside, other=0.0).to(tl.float32)
    return result
