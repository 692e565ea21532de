"""Our attention in the place of a model's, through transformers' `AttentionInterface`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from adapter_hub.core.steps import BLOCK, Capacity
from adapter_hub.model.batch import Batch, pad
from adapter_hub.model.device import upload
from adapter_hub.model.kernels.interface import Attention, AttentionOptions, LayerKV, Upload
from adapter_hub.model.kernels.reference.attention import TorchAttention

# Takes the module, then q, k and v as [1, heads, rows, dim], then the mask. Gives [1, rows, heads, dim].
Attend = Callable[..., Tensor]
Plans = dict[tuple[int, ...], Any]
_WIDEST_PREFILL_HEAD = 256  # Triton's tiles for a prompt do not fit a card's shared memory with a wider one
_NAME = "adapter_hub"  # no mask is registered under it, so the model builds none
_attend: ContextVar[Attend] = ContextVar("attend")
AttentionInterface.register(_NAME, lambda *arguments, **options: (_attend.get()(*arguments, **options), None))


@contextmanager
def attending_with(attend: Attend, config: Any) -> Iterator[None]:
    own = config._attn_implementation
    token = _attend.set(attend)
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
    is_windowed: bool = False  # whether those are in the sliding-window KV cache
    is_causal: bool = False  # even within an image, as Gemma 4's full attention is

    @property
    def kv_values(self) -> int:
        """The number of KV cache elements for each token."""
        return 2 * self.kv_heads * self.dim


class LayerAttention(Protocol):
    def plan(self, batch: Batch, /) -> Any:
        """A step's attention metadata, which also serves other layers of the same shape and kind of cache."""

    def __call__(self, cache: Tensor, metadata: Any, /, *qkv: Tensor) -> Tensor:
        """Attends, after writing k and v to the cache if they are given. Shapes are `Attend`'s."""


class KernelAttention:
    """One layer's paged attention, by torch or Triton."""

    def __init__(self, layer: AttentionLayer, device: torch.device, kernel: Attention | None = None) -> None:
        self._layer, self._device, self._kernel = layer, device, kernel

    def _upload(self, values: np.ndarray, capacity: int = 0) -> Tensor:
        return upload(values, self._device)

    def plan(self, batch: Batch, upload: Upload | None = None) -> tuple[Attention, Any, Tensor]:
        upload = upload or self._upload
        fits = batch.padded or self._layer.dim <= _WIDEST_PREFILL_HEAD
        kernel = self._kernel if self._kernel and fits and batch.is_causal else TorchAttention()
        slots = pad(batch.slots, batch.padded, fill=-1)  # padding goes to the cache's spare block
        return kernel, kernel.plan(batch, upload), upload(slots)

    def __call__(self, cache: Tensor, planned: tuple[Attention, Any, Tensor], *qkv: Tensor) -> Tensor:
        kernel, metadata, slots = planned
        layer = self._layer
        kv = LayerKV(*cache.view(2, -1, layer.kv_heads, layer.dim))
        q, *new = (x[0].transpose(0, 1).to(cache.dtype) for x in qkv)
        for stored, part in zip(kv, new, strict=False):
            stored.index_put_((slots,), part)
        return kernel(q, kv, metadata, layer.options).view(1, -1, layer.heads, layer.dim).to(qkv[0].dtype)


class KVCaches:
    """The KV cache: a tensor for each layer that has its own keys and values. Runners of one model may share it."""

    def __init__(self, layers: list[AttentionLayer], sizes: Capacity, new_cache: Callable[[int], Tensor]) -> None:
        self._layers = [(layer.kv_values, layer.is_windowed) for layer in layers]
        self.sizes, self._new_cache = sizes, new_cache
        self.tensors: tuple[Tensor, ...] = ()
        self.wake()

    def wake(self) -> None:
        if self.tensors:
            return
        blocks = {False: self.sizes.blocks + 1, True: self.sizes.window_blocks + 1}  # the last is for a graph's padding
        lengths = [values * BLOCK * blocks[is_windowed] for values, is_windowed in self._layers]
        self.tensors = self._new_cache(sum(lengths)).split(lengths)

    def sleep(self) -> None:
        self.tensors = ()

    def resize(self, blocks: int) -> None:
        self.sleep()
        self.sizes = replace(self.sizes, blocks=blocks)


class PagedAttention:
    """Paged attention for all of a model's layers, with their KV cache."""

    def __init__(
        self,
        layers: dict[nn.Module, AttentionLayer],
        kernel_for: Callable[[AttentionLayer], LayerAttention],
        sizes: Capacity,
        new_cache: Callable[[int], Tensor],
    ) -> None:
        owners = [module for module, layer in layers.items() if layer.owner is module]
        self.caches = KVCaches([layers[owner] for owner in owners], sizes, new_cache)
        self._layers = {
            module: (layer, kernel_for(layer), owners.index(layer.owner)) for module, layer in layers.items()
        }
        self._kinds = {_kind_of(layer): (layer, kernel) for layer, kernel, _ in self._layers.values()}

    def plan(self, batch: Batch, upload: Upload | None = None) -> Plans:
        """One step's metadata for each kind of layer. `upload` is given when the step runs as a CUDA graph."""
        sizes = self.caches.sizes
        plans = {}
        for kind, (layer, kernel) in self._kinds.items():
            own = batch.in_window_cache(sizes.window, sizes.window_blocks) if layer.is_windowed else batch
            if layer.is_causal and not own.is_causal:
                own = own.causal()
            plans[kind] = cast(KernelAttention, kernel).plan(own, upload) if upload else kernel.plan(own)
        return plans

    def attend(self, plans: Plans, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Tensor:
        layer, kernel, number = self._layers[module]
        cache = self.caches.tensors[number]
        plan = plans[_kind_of(layer)]
        return kernel(cache, plan, q, k, v) if layer.owner is module else kernel(cache, plan, q)


def _kind_of(layer: AttentionLayer) -> tuple[int, ...]:
    """What must be equal for two layers to share a plan."""
    return layer.is_windowed, layer.is_causal, layer.heads, layer.kv_heads, layer.dim
