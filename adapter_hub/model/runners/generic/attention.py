"""Our attention in the place of a model's, through transformers' `AttentionInterface`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from adapter_hub.core.steps import BLOCK
from adapter_hub.model.batch import Batch
from adapter_hub.model.device import upload
from adapter_hub.model.kernels.interface import AttentionOptions, LayerKV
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
    kv_heads: int
    dim: int
    options: AttentionOptions
    owner: nn.Module  # whose keys and values it reads: its own, or an earlier layer's


class PagedAttention:
    def __init__(self, layers: dict[nn.Module, AttentionLayer], blocks: int, like: Tensor) -> None:
        self._layers, self._device, self._kernel = layers, like.device, TorchAttention()
        stores = {
            module: like.new_empty(2, blocks * BLOCK, layer.kv_heads, layer.dim)
            for module, layer in layers.items()
            if layer.owner is module
        }
        self.stores, self._kv = list(stores.values()), {module: LayerKV(*pair) for module, pair in stores.items()}

    def plan(self, batch: Batch) -> Attend:
        metadata = self._kernel.plan(batch, lambda values, capacity=0: upload(values, self._device))
        slots = upload(batch.slots, self._device)

        def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Tensor:
            layer = self._layers[module]
            kv = self._kv[layer.owner]
            if layer.owner is module:
                for store, new in zip(kv, (k, v), strict=True):
                    store.index_copy_(0, slots, new[0].transpose(0, 1).to(store.dtype))
            mixed = self._kernel(q[0].transpose(0, 1).to(kv.keys.dtype), kv, metadata, layer.options)
            return mixed.view(1, batch.rows, -1, layer.dim).to(q.dtype)

        return attend
