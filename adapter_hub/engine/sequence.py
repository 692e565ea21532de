import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from adapter_hub.core.jobs import Constraint, Job, Sink
from adapter_hub.engine.drafts import Drafter

RequestKey = str | int


@dataclass(eq=False)
class Sequence:
    """A job on its way through the engine."""

    key: int
    job: Job
    sink: Sink
    request: RequestKey = field(init=False)
    tokens: list[int] = field(init=False)
    computed: int = 0  # tokens whose keys and values are stored
    scored: int = 0
    reached: int = 0  # the most that `computed` has been; preemption sets only `computed` back
    cached: int = 0  # prompt tokens that came from the prefix cache
    constraint: Constraint | None = None
    drafter: Drafter = field(default_factory=Drafter)
    arrived: float = field(default_factory=time.perf_counter)
    queued: float = 0.0
    lone_failures: int = 0

    def __post_init__(self) -> None:
        self.request = self.job.request or self.key
        self.tokens = self.job.prompt  # a request's samples share it until each writes a token

    def extend(self, ids: Iterable[int]) -> None:
        if self.tokens is self.job.prompt:
            self.tokens = self.tokens.copy()
        self.tokens += ids

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def score_from(self) -> int | None:
        start = self.job.score_from
        return None if start is None or start + self.scored >= len(self.job.prompt) else start + self.scored
