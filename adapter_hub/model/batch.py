"""One description of a step, which every decoder and kernel reads."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from adapter_hub.core.images import bidirectional_runs
from adapter_hub.core.steps import BLOCK, Chunk, blocks_for


class Span(NamedTuple):
    """Neighbouring rows of one adapter, or of the base."""

    digest: str | None
    rows: slice


def spans_of(sizes: Iterable[tuple[str | None, int]]) -> Iterator[Span]:
    first = 0
    for digest, run in groupby(sizes, lambda pair: pair[0]):
        rows = slice(first, first + sum(size for _, size in run))
        first = rows.stop
        yield Span(digest, rows)


class Batch:
    """All sequences' new tokens as flat rows, with each adapter's rows together.

    With `padded`, what the kernels plan has the same shapes for every batch of up to that many
    rows, as a CUDA graph needs. The padding belongs to no chunk and no span.
    """

    def __init__(self, chunks: Iterable[Chunk], padded: int = 0) -> None:
        self.chunks = sorted(chunks, key=lambda chunk: chunk.job.digest or "")
        self.padded = padded
        self.window = 0  # if set, the block tables name nothing before this many positions
        self._blocks = [chunk.blocks for chunk in self.chunks]
        self.spans = list(spans_of((chunk.job.digest, chunk.size) for chunk in self.chunks))
        *self.first_rows, self.rows = accumulate((chunk.size for chunk in self.chunks), initial=0)

    def in_window_store(self, window: int, size: int) -> "Batch":
        """The same step for layers with a window. A probe has no blocks there, and wraps its others around."""
        batch = Batch(self.chunks, self.padded)
        batch.window = window
        batch._blocks = [chunk.window_blocks or [block % size for block in chunk.blocks] for chunk in self.chunks]
        return batch

    def causal(self) -> "Batch":
        """The same step for layers in which an image's rows do not see each other."""
        batch = Batch(self.chunks, self.padded)
        batch.last_visible = self.positions
        return batch

    @property
    def tokens(self) -> list[int]:
        return [token for chunk in self.chunks for token in chunk.tokens]

    @cached_property
    def block_tables(self) -> tuple[np.ndarray, list[int]]:
        """Every chunk's blocks end to end, and where each chunk's begin."""
        blocks: list[int] = []
        offsets = []
        for chunk, own in zip(self.chunks, self._blocks, strict=True):
            offsets.append(len(blocks))
            blocks += own[: blocks_for(chunk.start + chunk.size)]
        return np.array(blocks, np.int64), offsets

    @cached_property
    def positions(self) -> np.ndarray:
        starts = [chunk.start - row for chunk, row in zip(self.chunks, self.first_rows, strict=True)]
        return np.arange(self.rows) + self._for_each_row(starts)

    @cached_property
    def last_visible(self) -> np.ndarray:
        """The last position that each row sees: its own, or the end of an image whose rows see each other."""
        last = self.positions.copy()
        for chunk, row in zip(self.chunks, self.first_rows, strict=True):
            own = last[row : row + chunk.size]
            for run in bidirectional_runs(chunk.job.images):
                own[max(0, run.start - chunk.start) : max(0, run.stop - chunk.start)] = min(run.stop, chunk.end) - 1
        return last

    @cached_property
    def is_causal(self) -> bool:
        return np.array_equal(self.last_visible, self.positions)

    @cached_property
    def slots(self) -> np.ndarray:
        """Where each row's key and value go in the KV store."""
        return self.slots_at(self._for_each_row(self.block_tables[1]), self.positions)

    def slots_at(self, table_offsets: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return self.block_tables[0][table_offsets + positions // BLOCK] * BLOCK + positions % BLOCK

    def _for_each_row(self, values: list[int]) -> np.ndarray:
        return np.array(values, np.int64).repeat([chunk.size for chunk in self.chunks])
