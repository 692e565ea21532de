"""Decode steps padded to a few fixed shapes, and replayed as CUDA graphs where there is a GPU."""

import logging
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from adapter_hub.model.kernels.attention import Reading, pad_slots

MAX_ROWS = 64
_MAX_CELLS = 1 << 16  # rows times width; past this the arithmetic outweighs the launches that a graph saves

Forward = Callable[[Tensor, Tensor, list[Reading]], Tensor]
log = logging.getLogger(__name__)


def _bucket(size: int) -> int:
    return 1 << (size - 1).bit_length()


class StaticStep:
    """Every row attends on its own, so a guessed token is just one more row."""

    def __init__(self, forward: Forward, like: Tensor, rows: int, width: int) -> None:
        self._forward = forward
        self.x = like.new_zeros(rows, like.shape[1])
        self.described = like.new_zeros(3, rows, dtype=torch.long)
        self.slots = like.new_zeros(rows, width, dtype=torch.long)
        self._graph: torch.cuda.CUDAGraph | None = None

    def compute(self) -> Tensor:
        rows = torch.arange(len(self.x), device=self.x.device)[:, None]
        return self._forward(self.x, self.described, [Reading.of(rows, self.slots, self.described[0])])

    def __call__(self, pool: object) -> Tensor:
        if not self.x.is_cuda:
            return self.compute()
        if self._graph is None:
            self.compute()  # libraries set themselves up on a first call, which cannot be captured
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):  # type: ignore[arg-type]
                self._hidden = self.compute()
            self._graph = graph
        self._graph.replay()
        return self._hidden


class StaticSteps:
    def __init__(self, forward: Forward, spare_slot: int) -> None:
        self._forward, self._spare_slot = forward, spare_slot
        self.steps: dict[tuple[int, int, bool], StaticStep] = {}
        self._generation = -1
        self._pool: object = None
        self.failure: str | None = None

    def run(
        self, x: Tensor, described: np.ndarray, slots: list[np.ndarray], generation: int, base_only: bool
    ) -> Tensor | None:
        """Returns None for a step that should run eagerly. A new `generation` means that buffers have moved."""
        rows, width = _bucket(len(x)), _bucket(max(256, *map(len, slots)))
        if self.failure or rows > MAX_ROWS or rows * width > _MAX_CELLS:
            return None
        if generation != self._generation:
            self.steps, self._generation = {}, generation
            self._pool = torch.cuda.graph_pool_handle() if x.is_cuda else None
        key = (rows, width, base_only)
        step = self.steps[key] = self.steps.get(key) or StaticStep(self._forward, x, rows, width)
        padding = rows - len(x)
        idle = np.tile([[0], [self._spare_slot], [0]], padding)
        step.x[: len(x)] = x
        step.described.copy_(torch.from_numpy(np.concatenate([described, idle], axis=1)), non_blocking=True)
        table = pad_slots(slots + [np.array([self._spare_slot])] * padding, width)
        step.slots.copy_(torch.from_numpy(table), non_blocking=True)
        try:
            return step(self._pool)[: len(x)]
        except RuntimeError as error:
            self.failure, self.steps = str(error).splitlines()[0], {}
            log.warning("Decode steps run eagerly from here on: capturing one failed (%s)", self.failure)
            return None
