"""A prepared base as the cache holds it: JSON, in which each tensor is the number of a buffer."""

from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from adapter_hub.cache.draft import Draft
from adapter_hub.core.adapters import BaseInfo
from adapter_hub.model.architecture import Architecture, DecoderWeights, LayerWeights
from adapter_hub.model.kernels.native.packing import Packed
from adapter_hub.model.runners.native import native_runner
from adapter_hub.model.runners.packed import PackedRunner
from adapter_hub.settings import Settings


class Record(Struct):
    info: BaseInfo  # with the context that it has by default
    longest_context: int
    shape: dict[str, Any]  # Architecture's fields
    layers: list[dict[str, Any]]  # LayerWeights' fields
    norm: Any
    head: Any
    table: Any


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def stored(value: Any, draft: Draft) -> Any:
    match value:
        case Packed():
            return {"packed": draft.add(_bytes_of(value.data))}
        case Tensor():
            dtype = str(value.dtype).removeprefix("torch.")
            return {"tensor": draft.add(_bytes_of(value)), "dtype": dtype, "shape": list(value.shape)}
        case list():
            return [stored(one, draft) for one in value]
        case dict():
            return {name: stored(one, draft) for name, one in value.items()}
    return value


def _restored(value: Any, buffers: list[memoryview]) -> Any:
    match value:
        case {"packed": number}:
            return Packed(torch.frombuffer(buffers[number], dtype=torch.uint8))
        case {"tensor": number, "dtype": dtype, "shape": shape}:
            return torch.frombuffer(buffers[number], dtype=getattr(torch, dtype)).view(shape)
        case list():
            return [_restored(one, buffers) for one in value]
        case dict():
            return {name: _restored(one, buffers) for name, one in value.items()}
    return value


def runner_of(
    record: Record, buffers: list[memoryview], requested: str, settings: Settings, instructions: str
) -> PackedRunner:
    """No weight is copied, or read before a step needs it."""
    shape, layers, norm, head, table = _restored(
        [record.shape, record.layers, record.norm, record.head, record.table], buffers
    )
    weights = DecoderWeights([LayerWeights(**layer) for layer in layers], norm, head, torch.float32)
    info = replace(record.info, requested=requested, context=settings.max_seq or record.info.context)
    return native_runner(Architecture(**shape), weights, table, info, settings, instructions)[0]
