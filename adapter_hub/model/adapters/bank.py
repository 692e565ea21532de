"""One grouped LoRA product for all the adapters in a step."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from adapter_hub.model.adapters.lora import Lora
from adapter_hub.model.architecture import PROJECTIONS, Architecture, projection_index

GROUPS = (range(0, 3), range(3, 4), range(4, 6), range(6, 7))  # projections that read the same input


@dataclass
class StackedAdapter:
    """Each projection's matrices for all layers, padded with zeros to one rank."""

    rank: int
    a: dict[int, Tensor] = field(default_factory=dict)  # [layers, rank, in]
    b: dict[int, Tensor] = field(default_factory=dict)  # [layers, rank, out], with the scale folded in
    bias: dict[int, Tensor] = field(default_factory=dict)  # [layers, out]
    gain: dict[int, Tensor] = field(default_factory=dict)  # [layers, out]
    doras: dict[tuple[int, int], Lora] = field(default_factory=dict)  # gains still to be computed

    @property
    def tables(self) -> tuple[dict[int, Tensor], ...]:
        return self.a, self.b, self.bias, self.gain


def stack(loras: dict[str, Lora], shape: Architecture, dtype: torch.dtype) -> StackedAdapter:
    stacked = StackedAdapter(max((lora.rank for lora in loras.values()), default=0))
    for stem, lora in loras.items():
        layer, kind = projection_index(stem)
        outputs, inputs = shape.shapes[kind]
        if kind not in stacked.a:
            stacked.a[kind] = torch.zeros(shape.layers, stacked.rank, inputs, dtype=dtype)
            stacked.b[kind] = torch.zeros(shape.layers, stacked.rank, outputs, dtype=dtype)
        stacked.a[kind][layer, : lora.rank] = lora.a
        stacked.b[kind][layer, : lora.rank] = lora.b.T.float() * lora.scale
        if lora.scaled_bias is not None:
            stacked.bias.setdefault(kind, torch.zeros(shape.layers, outputs))[layer] = lora.scaled_bias
        if lora.magnitude is not None:
            stacked.gain.setdefault(kind, torch.ones(shape.layers, outputs))
            stacked.doras[layer, kind] = lora
    return stacked


class Bank:
    """The step's adapters side by side along the rank, in buffers whose addresses a CUDA graph can keep.

    y += mask(x @ A.T) @ B, where the mask leaves each row only its own adapter's ranks. Slot 0 is the base.
    """

    def __init__(self, shape: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        self._shape, self._device, self._dtype = shape, device, dtype
        self._size = (0, 0)
        self.slots: dict[str | None, int] = {None: 0}
        self.generation = 0  # changes when the buffers move

    @property
    def is_empty(self) -> bool:
        return len(self.slots) == 1

    def _allocate(self, ranks: int, special_slots: int) -> None:
        self.clear()
        layers, shapes = self._shape.layers, self._shape.shapes

        def zeros(*size: int, dtype: torch.dtype = self._dtype) -> Tensor:
            return torch.zeros(size, device=self._device, dtype=dtype)

        self._a = [zeros(layers, len(group), ranks, shapes[group[0]][1]) for group in GROUPS]
        self._b = [zeros(layers, ranks, outputs) for outputs, _ in shapes]
        self._bias = [zeros(layers, special_slots, outputs, dtype=torch.float32) for outputs, _ in shapes]
        self._gain = [zeros(layers, special_slots, outputs, dtype=torch.float32) for outputs, _ in shapes]
        self._owner = zeros(ranks, dtype=torch.long)
        self._size = (ranks, special_slots)

    def clear(self) -> None:
        self._a = self._b = self._bias = self._gain = []
        self._size, self.slots = (0, 0), {None: 0}
        self.generation += 1

    def hold(self, adapters: dict[str, StackedAdapter]) -> None:
        if adapters.keys() <= self.slots.keys() and 2 * len(adapters) >= len(self.slots) - 1:
            return
        self.slots = {None: 0}
        if not adapters:
            return
        special = any(adapter.bias or adapter.gain for adapter in adapters.values())
        ranks = 1 << (max(sum(adapter.rank for adapter in adapters.values()), 16) - 1).bit_length()
        size = (ranks, 1 << len(adapters).bit_length() if special else 0)
        if size[0] > self._size[0] or size[1] > self._size[1] or 4 * size[0] <= self._size[0]:
            self._allocate(*size)
        self._fill(list(adapters.values()))
        self.slots |= {digest: slot for slot, digest in enumerate(adapters, 1)}

    def _fill(self, adapters: Sequence[StackedAdapter]) -> None:
        for tensor in (*self._a, *self._b, *self._bias):
            tensor.zero_()
        for tensor in self._gain:
            tensor.fill_(1)
        self._owner.fill_(-1)
        first = 0
        for slot, adapter in enumerate(adapters, 1):
            ranks = slice(first, first + adapter.rank)
            first = ranks.stop
            self._owner[ranks] = slot
            for kind in range(len(PROJECTIONS)):
                group = next(index for index, members in enumerate(GROUPS) if kind in members)
                if kind in adapter.a:
                    self._a[group][:, kind - GROUPS[group][0], ranks] = adapter.a[kind]
                    self._b[kind][:, ranks] = adapter.b[kind]
                if kind in adapter.bias:
                    self._bias[kind][:, slot] = adapter.bias[kind]
                if kind in adapter.gain:
                    self._gain[kind][:, slot] = adapter.gain[kind]

    def foreign_ranks(self, slots: Tensor) -> Tensor:
        """[rows, 1, ranks]: true where a rank is not the row's own."""
        return slots[:, None, None] != self._owner

    def add(self, parts: Sequence[Tensor], x: Tensor, layer: int, group: int, slots: Tensor, foreign: Tensor) -> None:
        """Adapt each of a group's outputs in place.  parts: [rows, out] each, x: [rows, in]."""
        a = self._a[group][layer]
        shrunk = (x @ a.flatten(0, 1).T).view(len(x), *a.shape[:2]).masked_fill_(foreign, 0)
        for index, (kind, y) in enumerate(zip(GROUPS[group], parts, strict=True)):
            y.addmm_(shrunk[:, index], self._b[kind][layer])
            if self._size[1]:
                y.copy_((y + self._bias[kind][layer][slots]) * self._gain[kind][layer][slots])
