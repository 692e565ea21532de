"""Short steps as CUDA graphs: one for each row count, all captured at start-up and on waking.

A graph holds only addresses. Lengths, block tables and adapters reach it through buffers that each
step fills, so nothing that happens while serving calls for another.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from adapter_hub.model.batch import Batch
from adapter_hub.model.device import for_upload
from adapter_hub.model.kernels.interface import PADDED_RANK, Upload
from adapter_hub.model.runners.decoder import LayerDecoder

T = TypeVar("T")
_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)


def graph_sizes(most_rows: int) -> tuple[int, ...]:
    return _SIZES[: bisect_left(_SIZES, most_rows) + 1]


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


class Recorder:
    """Its graphs share their working memory, so a result lasts only until the next replay."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Returns what replays `work`, and the result that each replay overwrites."""
        work()  # kernels compile and libraries set themselves up, which cannot be captured
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            result = work()
        return graph.replay, result


class Graph:
    def __init__(self, decoder: LayerDecoder, rows: int, recorder: Recorder) -> None:
        self._decoder, self._rows = decoder, rows
        self._buffers: list[Tensor] = []
        base = decoder.base
        self._x = torch.zeros(rows, base.shape.hidden, device=base.device, dtype=base.dtype)
        plan = decoder.plan(Batch([], padded=rows), self._allocate)
        self._replay, self._hidden = recorder.capture(lambda: decoder.run(self._x, plan))

    def _allocate(self, values: np.ndarray, capacity: int = 0) -> Tensor:
        shape = (max(len(values), capacity), *values.shape[1:])
        self._buffers.append(torch.zeros(shape, dtype=torch.long, device=self._x.device))
        return self._buffers[-1]

    def _refill(self) -> Upload:
        buffers = iter(self._buffers)

        def upload(values: np.ndarray, capacity: int = 0) -> Tensor:
            buffer = next(buffers)
            buffer[: len(values)].copy_(for_upload(values, buffer.device), non_blocking=True)
            return buffer

        return upload

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        self._x[: batch.rows].copy_(x)
        self._decoder.plan(Batch(batch.chunks, padded=self._rows), self._refill())
        self._replay()
        return self._hidden[: batch.rows]


class GraphDecoder:
    def __init__(self, decoder: LayerDecoder, sizes: tuple[int, ...]) -> None:
        self._eager, self._sizes, self.storage = decoder, sizes, decoder.storage
        self.stage, self.install, self.evict = decoder.stage, decoder.install, decoder.evict
        self.head, self.head_weight = decoder.head, decoder.head_weight
        self._graphs = self._capture()

    def _capture(self) -> dict[int, Graph]:
        recorder = Recorder()
        # Largest first, so that the others fit in the memory that it leaves.
        return {rows: Graph(self._eager, rows, recorder) for rows in reversed(self._sizes)}

    def sleep(self) -> None:
        self._graphs = {}  # they hold the store's address
        self._eager.sleep()

    def wake(self) -> None:
        self._eager.wake()
        self._graphs = self._capture()

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        rank = max((self._eager.adapters[digest].rank for digest, _ in batch.spans if digest), default=0)
        if batch.rows > self._sizes[-1] or rank > PADDED_RANK:
            return self._eager.forward(x, batch)
        return self._graphs[self._sizes[bisect_left(self._sizes, batch.rows)]](x, batch)
