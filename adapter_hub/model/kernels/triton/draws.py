"""Temperature, top-k, top-p, min-p and the draw in one launch, with no sort."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from adapter_hub.model.device import upload
from adapter_hub.model.kernels.triton.launch import Launcher, tile_size

_AT_ONCE = 8192


@triton.jit
def _read(row: tl.tensor, first: tl.tensor, vocab: tl.tensor, N: tl.constexpr) -> tl.tensor:
    at = first + tl.arange(0, N)
    return tl.load(row + at, mask=at < vocab, other=-float("inf"))


@triton.jit
def _mass(
    row: tl.tensor, vocab: tl.tensor, floor: tl.tensor, peak: tl.tensor, heat: tl.tensor, N: tl.constexpr
) -> tl.tensor:
    total = tl.full([N], 0.0, tl.float32)
    for first in range(0, vocab, N):
        logits = _read(row, first, vocab, N)
        total += tl.where(logits >= floor, tl.exp((logits - peak) / heat), 0.0)
    return tl.sum(total)


@triton.jit
def _least_kept(
    row: tl.tensor,
    vocab: tl.tensor,
    low: tl.tensor,
    peak: tl.tensor,
    heat: tl.tensor,
    goal: tl.tensor,
    BY_COUNT: tl.constexpr,
    N: tl.constexpr,
) -> tl.tensor:
    """The least logit from `low` up that has less than `goal`, in tokens or in mass, above it.

    By bisection. Each bound moves to a logit that exists, so a sparse top ends it early.
    """
    high = peak
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where(middle < high, middle, low)
        measure = tl.full([N], 0.0, tl.float32)
        above = tl.full([N], float("inf"), tl.float32)
        below = tl.full([N], -float("inf"), tl.float32)
        for first in range(0, vocab, N):
            logits = _read(row, first, vocab, N)
            if BY_COUNT:
                measure += tl.where(logits > middle, 1.0, 0.0)
            else:
                measure += tl.where(logits > middle, tl.exp((logits - peak) / heat), 0.0)
            above = tl.where(logits > middle, tl.minimum(above, logits), above)
            below = tl.where(logits <= middle, tl.maximum(below, logits), below)
        if tl.sum(measure) < goal:
            high = tl.max(below)
        else:
            low = tl.min(above)
    return low


@triton.jit
def _draw(all_logits: tl.tensor, settings: tl.tensor, drawn: tl.tensor, vocab: int, N: tl.constexpr) -> None:
    row = all_logits + tl.program_id(0).to(tl.int64) * vocab
    own = settings + 6 * tl.program_id(0)
    temperature, heat, top_k = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    top_p, min_p, share = tl.load(own + 3), tl.load(own + 4), tl.load(own + 5)
    highest = tl.full([N], -float("inf"), tl.float32)
    lowest = tl.full([N], float("inf"), tl.float32)
    for first in range(0, vocab, N):
        logits = _read(row, first, vocab, N)
        highest = tl.where(logits > highest, logits, highest)
        lowest = tl.where(logits > -float("inf"), tl.minimum(lowest, logits), lowest)
    peak, floor = tl.max(highest), tl.min(lowest)
    chosen = tl.full([], 0, tl.int32)
    if tl.abs(peak) < float("inf"):  # any other row is reported, whatever it draws
        if top_k < vocab:
            floor = _least_kept(row, vocab, floor, peak, heat, top_k, True, N)
        if top_p < 1:
            goal = top_p * _mass(row, vocab, floor, peak, heat, N)
            floor = _least_kept(row, vocab, floor, peak, heat, goal, False, N)
        if min_p > 0:
            floor = tl.maximum(floor, peak + heat * tl.log(min_p))
        left = share * _mass(row, vocab, floor, peak, temperature, N)
        # The last token kept whose running sum starts below the target, so rounding cannot miss.
        for first in range(0, vocab, N):
            logits = _read(row, first, vocab, N)
            weights = tl.where(logits >= floor, tl.exp((logits - peak) / temperature), 0.0)
            begun = (weights > 0) & (tl.cumsum(weights, 0) - weights < left)
            chosen = tl.maximum(chosen, tl.max(tl.where(begun, first + tl.arange(0, N), 0)))
            left -= tl.sum(weights)
    tl.store(drawn + tl.program_id(0), chosen)


class TritonDraw:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def __call__(self, logits: Tensor, settings: np.ndarray) -> Tensor:
        drawn = self._launcher.scratch(len(logits), dtype=torch.long)
        self._launcher(
            _draw,
            (len(logits),),
            all_logits=logits.contiguous(),
            settings=upload(settings, logits.device, torch.float32),
            drawn=drawn,
            vocab=logits.shape[1],
            N=min(_AT_ONCE, tile_size(logits.shape[1])),
            num_warps=16,
            num_stages=1,
        )
        return drawn
