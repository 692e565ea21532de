"""Where one sequence's keys and values lie, and what names each full block in the prefix cache."""

from array import array

from blake3 import blake3

from adapter_hub.core.images import image_salt
from adapter_hub.core.steps import BLOCK, StateSlots
from adapter_hub.engine.blocks import BlockKey
from adapter_hub.engine.sequence import Sequence


class BlockTable:
    def __init__(self, sequence: Sequence, is_cached: bool) -> None:
        self.blocks: list[int] = []
        self.window_blocks: list[int] = []
        self.passed = 0  # window blocks that were let go of
        self.state: StateSlots | None = None
        self.passing_save: BlockKey | None = None  # its latest saved state, until the next replaces it
        # In blocks: where another sequence is likely to go on from this one's windows and state.
        first_wanted = (sequence.job.score_from, len(sequence.job.prompt) if sequence.job.max_tokens else None)
        self.resume_points = self.own_points = tuple((end - 1) // BLOCK for end in first_wanted if end)
        self.is_cached = is_cached
        self._sequence = sequence
        self._keys: list[BlockKey] = []

    def key(self, index: int) -> BlockKey:
        """Chained, since a block's keys and values depend on every token before it."""
        job, tokens, keys = self._sequence.job, self._sequence.tokens, self._keys
        while len(keys) <= index:
            before = keys[-1][1] if keys else blake3(job.cache_salt).digest()
            start, end = len(keys) * BLOCK, (len(keys) + 1) * BLOCK
            own = array("I", tokens[start:end]).tobytes() + image_salt(job.images, start, end)
            keys.append((job.digest, blake3(before + own).digest()))
        return keys[index]

    def reusable(self) -> range:
        """The blocks to come for which a cached copy would do.

        A position whose logits are wanted must be computed.
        """
        sequence = self._sequence
        if not self.is_cached or sequence.computed % BLOCK:
            return range(0)
        first_wanted = (sequence.score_from or len(sequence.tokens)) - 1
        return range(sequence.computed // BLOCK, first_wanted // BLOCK)
