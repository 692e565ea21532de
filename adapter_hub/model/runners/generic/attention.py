"""Our attention in the place of a model's, through transformers' `AttentionInterface`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from adapter_hub.core.steps import BLOCK, Capacity
from adapter_hub.model.batch import Batch
from adapter_hub.model.device import upload
from adapter_hub.model.kernels.interface import Attention, AttentionOptions, LayerKV
from adapter_hub.model.kernels.reference.attention import TorchAttention

# Takes the module, then q, k and v as [1, heads, rows, dim], then the mask. Gives [1, rows, heads, dim].
Attend = Callable[..., Tensor]
_NAME = "adapter_hub"  # no mask is registered under it, so the model builds none
_attend: ContextVar[Attend] = ContextVar("attend")
AttentionInterface.register(_NAME, lambda *arguments, **options: (_attend.get()(*arguments, **options), None))


@contextmanager
def attending_with(attend: Attend, config: Any) -> Iterator[None]:
    own, token = config._attn_implementation, _attend.set(attend)
    config._attn_implementation = _NAME
    try:
        yield
    finally:
        config._attn_implementation = own
        _attend.reset(token)


@dataclass(frozen=True)
class AttentionLayer:
    heads: int
    kv_heads: int
    dim: int
    options: AttentionOptions
    owner: nn.Module  # whose keys and values it reads: its own, or an earlier layer's
    is_windowed: bool = False  # those lie in the window store
    is_causal: bool = False  # even within an image, as Gemma 4's full attention is

    @property
    def kv_values(self) -> int:
        """Numbers stored for each token."""
        return 2 * self.kv_heads * self.dim


class LayerAttention(Protocol):
    def plan(self, batch: Batch, /) -> Any:
        """What it returns also serves other layers of the same shape and store."""

    def __call__(self, store: Tensor, metadata: Any, /, *qkv: Tensor) -> Tensor:
        """Stores k and v, unless it is given q alone. Shapes are `Attend`'s."""


class KernelAttention:
    """One layer's, by torch or Triton."""

    def __init__(self, layer: AttentionLayer, device: torch.device, kernel: Attention | None = None) -> None:
        self._layer, self._device, self._kernel = layer, device, kernel

    def plan(self, batch: Batch) -> tuple[Attention, Any, Tensor]:
        kernel = self._kernel if self._kernel and batch.is_causal else TorchAttention()
        metadata = kernel.plan(batch, lambda values, capacity=0: upload(values, self._device))
        return kernel, metadata, upload(batch.slots, self._device)

    def __call__(self, store: Tensor, planned: tuple[Attention, Any, Tensor], *qkv: Tensor) -> Tensor:
        (kernel, metadata, slots), layer = planned, self._layer
        kv = LayerKV(*store.view(2, -1, layer.kv_heads, layer.dim))
        q, *new = (x[0].transpose(0, 1).to(store.dtype) for x in qkv)
        for stored, part in zip(kv, new, strict=False):
            stored.index_copy_(0, slots, part)
        return kernel(q, kv, metadata, layer.options).view(1, -1, layer.heads, layer.dim).to(qkv[0].dtype)


class PagedAttention:
    def __init__(
        self,
        layers: dict[nn.Module, AttentionLayer],
        kernel_for: Callable[[AttentionLayer], LayerAttention],
        sizes: Capacity,
        new_store: Callable[[int], Tensor],
    ) -> None:
        self._layers = {module: (layer, kernel_for(layer)) for module, layer in layers.items()}
        self._sizes, self._new_store = sizes, new_store
        self._lengths = {
            module: layer.kv_values * BLOCK * (sizes.window_blocks if layer.is_windowed else sizes.blocks)
            for module, layer in layers.items()
            if layer.owner is module
        }
        self.wake()

    def wake(self) -> None:
        lengths = list(self._lengths.values())
        self._stores = dict(zip(self._lengths, self._new_store(sum(lengths)).split(lengths), strict=True))

    def sleep(self) -> None:
        self._stores = {}

    def plan(self, batch: Batch) -> Attend:
        sizes, plans = self._sizes, {}

        def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Tensor:
            layer, kernel = self._layers[module]
            store = self._stores[layer.owner]
            if (kind := (layer.is_windowed, layer.is_causal, layer.heads, layer.kv_heads, layer.dim)) not in plans:
                own = batch.in_window_store(sizes.window, sizes.window_blocks) if layer.is_windowed else batch
                plans[kind] = kernel.plan(own.causal() if layer.is_causal and not own.is_causal else own)
            return kernel(store, plans[kind], q, k, v) if layer.owner is module else kernel(store, plans[kind], q)

        return attend
