"""Finds a model's RMS norms by what they compute, so that each can be one call."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from adapter_hub.model.kernels.native.layer_kinds import WIDTH

Norm = Callable[[Tensor], Tensor]


def fused_norms(decoder: nn.Module, build: Callable[[Tensor, float], Norm]) -> dict[nn.Module, Norm]:
    """`build` takes the gain and epsilon. Families differ in whether the gain is the weight or one more."""
    norms = {}
    for module in decoder.modules():
        weight, epsilon = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
        epsilon = epsilon or getattr(module, "eps", None)
        if not type(module).__name__.endswith("RMSNorm") or not epsilon or weight is None:
            continue
        if weight.ndim != 1 or len(weight) % WIDTH:
            continue
        # The small row shows where epsilon is added.
        x = torch.randn(1, 2, len(weight), generator=torch.Generator().manual_seed(0)) * torch.tensor([[1], [1e-3]])
        x = x.to(weight.device)
        try:
            norm = build(module(torch.full_like(x, 1024))[0, 0].detach(), epsilon)
            if torch.allclose(norm(x), module(x), rtol=1e-5, atol=1e-6):
                norms[module] = norm
        except TypeError:  # it takes more than x
            continue
    return norms
