"""Layers with a running state, such as Gated DeltaNet, Mamba and short convolutions: a slot for each sequence."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from adapter_hub.core.steps import StateSlots
from adapter_hub.model.batch import Batch, Span, spans_of
from adapter_hub.model.device import upload
from adapter_hub.model.kernels.native.layer_kinds import chunk_table

State = tuple[Tensor, ...]  # the convolution's, then the recurrence's if there is one


@dataclass(frozen=True)
class Mixer:
    cache_argument: str
    like: State  # one sequence's; each [1, ...]


class _Cache:
    """What a mixer asks of transformers' cache, for one layer of some sequences side by side."""

    record_past = False

    def __init__(self, conv: Tensor, *recurrent: Tensor) -> None:
        self.conv_states, self.recurrent_states = [conv], list(recurrent)

    @property
    def layers(self) -> dict[int, "_Cache"]:
        return defaultdict(lambda: self)

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        return True  # zeros, for a sequence with no past

    def update_conv_state(self, new: Tensor, *_: Any, **__: Any) -> Tensor:
        joined = torch.cat([self.conv_states[0], new], -1)
        self.conv_states[0] = joined[..., new.shape[-1] :]
        return joined

    def update_recurrent_state(self, new: Tensor, *_: Any, **__: Any) -> Tensor:
        self.recurrent_states[0] = new.to(self.recurrent_states[0].dtype)
        return self.recurrent_states[0]


@dataclass(frozen=True)
class StateGroup:
    """Sequences with the same number of new tokens, which a mixer's own forward takes as one batch."""

    slots: Tensor  # [sequences]
    rows: Tensor  # [sequences, new]
    spans: list[Span]  # of those rows, flattened


@dataclass(frozen=True)
class StateStep:
    batch: Batch
    slots: list[int]  # for each chunk
    device: torch.device

    @cached_property
    def chunks(self) -> np.ndarray:
        return chunk_table(self.batch, self.slots)

    @cached_property
    def groups(self) -> list[StateGroup]:
        alike: dict[int, list[tuple[str | None, int, int]]] = defaultdict(list)
        for chunk, row, slot in zip(self.batch.chunks, self.batch.first_rows, self.slots, strict=True):
            alike[chunk.size].append((chunk.job.digest, row, slot))
        return [
            StateGroup(
                slots=upload([slot for _, _, slot in members], self.device),
                rows=upload([list(range(row, row + new)) for _, row, _ in members], self.device),
                spans=list(spans_of((digest, new) for digest, _, _ in members)),
            )
            for new, members in alike.items()
        ]


class RunningStates:
    def __init__(self, mixers: dict[nn.Module, Mixer], slots: int, device: torch.device) -> None:
        self._mixers, self._slots, self._device = mixers, slots, device
        self.of = {module: [one.new_empty(slots, *one.shape[1:]) for one in mixers[module].like] for module in mixers}
        self.stores = [store for own in self.of.values() for store in own]

    def begin(self, batch: Batch) -> StateStep:
        """Puts each sequence's state into the slot that this step updates. A probe, with no slots, has its key's."""
        moves = [
            chunk.state or StateSlots(chunk.key % self._slots if chunk.start else None, chunk.key % self._slots)
            for chunk in (batch.chunks if self.stores else ())
        ]
        if moved := [move for move in moves if move.source not in (None, move.target)]:
            sources, targets = upload(moved, self._device).T
            for store in self.stores:
                store.index_copy_(0, targets, store.index_select(0, sources))
        if fresh := [move.target for move in moves if move.source is None]:
            targets = upload(fresh, self._device)
            for store in self.stores:
                store.index_fill_(0, targets, 0)
        return StateStep(batch, [move.target for move in moves], self._device)

    def mix(self, module: nn.Module, forward: Callable[..., Tensor], x: Tensor, group: StateGroup) -> Tensor:
        """The mixer's own forward, which moves each sequence's state on.  x: [sequences, new, hidden]."""
        cache = _Cache(*(store.index_select(0, group.slots) for store in self.of[module]))
        y = forward(x, **{self._mixers[module].cache_argument: cache})
        for store, new in zip(self.of[module], (*cache.conv_states, *cache.recurrent_states), strict=True):
            store.index_copy_(0, group.slots, new.to(store.dtype))
        return y
