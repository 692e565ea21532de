"""Triton's kernels for one base. Importing this imports Triton."""

from collections.abc import Sequence
from typing import cast

from adapter_hub.model.kernels.interface import Kernels, Product
from adapter_hub.model.kernels.triton.attention import TritonAttention
from adapter_hub.model.kernels.triton.draws import TritonDraw
from adapter_hub.model.kernels.triton.launch import Launcher
from adapter_hub.model.kernels.triton.layers import TritonLayers
from adapter_hub.model.kernels.triton.nf4 import TritonProduct, can_multiply
from adapter_hub.model.runners.device_base import DeviceBase
from adapter_hub.model.runners.tuning import Tuning
from adapter_hub.model.sampling.draws import Draw
from adapter_hub.model.weights import Quantized


def triton_parts(base: DeviceBase, torch_products: Sequence[Product]) -> tuple[Tuning, Draw]:
    """Products of weights that are not NF4 stay torch's."""
    launcher, shape = Launcher.on(base.device, base.dtype), base.shape
    products = list(torch_products)
    for index, group in enumerate(base.groups()):
        if can_multiply(weights := [base.linears[module].weight for module in group]):
            products[index] = TritonProduct(launcher, cast(list[Quantized], weights), base.dtype)
    kernels = Kernels(
        TritonAttention(launcher, shape.heads, shape.kv_heads, base.context),
        TritonLayers(launcher, base.rope, shape.epsilon, shape.modules),
    )
    return Tuning(products, kernels, kernels), TritonDraw(launcher)
