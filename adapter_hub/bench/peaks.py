"""What this machine can read and multiply in a second, and how much of that a workload needed."""

import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from adapter_hub.client import Json

_READ_BYTES = 512 << 20  # far more than a CPU's caches hold
_SIDE = 1024
_SECONDS = 0.4  # for each peak
_BITS = {"nf4": 4.5, "float32": 32}  # of a weight. Any other type has 16


def _per_second(amount: float, work: Callable[[], object]) -> float:
    """At the best of many tries."""
    times: list[float] = []
    while sum(times) < _SECONDS or len(times) < 3:
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return amount / min(times)


def _integer_operations(instructions: str) -> float:
    import torch

    from adapter_hub.model.kernels.native.base import NativeBase
    from adapter_hub.model.kernels.native.packing import pack_head
    from adapter_hub.model.quant.dense import DenseWeight

    weight = DenseWeight(torch.randn(4 * _SIDE, _SIDE))
    matrix = pack_head(instructions, weight, rounded=True)  # which needs no unpacking
    base = NativeBase(instructions, True, [matrix], matrix, tied=True)
    x = torch.randn(96, _SIDE)
    return _per_second(2 * len(x) * 4 * _SIDE**2, lambda: base.head(x))


def measure_peaks(base: Json) -> Json:
    """With as many threads as a hub that was started here would have, and in the arithmetic of this one."""
    import torch

    large = torch.ones(_READ_BYTES // 4 // _SIDE, _SIDE)
    square = torch.ones(_SIDE, _SIDE)
    read = max(_per_second(_READ_BYTES, work) for work in (large.sum, lambda: large @ square[0]))
    kernel = re.search(r"((?:avx|neon)[\w-]*) kernel", base["runner"]) if "integer" in base["precision"] else None
    operations = _integer_operations(kernel[1]) if kernel else _per_second(2 * _SIDE**3, lambda: square @ square)
    return {
        "bytes_per_second": read,
        "operations_per_second": operations,
        "arithmetic": "16-bit integers" if kernel else "float32",
    }


@dataclass(frozen=True)
class Weights:
    """The base's linear modules. Adapters, attention and experts are left out, so a share is a lower bound."""

    projections: int
    head: int
    bytes_per_step: float

    @classmethod
    def of(cls, base: Json, modules: list[Json]) -> "Weights":
        sizes = [(module["path"], module["inputs"] * module["outputs"]) for module in modules]
        projections = sum(size for path, size in sizes if re.search(r"\.\d+\.", path))
        head = sum(size for path, size in sizes if path.endswith("lm_head"))
        if os.path.isfile(base["source"]):  # a GGUF file
            return cls(projections, head, os.path.getsize(base["source"]))
        native = "kernel" in base["runner"]
        dense_bits = 16 if native else _BITS.get(base["dtype"], 16)
        head_bits = 4 if native else dense_bits  # greedy rows read the head's sketch
        return cls(projections, head, (projections * _BITS.get(base["quant"], dense_bits) + head * head_bits) / 8)


def shares(peaks: Json, weights: Weights, figures: Json) -> Json:
    """`figures` are a run's, with the hub's counts of its steps and rows."""
    operations = 2 * (figures["rows"] * weights.projections + figures["tokens"] * weights.head)
    return {
        "bandwidth_share": figures["steps"] * weights.bytes_per_step / figures["seconds"] / peaks["bytes_per_second"],
        "arithmetic_share": operations / figures["seconds"] / peaks["operations_per_second"],
    }
