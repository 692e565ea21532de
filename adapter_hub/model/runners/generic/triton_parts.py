"""Triton's kernels under a model's own forward. Importing this imports Triton."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, cast

from torch import Tensor, nn

from adapter_hub.model.batch import Span
from adapter_hub.model.kernels.interface import Product, Projection
from adapter_hub.model.kernels.triton.attention import TritonAttention
from adapter_hub.model.kernels.triton.launch import Launcher
from adapter_hub.model.kernels.triton.layers import TritonLora
from adapter_hub.model.kernels.triton.nf4 import TritonProduct, can_multiply
from adapter_hub.model.runners.generic.attention import AttentionLayer, KernelAttention
from adapter_hub.model.runners.generic.kernels import LayerKinds
from adapter_hub.model.runners.generic.projections import TorchProjections
from adapter_hub.model.runners.tuning import PRODUCT_ROWS, ProductByRows, seconds
from adapter_hub.model.weights import Quantized, is_plain_linear, weight_of

_WIDEST_HEAD = 256  # a wider one, as in Gemma 4's full attention, does not fit a card's shared memory


def triton_kinds(launcher: Launcher, like: Tensor, context: int) -> LayerKinds:
    def attention(layer: AttentionLayer) -> KernelAttention:
        kernel = TritonAttention(launcher, layer.heads, layer.kv_heads, context) if layer.dim <= _WIDEST_HEAD else None
        return KernelAttention(layer, like.device, kernel)

    return LayerKinds(attention, like.new_empty)


class TritonProjections(TorchProjections):
    """Products of weights that are not NF4 stay torch's."""

    def __init__(self, modules: Sequence[Any], head: nn.Module, like: Tensor, launcher: Launcher, tune: bool) -> None:
        super().__init__(modules, head, like)
        self._lora = TritonLora(launcher, len(modules))
        alike: dict[tuple[int, ...], dict[int, Product]] = defaultdict(dict)
        for number, module in enumerate(modules):
            if is_plain_linear(module) and can_multiply([weight := weight_of(module)]):
                alike[tuple(weight.shape)][number] = TritonProduct(launcher, [cast(Quantized, weight)], like.dtype)
        for (_, inputs), own in alike.items():
            for number, product in (self._fastest(own, like, inputs) if tune else own).items():
                self._products[number] = product

    def _fastest(self, own: dict[int, Product], like: Tensor, inputs: int) -> dict[int, Product]:
        """Weights of one shape are timed together, as one alone would stay in the cache."""

        def cost(side: dict[int, Any], x: Tensor) -> float:
            return seconds(lambda: [len(product(x)) for product in side.values()], x.device)

        sides: list[dict[int, Any]] = [own, {number: self._products[number] for number in own}]
        inputs_by_rows = (like.new_zeros(rows, inputs).normal_() for rows in PRODUCT_ROWS)
        winners = [sides[cost(sides[1], x) < cost(sides[0], x)] for x in inputs_by_rows]
        return {number: ProductByRows([side[number] for side in winners]) for number in own}

    def plan(self, spans: Iterable[Span]) -> Any:
        return self._lora.plan_spans(list(spans), self._adapters)

    def project(self, number: int, x: Tensor, plan: Any) -> Tensor:
        projection = Projection(self._products[number], number, (0,), self._modules[number].bias)
        return self._lora.finish(self._lora.project(x.to(self.storage).contiguous(), projection, plan), plan)
