"""x @ weight.T from bitsandbytes' NF4 codes and nested scales, as they were loaded."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from adapter_hub.model.kernels.triton.launch import Launcher, is_last_to_arrive, pointer_at, tile_size
from adapter_hub.model.kernels.triton.nf4_lookup import lookup_ptx
from adapter_hub.model.weights import Quantized, Weight

_BLOCK = tl.constexpr(64)  # inputs that share a scale
_NEST = tl.constexpr(256)  # scales that share a scale
_FIELDS = tl.constexpr(7)


@triton.jit
def _scales(entry: tl.tensor, blocks: tl.tensor, NESTED: tl.constexpr) -> tl.tensor:
    if NESTED:
        codes = tl.load(pointer_at(entry + 3, tl.uint8) + blocks).to(tl.int32)
        outer = tl.load(pointer_at(entry + 4, tl.float32) + blocks // _NEST)
        offset = tl.load(pointer_at(entry + 6, tl.float32))
        scales = tl.load(pointer_at(entry + 5, tl.float32) + codes) * outer + offset
    else:
        scales = tl.load(pointer_at(entry + 3, tl.float32) + blocks)
    return scales


@triton.jit(do_not_specialize=["rows", "splits"])
def _multiply(
    x: tl.tensor,
    y: tl.tensor,
    table: tl.tensor,
    levels: tl.tensor,
    partials: tl.tensor,  # [splits, rows, WIDTH]
    counters: tl.tensor,
    rows: int,
    splits: int,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    NESTED: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    LOOKUP: tl.constexpr,
) -> None:
    """One program: M rows, N outputs of one weight, and one run of the inputs."""
    part, split = tl.program_id(2) // splits, tl.program_id(2) % splits
    entry = table + part * _FIELDS
    outputs = tl.load(entry).to(tl.int32)
    if tl.program_id(1) * N >= outputs:
        return
    m = tl.program_id(0) * M + tl.arange(0, M)
    n = tl.program_id(1) * N + tl.arange(0, N)
    held = tl.minimum(n, outputs - 1)[:, None]  # past the edge, read the last row again
    codes = pointer_at(entry + 2, tl.uint8) + held * (INPUTS // 2)
    own_x = x + m[:, None].to(tl.int64) * INPUTS
    total = tl.full([N, M], 0.0, tl.float32)  # transposed: the weight is the wide operand
    turns = tl.cdiv(INPUTS // _BLOCK, splits)
    for block in range(split * turns, tl.minimum((split + 1) * turns, INPUTS // _BLOCK)):
        pairs = tl.load(codes + block * (_BLOCK // 2) + tl.arange(0, _BLOCK // 2))
        if LOOKUP is None:
            weight = tl.load(levels + tl.join(pairs >> 4, pairs & 15).to(tl.int32))
        else:
            first, second = tl.inline_asm_elementwise(
                LOOKUP, "=r,=r,=r,=r,r", [pairs], (x.dtype.element_ty, x.dtype.element_ty), is_pure=True, pack=4
            )
            weight = tl.join(first, second)
        inputs = tl.load(own_x + block * _BLOCK + tl.arange(0, _BLOCK), mask=(m < rows)[:, None], other=0.0)
        unscaled = tl.dot(weight.reshape(N, _BLOCK), tl.trans(inputs), input_precision="ieee")
        total += unscaled * _scales(entry, held * (INPUTS // _BLOCK) + block, NESTED)

    at = m[None, :].to(tl.int64) * WIDTH + (tl.load(entry + 1) + n)[:, None]
    mask = (m < rows)[None, :] & (n < outputs)[:, None]
    if splits > 1:
        tl.store(partials + split * rows * WIDTH + at, total, mask=mask)
        tile = (part * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
        if not is_last_to_arrive(counters + tile, splits):
            return
        total = tl.full([N, M], 0.0, tl.float32)
        for other in range(splits):
            total += tl.load(partials + other * rows * WIDTH + at, mask=mask, other=0.0, cache_modifier=".cg")
    tl.store(y + at, total, mask=mask)


def can_multiply(weights: Sequence[Weight]) -> bool:
    states = [weight.state for weight in weights if isinstance(weight, Quantized)]
    return (
        len(states) == len(weights)
        and len({state.nested for state in states}) == 1
        and all(state.quant_type == "nf4" and state.blocksize == _BLOCK.value for state in states)
        and all(state.shape[1] % _BLOCK.value == 0 for state in states)
        and all(state.state2.blocksize == _NEST.value for state in states if state.nested)
    )


def _parts(weight: Quantized, device: torch.device) -> list[Tensor]:
    """What a table row points at, after the weight's outputs and its first column in y."""
    state = weight.state
    if not state.nested:
        return [weight.codes, state.absmax.float()]
    floats = (state.state2.absmax, state.state2.code, state.offset)
    return [weight.codes, state.absmax, *(part.to(device, torch.float32, copy=True) for part in floats)]


class TritonProduct:
    """For weights that `can_multiply` accepts."""

    def __init__(self, launcher: Launcher, weights: Sequence[Quantized], dtype: torch.dtype) -> None:
        self._launcher = launcher
        self._sizes = [weight.shape[0] for weight in weights]
        self._nested = weights[0].state.nested
        self._levels = weights[0].state.code.to(launcher.device, dtype)
        self._lookup = lookup_ptx(dtype) if dtype.itemsize == 2 and launcher.device.type != "cpu" else None
        # A checkpoint's tensors may be mapped from its file at any address.
        self.tensors = [
            [part.clone() if part.data_ptr() % 16 else part for part in _parts(weight, launcher.device)]
            for weight in weights
        ]
        table = [
            [size, first, *(part.data_ptr() for part in parts), 0, 0, 0][: _FIELDS.value]
            for size, first, parts in zip(self._sizes, accumulate(self._sizes, initial=0), self.tensors, strict=False)
        ]
        self._table = torch.tensor(table).to(launcher.device)

    def __call__(self, x: Tensor) -> Tensor:
        launcher, tiling, (rows, inputs) = self._launcher, self._launcher.tiling, x.shape
        width = sum(self._sizes)
        y = x.new_empty(rows, width)
        m, n = min(tile_size(rows), tiling.product_rows), tiling.weight_rows
        programs = triton.cdiv(rows, m) * sum(triton.cdiv(size, n) for size in self._sizes)
        # Split the inputs to fill the card, while the partial sums stay small beside the weight.
        splits = max(1, min(8, 4 * tiling.processors // programs, inputs // (16 * max(m, 32))))
        launcher(
            _multiply,
            (triton.cdiv(rows, m), triton.cdiv(max(self._sizes), n), len(self._sizes) * splits),
            x=x,
            y=y,
            table=self._table,
            levels=self._levels,
            partials=launcher.scratch(splits * rows * width if splits > 1 else 1),
            counters=launcher.counters,
            rows=rows,
            splits=splits,
            INPUTS=inputs,
            WIDTH=width,
            NESTED=self._nested,
            M=m,
            N=n,
            LOOKUP=self._lookup,
            num_warps=8 if m > 32 else 4,  # or the sums spill from the registers
            num_stages=2 * tiling.stages - 1,
        )
        return y
