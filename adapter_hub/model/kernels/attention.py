"""Attention over the paged KV store, in torch."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from adapter_hub.core.steps import BLOCK, Chunk, blocks_for

_GATHERED_TOKENS = 1 << 16  # bounds the copy of keys that one call makes


def upload(values: object, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Copy to the device without waiting for the work queued there."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=True)


def slots_of(chunk: Chunk) -> np.ndarray:
    """Where each of the sequence's tokens, up to the chunk's last, lies in the store."""
    length = chunk.start + chunk.size
    return (np.array(chunk.blocks[: blocks_for(length)])[:, None] * BLOCK + np.arange(BLOCK)).ravel()[:length]


def pad_slots(slots: list[np.ndarray], width: int) -> np.ndarray:
    """Pads with a sequence's own first slot: masking a stranger's NaN would not keep it out."""
    table = np.empty((len(slots), width), dtype=np.int64)
    for row, own in zip(table, slots, strict=True):
        row[: len(own)], row[len(own) :] = own, own[0]
    return table


@dataclass
class Reading:
    """Sequences that attend in one call, each with the same number of new tokens."""

    rows: Tensor  # [sequences, new]: their rows in the flat batch
    slots: Tensor  # [sequences, width]
    visible: Tensor  # [sequences, 1, new, width]

    @classmethod
    def of(cls, rows: Tensor, slots: Tensor, positions: Tensor) -> "Reading":
        visible = torch.arange(slots.shape[1], device=slots.device) <= positions[rows][:, None, :, None]
        return cls(rows, slots, visible)


def plan_readings(chunks: list[Chunk], slots: list[np.ndarray], positions: Tensor) -> list[Reading]:
    """Decoding rows of like length go together, so that padding at most doubles the work."""
    groups: dict[tuple[int, int], list[tuple[int, np.ndarray]]] = defaultdict(list)
    row = 0
    for chunk, own in zip(chunks, slots, strict=True):
        groups[chunk.size, max(len(own), 256).bit_length()].append((row, own))
        row += chunk.size
    readings = []
    for (new, _), members in groups.items():
        width = max(len(own) for _, own in members)
        at_once = max(1, _GATHERED_TOKENS // width)
        for first in range(0, len(members), at_once):
            starts, owns = zip(*members[first : first + at_once], strict=True)
            rows = upload(np.array(starts)[:, None] + np.arange(new), positions.device)
            readings.append(Reading.of(rows, upload(pad_slots(list(owns), width), positions.device), positions))
    return readings


def attend(q: Tensor, keys: Tensor, values: Tensor, readings: list[Reading]) -> Tensor:
    """q: [rows, heads, dim].  keys, values: [slots, kv_heads, dim].  Returns [rows, heads * dim]."""
    out = torch.empty_like(q)
    kv_heads, group = keys.shape[1], q.shape[1] // keys.shape[1]
    for reading in readings:
        sequences, new = reading.rows.shape
        k, v = (store[reading.slots].transpose(1, 2) for store in (keys, values))
        if new == 1:  # heads that share keys stand in as query positions, so the keys are read once
            queries = q[reading.rows].view(sequences, kv_heads, group, -1)
            mixed = scaled_dot_product_attention(queries, k, v, reading.visible)
            out[reading.rows] = mixed.reshape(sequences, 1, *q.shape[1:])
        else:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
            mixed = scaled_dot_product_attention(q[reading.rows].transpose(1, 2), k, v, reading.visible)
            out[reading.rows] = mixed.transpose(1, 2)
    return out.flatten(1)
