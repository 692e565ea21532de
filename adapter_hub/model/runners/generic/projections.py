"""A model's linear modules, numbered: the base's matmul with each row's own LoRA."""

import ctypes
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from adapter_hub.model.batch import Span
from adapter_hub.model.kernels.native import kernel as native
from adapter_hub.model.kernels.native.base import NativeAdapter, NativeBase
from adapter_hub.model.kernels.native.layer_kinds import WIDTH
from adapter_hub.model.kernels.native.packing import share_input
from adapter_hub.model.kernels.native.recording import Kernel
from adapter_hub.model.kernels.reference.layers import add_lora
from adapter_hub.model.lora.patches import projection_weight
from adapter_hub.model.lora.placed import PlacedAdapter, StagedAdapter
from adapter_hub.model.lora.weights import Lora
from adapter_hub.model.quant.base import Weight
from adapter_hub.model.quant.dense import DenseWeight
from adapter_hub.model.quant.formats import is_plain_linear, weight_of


class Projections(Protocol):
    storage: torch.dtype

    def stage(self, loras: Mapping[int, Lora]) -> Any: ...

    def install(self, digest: str, staged: Any) -> int: ...

    def evict(self, digest: str) -> None: ...

    def plan(self, spans: Iterable[Span]) -> Any: ...

    def project(self, number: int, x: Tensor, plan: Any) -> Tensor:
        """x: [rows, in]"""

    def head(self, hidden: Tensor, /) -> Tensor: ...

    def head_weight(self) -> Tensor: ...


class TorchProjections:
    def __init__(self, modules: Sequence[Any], head: nn.Module, like: Tensor) -> None:
        self.storage, self._device, self._modules = like.dtype, like.device, modules
        self._matmuls = [self._matmul(module) for module in modules]
        self.head = weight_of(head).torch_linear(like.dtype)
        self.head_weight = self.head.dense
        self._adapters: dict[str, PlacedAdapter] = {}

    def _matmul(self, module: Any) -> Callable[[Tensor], Tensor]:
        """Without the bias, which comes after DoRA's gain."""
        if is_plain_linear(module):
            return weight_of(module).torch_linear(self.storage)
        forward, bias = module.forward, module.bias
        return forward if bias is None else lambda x: forward(x) - bias

    def stage(self, loras: Mapping[int, Lora]) -> StagedAdapter:
        return StagedAdapter(loras, self.storage)

    def install(self, digest: str, staged: StagedAdapter) -> int:
        placed = staged.place(self._device, len(self._modules), lambda number: projection_weight(self._modules[number]))
        self._adapters[digest] = placed
        return placed.size

    def evict(self, digest: str) -> None:
        self._adapters.pop(digest, None)

    def plan(self, spans: Iterable[Span]) -> list[tuple[slice, PlacedAdapter]]:
        return [(rows, self._adapters[digest]) for digest, rows in spans if digest]

    def project(self, number: int, x: Tensor, plan: list[tuple[slice, PlacedAdapter]]) -> Tensor:
        y = self._matmuls[number](x)
        bias = self._modules[number].bias
        for rows, adapter in plan:
            lora = adapter.modules.get(number)
            if lora:
                add_lora(y[rows], x[rows], lora)
        return y if bias is None else y + bias


def _widened(x: Tensor) -> Tensor:
    """With zeros up to the kernel's least width, if it is narrower, as the inputs of Gemma 3n's AltUp are."""
    return x if x.shape[-1] >= WIDTH else nn.functional.pad(x, (0, WIDTH - x.shape[-1]))


def native_weight(module: nn.Module) -> Weight:
    """The projection's weight as the CPU kernel takes it."""
    weight = weight_of(module)
    return weight if weight.shape[1] >= WIDTH else DenseWeight(_widened(weight.dequantize()))


class NativeProjections:
    """For plain modules that the kernel can pack."""

    def __init__(self, modules: Sequence[Any], base: NativeBase) -> None:
        self._base = base
        self.storage, self.evict = base.storage, base.evict
        self._project, self._gated_mlp = Kernel(base.kernel, "hub_project"), Kernel(base.kernel, "hub_gated_mlp")
        self.head, self.head_weight, self.shortlist = base.head, base.head_weight, base.shortlist
        self._packed = [native.Layer() for _ in modules]  # each holds one projection, as its first
        for packed, module in zip(self._packed, modules, strict=True):
            packed.weights[0], packed.biases[0] = base.matrix(native_weight(module)), base.packer.vector(module.bias)
        self._outputs = [module.out_features for module in modules]

    def stage(self, loras: Mapping[int, Lora]) -> NativeAdapter:
        loras = {number: replace(lora, a=_widened(lora.a)) for number, lora in loras.items()}
        return self._base.stage(loras, len(self._packed))

    def install(self, digest: str, staged: NativeAdapter) -> int:
        return self._base.install(digest, staged, lambda number: self._packed[number].weights[0])

    def plan(self, spans: Iterable[Span]) -> "array[int]":
        """The kernel's `AdaptedRows`."""
        spans = list(spans)
        adapted = sum(span.digest is not None for span in spans)
        return array("q", (spans[-1].rows.stop, adapted)) + self._base.plan(spans)

    def project(self, number: int, x: Tensor, plan: "array[int]") -> Tensor:
        """x: [..., in]"""
        return self._call(self._project, self._packed[number], number, self._outputs[number], x, plan)

    def gated_mlp(self, gate: int) -> Callable[[Tensor, "array[int]"], Tensor]:
        """down(silu(gate(x)) * up(x)) in one call, for three modules that are numbered in that order."""
        layer = native.Layer()
        parts = self._packed[gate : gate + 3]
        layer.weights[-3:], layer.biases[-3:] = [one.weights[0] for one in parts], [one.biases[0] for one in parts]
        share_input(layer.weights[-3:-1])
        return partial(self._call, self._gated_mlp, layer, gate, self._outputs[gate + 2])

    @staticmethod
    def _call(kernel: Kernel, layer: native.Layer, number: int, outputs: int, x: Tensor, plan: "array[int]") -> Tensor:
        x = _widened(x if x.dtype is torch.float32 else x.float()).contiguous()
        y = x.new_empty((*x.shape[:-1], outputs))
        kernel(ctypes.addressof(layer), number, plan.buffer_info()[0], x, y)
        return y
