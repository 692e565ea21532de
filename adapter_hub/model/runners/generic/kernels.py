"""What stands under the model's own forward, for each way of running it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from adapter_hub.model.kernels.native.delta_net import NativeDeltaNet, is_delta_net
from adapter_hub.model.kernels.native.layer_kinds import WIDTH, NativeAttention, NativeNorm, load_layer_kinds
from adapter_hub.model.runners.generic.attention import AttentionLayer, KernelAttention, LayerAttention
from adapter_hub.model.runners.generic.norms import Norm, fused_norms
from adapter_hub.model.runners.generic.survey import Survey

FlatMixer = Callable[[Tensor, list[Tensor], np.ndarray], Tensor]  # see NativeDeltaNet


@dataclass(frozen=True)
class LayerKinds:
    """A norm or a mixer that is not named here runs its own code."""

    attention: Callable[[AttentionLayer], LayerAttention]
    storage: torch.dtype  # of keys and values
    norms: dict[nn.Module, Norm] = field(default_factory=dict)
    mixers: dict[nn.Module, FlatMixer] = field(default_factory=dict)


def torch_kinds(like: Tensor) -> LayerKinds:
    return LayerKinds(partial(KernelAttention, device=like.device), like.dtype)


def native_storage(survey: Survey, compact: bool) -> torch.dtype:
    return torch.float16 if compact and _heads_fit(survey) else torch.float32


def _heads_fit(survey: Survey) -> bool:
    return all(layer.dim % WIDTH == 0 for layer in survey.attention.values())


def native_kinds(survey: Survey, instructions: str, storage: torch.dtype) -> LayerKinds:
    library = load_layer_kinds(instructions)

    def attention(layer: AttentionLayer) -> LayerAttention:
        if not _heads_fit(survey):
            return KernelAttention(layer, torch.device("cpu"))
        return NativeAttention(library, layer.heads, layer.kv_heads, layer.dim, layer.options, storage)

    delta_nets = [module for module, mixer in survey.mixers.items() if is_delta_net(module, mixer.like)]
    return LayerKinds(
        attention,
        storage,
        fused_norms(survey.decoder, partial(NativeNorm, library)),
        {module: NativeDeltaNet(library, module) for module in delta_nets},
    )
