"""Attention over a gathered copy of the paged KV store."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from adapter_hub.model.batch import Batch
from adapter_hub.model.kernels.interface import AttentionOptions, LayerKV, Upload

_GATHERED_TOKENS = 1 << 16  # bounds the copy of keys that one call makes
# Not cuDNN, which plans again for each new length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class AttentionGroup:
    """Sequences that attend in one call, each with the same number of new tokens."""

    rows: Tensor  # [sequences, new]: their rows in the flat batch
    slots: Tensor  # [sequences, width]
    positions: Tensor  # [sequences, 1, new, 1], counted from the first slot
    visible: Tensor  # [sequences, 1, new, width]
    is_causal: bool  # `visible` is a plain triangle


class TorchAttention:
    def plan(self, batch: Batch, upload: Upload) -> list[AttentionGroup]:
        """Decoding rows of like length go together, so that padding at most doubles the work."""
        alike: dict[tuple[int, int], list[tuple[int, int, int, int]]] = defaultdict(list)
        for chunk, row, table in zip(batch.chunks, batch.first_rows, batch.block_tables[1], strict=True):
            first = max(0, chunk.start - batch.window + 1) if batch.window else 0
            length = chunk.start + chunk.size - first
            alike[chunk.size, max(length, 256).bit_length()].append((row, table, first, length))
        groups = []
        for (new, _), members in alike.items():
            at_once = max(1, _GATHERED_TOKENS // max(length for *_, length in members))
            for first in range(0, len(members), at_once):
                groups.append(_group(batch, members[first : first + at_once], new, upload))
        return groups

    def __call__(self, q: Tensor, kv: LayerKV, metadata: list[AttentionGroup], options: AttentionOptions) -> Tensor:
        out = torch.empty_like(q)
        with sdpa_kernel(_BACKENDS):
            for group in metadata:
                k, v = (store[group.slots].transpose(1, 2) for store in kv)
                out[group.rows] = _attend(q[group.rows].transpose(1, 2), k, v, group, options).transpose(1, 2)
        return out.flatten(1)


def _group(batch: Batch, members: list[tuple[int, int, int, int]], new: int, upload: Upload) -> AttentionGroup:
    first_rows, tables, firsts, lengths = np.array(members).T[..., None]
    rows = first_rows + np.arange(new)
    # Padding repeats a sequence's own last slot: masking a stranger's NaN would not keep it out.
    slots = upload(batch.slots_at(tables, firsts + np.minimum(np.arange(lengths.max()), lengths - 1)))
    positions = upload(batch.positions[rows] - firsts)[:, None, :, None]
    last = positions if batch.is_causal else upload(batch.last_visible[rows] - firsts)[:, None, :, None]
    visible = torch.arange(slots.shape[1], device=slots.device) <= last
    return AttentionGroup(upload(rows), slots, positions, visible, batch.is_causal and lengths.min() == lengths.max())


def _attend(q: Tensor, k: Tensor, v: Tensor, group: AttentionGroup, options: AttentionOptions) -> Tensor:
    """q: [sequences, heads, new, dim].  k, v: [sequences, kv_heads, width, dim]."""
    sequences, heads, new, dim = q.shape
    _, kv_heads, width, _ = k.shape
    visible, is_causal = group.visible, group.is_causal
    if options.window and options.window < width:
        is_causal = False
        visible = visible & (torch.arange(width, device=q.device) > group.positions - options.window)
    is_plain = options.soft_cap is None and options.sinks is None
    if is_plain and new == 1:  # heads that share keys stand in as positions, so keys are read once
        queries, mask = q.reshape(sequences, kv_heads, -1, dim), None if is_causal else visible
        return scaled_dot_product_attention(queries, k, v, mask, scale=options.scale).reshape(q.shape)
    k, v = (part.repeat_interleave(heads // kv_heads, 1) for part in (k, v))
    if is_plain:  # a mask of booleans rules out flash attention
        mask = causal_lower_right(new, width) if is_causal and q.is_cuda else visible
        return scaled_dot_product_attention(q, k, v, mask, scale=options.scale)
    scores = q.float() @ k.float().transpose(2, 3) * options.scale
    if options.soft_cap:
        scores = (scores / options.soft_cap).tanh() * options.soft_cap
    scores = scores.masked_fill(~visible, -torch.inf)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks.float()[:, None, None].expand(sequences, -1, new, 1)], 3)
    return scores.softmax(3)[..., :width].to(v.dtype) @ v
