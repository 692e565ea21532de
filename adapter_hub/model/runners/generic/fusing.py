"""Finds the parts of a model that one C call can do, by trying what they compute.

On a CPU, torch's cost for each small operation would otherwise be most of a short step.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from adapter_hub.model.kernels.native.layer_kinds import WIDTH, Rotate
from adapter_hub.model.lora.patches import with_forwards

Forwards = dict[nn.Module, Callable[..., Any]]
_ROTATE = "apply_rotary_pos_emb"
_MLP_PARTS = ("gate_proj", "up_proj", "down_proj")


def _sample(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _agree(ours: Callable[[], Any], own: Callable[[], Any]) -> bool:
    with suppress(AssertionError, AttributeError, TypeError, RuntimeError, ValueError):  # it is something else
        torch.testing.assert_close(own(), ours(), rtol=1e-5, atol=1e-6)
        return True
    return False


def fused_norms(decoder: nn.Module, build: Callable[[Tensor | None, float], Callable[[Tensor], Tensor]]) -> Forwards:
    """Fused forwards for the model's RMSNorms. `build` takes the gain and epsilon.

    The gain is measured, since in some families it is the weight, and in others the weight plus one.
    """

    def fused(module: Any) -> Callable[[Tensor], Tensor] | None:
        weight = getattr(module, "weight", None)
        epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
        shape = (2 * WIDTH,) if weight is None else weight.shape
        if not epsilon or len(shape) != 1 or shape[0] % WIDTH:
            return None
        x = _sample(1, 2, *shape) * torch.tensor([[1], [1e-3]])  # the small row shows where epsilon is added
        with suppress(TypeError, RuntimeError):  # it takes more than x, or another width
            gain = None if weight is None else module(torch.full_like(x, 1024))[0, 0].detach()
            norm, own = build(gain, epsilon), module.forward
            if _agree(lambda: norm(x), lambda: own(x)):  # one without a weight does not say how wide its input is
                return lambda x: own(x) if x.shape[-1] % WIDTH else norm(x)
        return None

    norms = [module for module in decoder.modules() if type(module).__name__.endswith("RMSNorm")]
    return {module: norm for module in norms if (norm := fused(module))}


def gated_mlps(decoder: nn.Module, projections: Sequence[Any]) -> dict[nn.Module, int]:
    """Modules that compute down(silu(gate(x)) * up(x)), each with its gate's number. The other two follow it."""
    numbers = {module: number for number, module in enumerate(projections)}
    x = _sample(1, 2, WIDTH) * 20

    def is_gated(module: nn.Module, parts: list[Any]) -> bool:
        first = numbers.get(parts[0], len(projections))
        if list(projections[first : first + 3]) != parts or any(part.out_features % WIDTH for part in parts):
            return False
        with with_forwards(dict(zip(parts, (torch.clone, torch.neg, torch.sin), strict=True))):
            return _agree(lambda: (nn.functional.silu(x) * -x).sin(), lambda: module(x))

    found = {module: [getattr(module, name, None) for name in _MLP_PARTS] for module in decoder.modules()}
    return {module: numbers[parts[0]] for module, parts in found.items() if is_gated(module, parts)}


def with_fused_rope(attentions: Iterable[nn.Module], build: Callable[[Rotate], Rotate]) -> Forwards:
    """A copy of each attention's forward that calls our RoPE function. Its Python module is not changed."""

    def agrees(own: Rotate, width: int) -> bool:
        def rotated(rotate: Rotate) -> Any:
            return rotate(_sample(1, 4, 3, 2 * WIDTH), _sample(1, 2, 3, 2 * WIDTH), *_sample(2, 1, 3, width))

        if width < 2 * WIDTH and not _agree(lambda: rotated(own), lambda: rotated(own)):
            return True  # it only rotates whole heads
        return _agree(lambda: rotated(build(own)), lambda: rotated(own))

    forwards: Forwards = {}
    for module in attentions:
        forward: Any = getattr(module.forward, "__func__", None)
        own = forward.__globals__.get(_ROTATE) if isinstance(forward, FunctionType) else None
        if own and agrees(own, 2 * WIDTH) and agrees(own, WIDTH):
            names = forward.__globals__ | {_ROTATE: build(own)}
            copy = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
            copy.__kwdefaults__ = forward.__kwdefaults__
            forwards[module] = MethodType(copy, module)
    return forwards
