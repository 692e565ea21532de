"""The KV cache manager: allocation, prefix hits, publishing and freeing.

Its callers speak of sequences and token counts, never of blocks. So a kind of layer with other
rules, such as a sliding window or a recurrent state, changes these answers and not the scheduler.
"""

from collections.abc import Hashable

from adapter_hub.core.steps import BLOCK, Capacity, Chunk, blocks_for
from adapter_hub.engine.block_table import BlockTable
from adapter_hub.engine.blocks import BlockKey, BlockPool
from adapter_hub.engine.sequence import Sequence


class KVCacheManager:
    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._pool = BlockPool(capacity.blocks)
        self._tables: dict[Sequence, BlockTable] = {}

    def add(self, sequence: Sequence) -> None:
        is_cached = self._capacity.shares_blocks and sequence.job.use_cache
        self._tables[sequence] = BlockTable(sequence, is_cached)

    def remove(self, sequence: Sequence) -> None:
        self.free(sequence)
        del self._tables[sequence]

    def reservation(self) -> "Reservation":
        return Reservation(self._pool, self._tables)

    def reuse_prefix(self, sequence: Sequence) -> None:
        """Move `computed` past whatever the cache already has."""
        table = self._tables[sequence]
        for index in table.reusable():
            if (block := self._pool.share(table.key(index))) is None:
                return
            table.blocks.append(block)
            sequence.computed += BLOCK

    def next_work(self, sequence: Sequence) -> Hashable:
        """Equal for sequences that would next compute the same thing, and can share it instead."""
        table = self._tables[sequence]
        return table.key(ahead[0]) if (ahead := table.reusable()) else sequence

    def aligned(self, sequence: Sequence, count: int) -> int:
        """The most of `count` further tokens after which the sequence can still hit the cache."""
        return count - (sequence.computed + count) % BLOCK

    def allocate(self, sequence: Sequence, tokens: int) -> bool:
        """Make room for the first `tokens` tokens, or change nothing and return False."""
        blocks = self._tables[sequence].blocks
        if (missing := blocks_for(tokens) - len(blocks)) > 0:
            if missing > self._pool.available:
                return False
            blocks += [self._pool.take() for _ in range(missing)]
        return True

    def can_speculate(self, running: int) -> bool:
        """Whether guesses can be stored, and taken back, without crowding out real tokens."""
        return self._pool.available > 2 * running

    def chunk(self, sequence: Sequence, count: int) -> Chunk:
        """The sequence's next `count` tokens, with where the runner is to store them."""
        start, blocks = sequence.computed, self._tables[sequence].blocks
        return Chunk(sequence.key, sequence.job, sequence.tokens, start, start + count, blocks)

    def publish(self, sequence: Sequence, since: int) -> None:
        """Offer others what was computed from position `since` on."""
        table = self._tables[sequence]
        if table.is_cached:
            for index in range(since // BLOCK, sequence.computed // BLOCK):
                self._pool.publish(table.blocks[index], table.key(index))

    def free(self, sequence: Sequence) -> None:
        """What it published stays cached until the memory is needed."""
        table = self._tables[sequence]
        self._pool.release(table.blocks)
        table.blocks, sequence.computed = [], 0

    def forget(self, digest: str) -> None:
        self._pool.forget(digest)

    def clear(self) -> None:
        """Drops the prefix cache. No sequence may hold any of it."""
        self._pool = BlockPool(self._capacity.blocks)

    def usage(self) -> dict[str, int]:
        pool, size = self._pool, self._capacity.block_bytes
        return {
            "kv_used_bytes": pool.used * size,
            "kv_cached_bytes": pool.cached * size,
            "kv_total_bytes": pool.size * size,
        }


class Reservation:
    """What some sequences will hold once the tokens that they have now are computed.

    A block that several share counts once, whether it is stored already or still to come.
    """

    def __init__(self, pool: BlockPool, tables: dict[Sequence, BlockTable]) -> None:
        self._pool, self._tables = pool, tables
        self._shared: set[int | BlockKey] = set()
        self._own = 0

    def add(self, sequence: Sequence) -> None:
        shared, own = self._needs(sequence)
        self._shared.update(shared)
        self._own += own + 1  # and one to grow into, or the next token could preempt it

    def fits(self, sequence: Sequence) -> bool:
        shared, own = self._needs(sequence)
        added = own + len(set(shared) - self._shared)
        return len(self._shared) + self._own + added <= self._pool.size

    def _needs(self, sequence: Sequence) -> tuple[list[int | BlockKey], int]:
        """The blocks that others could share, by number or else by key, and how many more."""
        table = self._tables[sequence]
        shared: list[int | BlockKey] = list(table.blocks)
        for key in map(table.key, table.reusable()):
            shared.append(key if (block := self._pool.find(key)) is None else block)
        return shared, max(0, blocks_for(len(sequence.tokens)) - len(shared))
