"""Translates torch's commonest elementwise operations into calls of `hub_elementwise`."""

from typing import Any

import torch
from torch import Tensor

Arguments = list[int | Tensor]

_COPY, _ADD, _SUBTRACT, _MULTIPLY, _DIVIDE, _NEGATE, _SIGMOID, _SILU, _GELU_TANH = range(9)
_OPERATIONS = {
    "clone": _COPY,
    "add": _ADD,
    "sub": _SUBTRACT,
    "mul": _MULTIPLY,
    "div": _DIVIDE,
    "neg": _NEGATE,
    "sigmoid": _SIGMOID,
    "silu": _SILU,
}
_DIMENSIONS = 4


def elementwise_calls(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> list[Arguments] | None:
    """The arguments of the calls that put the result of ATen's operator `name` in `out`, or None if there are none."""
    options = {key: value for key, value in kwargs.items() if key != "memory_format"}  # `out` has that layout
    operation = _OPERATIONS.get(name.removesuffix("_"))
    if operation is not None and not options:
        calls = [_arguments(operation, out, *args)]
    elif name == "gelu" and options == {"approximate": "tanh"}:
        calls = [_arguments(_GELU_TANH, out, *args)]
    elif name == "cat" and all(part.ndim == out.ndim for part in args[0]):
        parts, dim = args[0], args[1] if len(args) > 1 else 0
        places = out.split([part.shape[dim] for part in parts], dim)
        calls = [_arguments(_COPY, place, part) for place, part in zip(places, parts, strict=True) if part.numel()]
    else:
        return None
    return calls if all(calls) else None


def _arguments(operation: int, out: Tensor, *inputs: Tensor | float) -> Arguments:
    """The kernel's `Elementwise`. It is empty for tensors that the kernel does not take."""
    given = [x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float32) for x in inputs]
    if len(given) > 2 or not out.numel() or any(x.dtype is not torch.float32 for x in (out, *given)):
        return []
    tensors = [out, given[0].expand_as(out), given[-1].expand_as(out)]
    dimensions = _merged_dimensions(tensors)
    if len(dimensions) > _DIMENSIONS:
        return []
    dimensions = [(1, 0, 0, 0)] * (_DIMENSIONS - len(dimensions)) + dimensions
    sizes, *strides = zip(*dimensions, strict=True)
    arguments: Arguments = [operation, *sizes]
    for tensor, own in zip(tensors, strides, strict=True):
        arguments += [tensor, *own]
    return arguments


def _merged_dimensions(tensors: list[Tensor]) -> list[tuple[int, ...]]:
    """Each dimension's size, then its stride in each tensor. Neighbours that all tensors lay out as one become one."""
    merged: list[tuple[int, ...]] = []
    for size, *strides in zip(tensors[0].shape, *(x.stride() for x in tensors), strict=True):
        if size == 1:
            continue
        if merged and merged[-1][1:] == tuple(size * stride for stride in strides):
            size *= merged.pop()[0]
        merged.append((size, *strides))
    return merged
