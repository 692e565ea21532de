import time
from array import array
from dataclasses import dataclass, field

from blake3 import blake3

from adapter_hub.core.jobs import Constraint, Job, Sink
from adapter_hub.core.steps import BLOCK
from adapter_hub.engine.blocks import BlockKey
from adapter_hub.engine.drafts import Drafter


@dataclass(eq=False)
class Sequence:
    """A job on its way through the engine."""

    key: int
    job: Job
    sink: Sink
    tokens: list[int]
    computed: int = 0  # tokens whose keys and values are stored
    scored: int = 0
    reached: int = 0  # the most that `computed` has been; a pause sets only `computed` back
    cached: int = 0  # prompt tokens that came from the prefix cache
    blocks: list[int] = field(default_factory=list)
    constraint: Constraint | None = None
    drafter: Drafter = field(default_factory=Drafter)
    arrived: float = field(default_factory=time.perf_counter)
    queued: float = 0.0
    lone_failures: int = 0
    _block_keys: list[BlockKey] = field(default_factory=list)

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

    def block_key(self, index: int) -> BlockKey:
        while len(keys := self._block_keys) <= index:
            tokens = array("I", self.tokens[len(keys) * BLOCK : (len(keys) + 1) * BLOCK]).tobytes()
            keys.append((self.job.digest, blake3((keys[-1][1] if keys else b"") + tokens).digest()))
        return self._block_keys[index]

    def next_reusable_key(self) -> BlockKey | None:
        """The next block's key, if a cached copy would do: a position whose logits are wanted must be computed."""
        reusable = (self.score_from or len(self.tokens)) - 1
        if not self.job.use_cache or self.computed % BLOCK or self.computed + BLOCK > reusable:
            return None
        return self.block_key(self.computed // BLOCK)
