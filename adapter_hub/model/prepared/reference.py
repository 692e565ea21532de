"""Running a model whose matrices are narrow, with as few passes over its weights as will do."""

from functools import partial
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from adapter_hub.core.adapters import BaseInfo
from adapter_hub.model.adapters.patches import Forward, Patch, adapter_patches, patched, with_forwards
from adapter_hub.model.loading.describe import describe
from adapter_hub.model.loading.loader import LoadPlan
from adapter_hub.model.runners.float32 import in_float32
from adapter_hub.model.runners.self_check import SelfCheck, probe_adapters
from adapter_hub.model.weights import is_plain_linear


def _zeros(module: nn.Linear, x: Tensor) -> Tensor:
    return x.new_zeros(*x.shape[:-1], module.out_features)


def describe_narrow(model: Any, plan: LoadPlan, quant: str) -> BaseInfo:
    """It only watches which modules are called, so none has to multiply."""
    skipped = {module: partial(_zeros, module) for module in model.modules() if is_plain_linear(module)}
    with in_float32(model), with_forwards(skipped):
        info = describe(model, plan, plan.name, quant)
    return replace(info, dtype="float32", precision=info.precision.replace(info.dtype, "float32"))


def _by_sequence(own: list[Patch | None], x: Tensor, forward: Forward) -> Tensor:
    """x: [sequences, positions, inputs], with a patch or None for each sequence."""
    y = forward(x)
    for number, patch in enumerate(own):
        if patch:
            y[number] = patch(x[number], lambda _: y[number])  # noqa: B023
    return y


def self_check_of(model: Any, info: BaseInfo) -> SelfCheck:
    """All the check's sequences are one batch, so that each weight is dequantized once."""
    patches = {name: adapter_patches(model, info, weights)[0] for name, weights in probe_adapters(info).items()}
    names, logits = [None, *patches], dict[str | None, Tensor]()
    each = [{}, *patches.values()]
    together: dict[nn.Module, Patch] = {
        module: partial(_by_sequence, [own.get(module) for own in each]) for one in each for module in one
    }

    def forward(name: str | None, ids: Tensor) -> Tensor:
        if not logits:
            with in_float32(model), patched(together):
                batch = model(input_ids=torch.cat([ids] * len(names)), use_cache=False).logits
            logits.update(zip(names, batch.split(1), strict=True))
        return logits[name]

    return SelfCheck(model, info, forward)
