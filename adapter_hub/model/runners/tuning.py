"""Times Triton's kernels against what they would replace, on this card, and keeps the faster."""

import itertools
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from adapter_hub.core.adapters import BaseInfo
from adapter_hub.core.steps import Capacity, Chunk
from adapter_hub.model.architecture import GROUPS
from adapter_hub.model.batch import Batch
from adapter_hub.model.device import synchronize
from adapter_hub.model.kernels.interface import Kernels, Product
from adapter_hub.model.runners import graphs
from adapter_hub.model.runners.decoder import LayerDecoder
from adapter_hub.model.runners.device_base import DeviceBase
from adapter_hub.model.runners.packed import Decoder
from adapter_hub.model.runners.probes import decode_step, probe_chunk, probe_tokens, probe_weights

PRODUCT_ROWS = (1, 4, 8, 16, 32, 64, 128, 256, 1024)  # each stands for the counts down to the one before


def seconds(work: Callable[[], object], device: torch.device, runs: int = 3) -> float:
    """The best of a few runs, after one that compiles and warms up."""
    times = []
    for _ in range(runs + 1):
        synchronize(device)
        began = time.perf_counter()
        work()
        synchronize(device)
        times.append(time.perf_counter() - began)
    return min(times[1:])


@dataclass(frozen=True)
class ProductByRows:
    products: Sequence[Product]  # for each of PRODUCT_ROWS

    def __call__(self, x: Tensor) -> Tensor:
        return self.products[min(bisect_left(PRODUCT_ROWS, len(x)), len(PRODUCT_ROWS) - 1)](x)


@dataclass(frozen=True)
class Tuning:
    """What serves, and in words where that is not Triton."""

    products: Sequence[Product]
    short_steps: Kernels
    long_steps: Kernels
    exceptions: tuple[str, ...] = ()


class Tuner:
    def __init__(self, base: DeviceBase, info: BaseInfo, capacity: Capacity, graph_rows: int) -> None:
        """Steps of up to `graph_rows` will be replayed, so what their launches cost does not count."""
        self._base, self._info, self._capacity, self._graph_rows = base, info, capacity, graph_rows

    def tune(self, triton: Tuning, reference: Tuning) -> Tuning:
        products, exceptions = self._products(triton.products, reference.products)
        tokens = probe_tokens(min(1000, self._info.context), self._info.vocab)
        store = self._capacity.blocks
        decoding = decode_step(["probe"], min(16, self._capacity.max_sequences), tokens, store)
        start = max(0, len(tokens) - self._capacity.step_tokens)
        reading = [*decoding, probe_chunk(len(decoding), "probe", tokens, start, len(tokens), store)]
        chosen = []
        for name, chunks in (("short", decoding), ("long", reading)):
            chosen.append(kernels := self._fastest(products, triton.short_steps, reference.short_steps, chunks))
            parts = zip(("attention", "LoRA"), kernels, triton.short_steps, strict=True)
            exceptions += [f"torch's {part} in {name} steps" for part, used, own in parts if used is not own]
        return Tuning(products, chosen[0], chosen[1], tuple(exceptions))

    def _products(self, triton: Sequence[Product], reference: Sequence[Product]) -> tuple[list[Product], list[str]]:
        """Each kind of product is timed over all layers, as one matrix alone would stay in the cache."""
        products, lost = list(reference), set()
        for kind, group in enumerate(GROUPS):
            places = [at for at in range(kind, len(products), len(GROUPS)) if triton[at] is not reference[at]]
            if not places:
                continue
            winners = []
            for rows in PRODUCT_ROWS:
                inputs = self._base.linears[group.start].weight.shape[1]
                x = torch.zeros(rows, inputs, device=self._base.device, dtype=self._base.dtype).normal_()
                own, other = (self._time_products([side[at] for at in places], x) for side in (triton, reference))
                winners.append(triton if own <= other else reference)
                if other < own:
                    lost.add((kind, rows))
            for at in places:
                products[at] = ProductByRows([side[at] for side in winners])
        sizes = len(GROUPS) * len(PRODUCT_ROWS)
        return products, [f"bitsandbytes for {len(lost)} of {sizes} sizes of product"] if lost else []

    def _time_products(self, products: list[Product], x: Tensor) -> float:
        def work() -> None:
            for product in products:
                product(x)

        replayed = len(x) <= self._graph_rows
        return seconds(graphs.Recorder().capture(work)[0] if replayed else work, x.device)

    def _fastest(self, products: list[Product], triton: Kernels, reference: Kernels, chunks: list[Chunk]) -> Kernels:
        base, batch = self._base, Batch(chunks)
        x = torch.zeros(batch.rows, base.shape.hidden, device=base.device, dtype=base.dtype).normal_()
        loras = probe_weights(self._info, rank=16, seed=0).projections

        def cost(kernels: Kernels) -> float:
            eager = LayerDecoder(base, products, lambda _: kernels)
            eager.install("probe", eager.stage(loras))
            replayed = kernels == triton and batch.rows <= self._graph_rows
            decoder: Decoder = graphs.GraphDecoder(eager, (batch.rows,)) if replayed else eager
            return seconds(lambda: decoder.forward(x.clone(), batch), base.device)

        return min(itertools.starmap(Kernels, itertools.product(*zip(triton, reference, strict=True))), key=cost)
