"""Layers with a running state, such as Gated DeltaNet and short convolutions: one state for each sequence."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from adapter_hub.core.steps import Chunk
from adapter_hub.model.batch import Batch, Span, spans_of
from adapter_hub.model.device import upload

State = tuple[Tensor, ...]  # the convolution's, then the recurrence's if there is one; each [1, ...]


@dataclass(frozen=True)
class Mixer:
    cache_argument: str
    fresh: State  # zeros, which is what a sequence with no past has


class _Cache:
    """What a mixer asks of transformers' cache, for one layer of some sequences side by side."""

    record_past = False

    def __init__(self, states: list[State]) -> None:
        conv, *recurrent = (torch.cat(parts) for parts in zip(*states, strict=True))
        self.conv_states, self.recurrent_states = [conv], recurrent

    @property
    def layers(self) -> dict[int, "_Cache"]:
        return defaultdict(lambda: self)

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        return True

    def update_conv_state(self, new: Tensor, *_: Any, **__: Any) -> Tensor:
        joined = torch.cat([self.conv_states[0], new], -1)
        self.conv_states[0] = joined[..., new.shape[-1] :]
        return joined

    def update_recurrent_state(self, new: Tensor, *_: Any, **__: Any) -> Tensor:
        self.recurrent_states[0] = new.to(self.recurrent_states[0].dtype)
        return self.recurrent_states[0]

    def states(self) -> list[State]:
        """Copies, so that no sequence keeps another's memory alive."""
        parts = (whole.split(1) for whole in (*self.conv_states, *self.recurrent_states))
        return [tuple(part.clone() for part in own) for own in zip(*parts, strict=True)]


@dataclass(frozen=True)
class StateGroup:
    """Sequences with the same number of new tokens, which a mixer takes as one batch."""

    chunks: list[Chunk]
    rows: Tensor  # [sequences, new]
    spans: list[Span]  # of those rows, flattened


class RunningStates:
    def __init__(self, mixers: dict[nn.Module, Mixer], device: torch.device) -> None:
        self._mixers, self._device = mixers, device
        self._states: dict[int, dict[nn.Module, State]] = {}

    def release(self, key: int) -> None:
        self._states.pop(key, None)

    def plan(self, batch: Batch) -> list[StateGroup]:
        if not self._mixers:
            return []
        alike: dict[int, list[tuple[Chunk, int]]] = defaultdict(list)
        for chunk, row in zip(batch.chunks, batch.first_rows, strict=True):
            alike[chunk.size].append((chunk, row))
            if chunk.start == 0:
                self._states[chunk.key] = {module: mixer.fresh for module, mixer in self._mixers.items()}
        return [
            StateGroup(
                chunks=[chunk for chunk, _ in members],
                rows=upload([list(range(row, row + new)) for _, row in members], self._device),
                spans=list(spans_of((chunk.job.digest, new) for chunk, _ in members)),
            )
            for new, members in alike.items()
        ]

    def mix(self, module: nn.Module, forward: Callable[..., Tensor], x: Tensor, group: StateGroup) -> Tensor:
        """The mixer's own forward, which moves each sequence's state on.  x: [sequences, new, hidden]."""
        cache = _Cache([self._states[chunk.key][module] for chunk in group.chunks])
        y = forward(x, **{self._mixers[module].cache_argument: cache})
        for chunk, state in zip(group.chunks, cache.states(), strict=True):
            self._states[chunk.key][module] = state
        return y
