"""What the engine asks of a runner."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from adapter_hub.core.adapters import AdapterData, BaseInfo, Manifest
from adapter_hub.core.images import ImageRows
from adapter_hub.core.jobs import Job, Token

BLOCK = 16  # tokens in a KV block


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


class StateSlots(NamedTuple):
    """Where a running state lies before a step, and after it. All sources are read before any target is written."""

    source: int | None  # None at the start of a sequence
    target: int


@dataclass(slots=True)
class Chunk:
    """One sequence's share of a step: `history[start:end]`, and then its guessed `draft`."""

    key: int
    job: Job
    history: list[int]
    start: int
    end: int
    blocks: list[int]
    draft: list[int] = field(default_factory=list)
    score_from: int | None = None
    allowed: bytes | None = None
    window_blocks: list[int] | None = None  # like `blocks`, for layers with a window; -1 where it has passed
    state: StateSlots | None = None
    image_rows: ImageRows | None = None  # the runner's own note

    @property
    def tokens(self) -> list[int]:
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
    def sampled(self) -> range:
        """The positions whose logits choose a new token."""
        if self.end < len(self.history) or not self.job.max_tokens:
            return range(0)
        return range(self.end - 1, self.end + len(self.draft))


@dataclass(slots=True)
class Outcome:
    scores: list[Token] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    finite: bool = True


@dataclass(frozen=True)
class Capacity:
    max_sequences: int
    step_tokens: int
    blocks: int
    block_bytes: int
    shares_blocks: bool
    draft_rows: int  # a step may grow to this many rows with guessed tokens
    # Layers with a sliding window have a store of their own, and so have layers with a running state.
    window: int = 0  # tokens
    window_blocks: int = 0
    window_block_bytes: int = 0
    states: int = 0  # slots; at least `max_sequences`, if any
    state_bytes: int = 0


class Runner(Protocol):
    """Only `stage` may be called off the device thread. Any method may raise `OutOfMemory` or `DeviceLost`."""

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

    def step(self, chunks: list[Chunk]) -> list[Outcome]: ...

    def release(self, key: int) -> None:
        """Drop whatever is held for one sequence outside its blocks."""

    def sleep(self) -> None:
        """Give back the KV store's memory, and lose what it holds. No step may run until `wake`."""

    def wake(self) -> None:
        """Take that memory again. If this raises, the runner still sleeps."""
