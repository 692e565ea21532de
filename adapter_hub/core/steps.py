"""What the engine asks of a runner."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from msgspec import Struct

from adapter_hub.core.adapters import AdapterData, BaseInfo, Manifest
from adapter_hub.core.images import ImageRows
from adapter_hub.core.jobs import Job, Token

BLOCK = 16  # tokens in a KV block


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


class StateSlots(NamedTuple):
    """Where a recurrent state lies before a step, and after it. All sources are read before any target is written."""

    source: int | None  # None at the start of a sequence
    target: int


class Chunk(Struct, gc=False):
    """One sequence's share of a step: `history[start:end]`, and then its `draft` tokens.

    The engine changes `history` and the block lists once `launch` has returned.
    """

    key: int
    job: Job  # before an aLoRA's invocation, a copy with no adapter
    history: list[int]
    start: int
    end: int
    blocks: list[int]
    # Its one token is not in `history` yet: it is the one that the runner's last launch samples for this key.
    awaits_token: bool = False
    draft: list[int] = []
    score_from: int | None = None
    pool_from: int | None = None
    allowed: bytes | None = None  # the grammar's mask
    window_blocks: list[int] | None = None  # like `blocks`, for layers with a window; -1 where it has passed
    state: StateSlots | None = None
    image_rows: ImageRows | None = None  # the runner's own note

    @property
    def tokens(self) -> list[int]:
        """An awaited token is 0 here, for the runner to fill in on the device."""
        if self.awaits_token:
            return [0]
        return self.history[self.start : self.end] + self.draft

    @property
    def size(self) -> int:
        return self.end - self.start + len(self.draft)

    @property
    def scored(self) -> range:
        """The positions whose logits score the prompt token after them."""
        if self.score_from is None:
            return range(0)
        return range(max(self.start, self.score_from - 1), min(self.end, len(self.job.prompt) - 1))

    @property
    def pooled(self) -> range:
        """The positions whose final hidden states go into the job's pooling."""
        return range(0) if self.pool_from is None else range(max(self.start, self.pool_from), self.end)

    @property
    def first_wanted(self) -> int:
        """The position from which final hidden states are read. It is at most the last before the draft."""
        wanted = self.scored or self.pooled
        return wanted.start if wanted else self.end - 1

    @property
    def sampled(self) -> range:
        """The positions whose logits choose a new token."""
        if self.end < len(self.history) or not self.job.max_tokens:
            return range(0)
        return range(self.end - 1, self.end + len(self.draft))


class Outcome(Struct, gc=False):
    scores: list[Token] = []
    tokens: list[Token] = []
    finite: bool = True
    pooled: np.ndarray | None = None  # [reductions, hidden], of this chunk alone


class LaunchedStep(Protocol):
    def collect(self) -> list[Outcome]:
        """Waits for the device. There is an outcome for each chunk, in their order."""


@dataclass(frozen=True)
class Capacity:
    max_sequences: int
    step_tokens: int
    blocks: int
    block_bytes: int
    shares_blocks: bool
    draft_rows: int  # a step may grow to this many rows with draft tokens
    # Layers with a sliding window have a store of their own, and so have layers with a recurrent state.
    window: int = 0  # tokens
    window_blocks: int = 0
    window_block_bytes: int = 0
    states: int = 0  # slots; at least `max_sequences`, if any
    state_bytes: int = 0
    chunked_prefill: bool = True  # if not, every chunk but a sequence's first must be one token
    overlaps: bool = False  # `launch` returns before the device is done, so the next step can be prepared meanwhile


class Runner(Protocol):
    """A model on its device, which holds adapters and runs steps.

    Only `stage` may be called off the device thread. Any method may raise `OutOfMemory` or `DeviceLost`.
    """

    @property
    def info(self) -> BaseInfo: ...

    @property
    def capacity(self) -> Capacity: ...

    def footprint(self, manifest: Manifest) -> int:
        """The bytes that an adapter should hold once installed, from its shapes alone."""

    def stage(self, data: AdapterData) -> Any:
        """Do the part of loading an adapter that needs no device."""

    def install(self, digest: str, staged: Any) -> int:
        """Returns the bytes that the adapter now holds."""

    def evict(self, digest: str) -> None: ...

    def launch(self, chunks: list[Chunk]) -> LaunchedStep:
        """Starts a step. At most two are in flight, and they are collected in order."""

    def release(self, key: int) -> None:
        """Drop whatever is held for one sequence outside its blocks. A step with it may be in flight."""

    def sleep(self) -> None:
        """Give back the KV cache's memory, and lose what it holds. No step may run until `wake`."""

    def wake(self) -> None:
        """Take that memory again. If this raises, the runner still sleeps."""
