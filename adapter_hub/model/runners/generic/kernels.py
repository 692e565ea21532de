"""The kernels that replace parts of the model's own forward, for torch and for the CPU kernel."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from adapter_hub.model.kernels.native.delta_net import NativeDeltaNet, is_delta_net
from adapter_hub.model.kernels.native.layer_kinds import (
    WIDTH,
    NativeAttention,
    NativeNorm,
    load_layer_kinds,
    native_rope,
)
from adapter_hub.model.kernels.native.packing import reserve
from adapter_hub.model.runners.generic.attention import AttentionLayer, KernelAttention, LayerAttention
from adapter_hub.model.runners.generic.fusing import Forwards, fused_norms, gated_mlps, with_fused_rope
from adapter_hub.model.runners.generic.projections import NativeProjections
from adapter_hub.model.runners.generic.survey import Survey

FlatMixer = Callable[[Tensor, list[Tensor], np.ndarray], Tensor]  # see NativeDeltaNet


@dataclass(frozen=True)
class LayerKinds:
    """The kernels for each kind of layer. A module that is not named here runs its own code."""

    attention: Callable[[AttentionLayer], LayerAttention]
    new_cache: Callable[[int], Tensor]  # allocates a KV cache of this many elements
    forwards: Forwards = field(default_factory=dict)
    # These also take the step's plan of adapters' rows.
    adapted: dict[nn.Module, Callable[[Tensor, Any], Tensor]] = field(default_factory=dict)
    mixers: dict[nn.Module, FlatMixer] = field(default_factory=dict)
    graph_forwards: Forwards = field(default_factory=dict)  # in graphs, for modules whose own code reads on the host


def torch_kinds(like: Tensor) -> LayerKinds:
    return LayerKinds(partial(KernelAttention, device=like.device), like.new_empty)


def native_storage(survey: Survey, compact: bool) -> torch.dtype:
    return torch.float16 if compact and heads_fit(survey) else torch.float32


def heads_fit(survey: Survey) -> bool:
    return all(layer.dim % WIDTH == 0 for layer in survey.attention.values())


def native_kinds(survey: Survey, instructions: str, storage: torch.dtype, projections: NativeProjections) -> LayerKinds:
    library = load_layer_kinds(instructions)

    def attention(layer: AttentionLayer) -> LayerAttention:
        if not heads_fit(survey):
            return KernelAttention(layer, torch.device("cpu"))
        return NativeAttention(library, layer.heads, layer.kv_heads, layer.dim, layer.options, storage)

    delta_nets = [module for module, mixer in survey.mixers.items() if is_delta_net(module, mixer.like)]
    norms = fused_norms(survey.decoder, partial(NativeNorm, library))
    modules = list(survey.projections.values())
    adapted = {module: partial(projections.project, number) for number, module in enumerate(modules)}
    return LayerKinds(
        attention,
        lambda length: reserve(length * storage.itemsize).view(storage),
        norms | with_fused_rope(survey.attention, partial(native_rope, library)),
        adapted | {mlp: projections.gated_mlp(gate) for mlp, gate in gated_mlps(survey.decoder, modules).items()},
        {module: NativeDeltaNet(library, module) for module in delta_nets},
    )
