"""The token-level job that every dialect becomes, and what comes back from it."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from msgspec import Struct

from adapter_hub.core.adapters import AdapterHandle, BaseInfo
from adapter_hub.core.images import PlacedImage
from adapter_hub.core.models import LogprobsMode
from adapter_hub.errors import HubError


@dataclass(frozen=True)
class Sampling:
    """How a job chooses each token: `SamplingOptions` with every default filled in."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    banned: tuple[tuple[int, ...], ...] = ()  # the last token of each never follows the others, prompt included
    banned_first: tuple[int, ...] = ()  # never the first token generated
    seed: int | None = 0  # None if the request gave none
    temperature_last: bool = False  # as llama-server samples: truncate first, then apply the temperature
    logprobs_mode: LogprobsMode = "raw_logprobs"


class Constraint(Protocol):
    """One sequence's place in its grammar."""

    def allowed(self) -> bytes:
        """One bit for each token id, lowest bit first."""

    def advance(self, token: int) -> None: ...


class Grammar(Protocol):
    def compile(self) -> None:
        """Blocks the first time in each process."""

    def start(self) -> Constraint: ...


Reduction = Literal["first", "last", "max", "sum", "weighted_sum"]  # a position's weight is its number, from 1


@dataclass(frozen=True)
class Pooling:
    """Asks for the final hidden states of a prompt, from `start` to its end, as one vector for each reduction."""

    start: int
    reductions: tuple[Reduction, ...]

    def join(self, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        """The vectors of two neighbouring chunks as those of one. All three are [reductions, hidden]."""
        joined = {"first": earlier, "last": later, "max": np.maximum(earlier, later)}
        total = earlier + later
        return np.stack([joined.get(reduction, total)[row] for row, reduction in enumerate(self.reductions)])


@dataclass(frozen=True)
class Job:
    """One sequence for an engine to run: token ids in, and tokens out. It knows nothing of text or of HTTP."""

    prompt: list[int]
    max_tokens: int
    adapter: AdapterHandle | None = None  # a lease: the weights stay readable while the job is held
    sampling: Sampling = field(default_factory=Sampling)
    end_ids: frozenset[int] = frozenset()
    min_tokens: int = 0  # `end_ids` cannot be chosen until this many tokens are written
    vocab_limit: int | None = None  # ids from here on mean nothing to this model's tokenizer
    top_logprobs: int | None = None  # None asks for no log-probabilities at all
    watch_ids: Sequence[int] = ()  # report these ids' log-probabilities at each generated token
    score_from: int | None = None  # score the prompt's tokens from this position, at least 1
    pooling: Pooling | None = None  # for a job with no `max_tokens`
    grammar: Grammar | None = None
    images: tuple[PlacedImage, ...] = ()
    use_cache: bool = True
    background: bool = False
    cache_salt: bytes = b""  # whatever shapes the keys and values besides the weights and the token ids
    request: str | None = None  # jobs that name the same request share one request's part of the batch
    tenant: str | None = None  # the API key's name; tenants share the batch evenly, whatever they send
    priority: int = 0  # lower goes first, as in vLLM
    precision: str | None = None  # which of the base's weights; None for those loaded at start-up
    adapter_from: int = 0  # where in the prompt an aLoRA is invoked; the positions before it are the base's

    @property
    def digest(self) -> str | None:
        """Names the weights on the device."""
        return self.adapter.digest if self.adapter else None


class PackedAlternatives:
    """Ids and their log-probabilities in two arrays.

    As millions of tuples they take ten times the memory, which Python seldom gives back.
    """

    def __init__(self, pairs: Iterable[tuple[int, float]]) -> None:
        ids, logprobs = zip(*pairs, strict=True)
        self._ids = array("I", ids)
        self._logprobs = array("d", logprobs)

    def __len__(self) -> int:
        return len(self._ids)

    def __iter__(self) -> Iterator[tuple[int, float]]:
        return zip(self._ids, self._logprobs, strict=True)


class Token(Struct, gc=False):
    """A token and its log-probabilities: the model's own, unless a generated token's are asked for as sampled."""

    id: int
    logprob: float = 0.0
    top: Sequence[tuple[int, float]] | PackedAlternatives = ()
    watched: Sequence[float] = ()
    rank: int = 0  # of a prompt's token, from 1, if its job has `top_logprobs`


FinishReason = Literal["stop", "length", "cancelled", "error"]


class Progress(Struct, gc=False):
    """What one step added to a job. The last one, and only that, has a `finish`."""

    tokens: Sequence[Token] = ()
    scores: Sequence[Token] = ()
    cached: int = 0
    queued: float = 0.0  # seconds before its first step
    finish: FinishReason | None = None
    error: HubError | None = None
    pooled: np.ndarray | None = None  # [reductions, hidden], in the only one that a job with `pooling` gets
    loading: float = 0.0  # of `queued`, the seconds for which it had a slot and waited for its adapter


Sink = Callable[[Progress], None]
Cancel = Callable[[], None]


class EngineStats(Struct):
    engines: int = 1
    running: int = 0
    waiting: int = 0
    steps: int = 0
    step_sequences: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    adapter_loads: int = 0
    adapter_bytes: int = 0
    kv_used_bytes: int = 0
    kv_cached_bytes: int = 0
    kv_total_bytes: int = 0
    resident: list[str] = []


# These only rise. The others tell how things stand now.
COUNTERS = (
    "steps",
    "step_sequences",
    "prompt_tokens",
    "cached_tokens",
    "generated_tokens",
    "drafted_tokens",
    "accepted_tokens",
    "preemptions",
    "adapter_loads",
)


class Backend(Protocol):
    """Runs jobs on one base: an engine in this process or in one of its own, or replicas of one on Ray."""

    @property
    def info(self) -> BaseInfo: ...

    @property
    def failure(self) -> str | None: ...

    def submit(self, job: Job, sink: Sink) -> Cancel:
        """Queues a job, and never blocks. `sink` may be called on any thread."""

    def pin(self, adapters: Sequence[tuple[AdapterHandle, str | None]]) -> None:
        """Keep exactly these adapters pinned to the device, each on the base's weights of that precision."""

    def forget(self, digest: str) -> None: ...

    def stats(self) -> EngineStats: ...

    @property
    def asleep(self) -> bool: ...

    def sleep(self) -> None:
        """Blocks until running jobs have ended and the KV cache is freed. New jobs wait for `wake`."""

    def wake(self) -> None:
        """Takes the KV cache's memory again, and lets jobs run. Blocks."""

    def close(self) -> None: ...
