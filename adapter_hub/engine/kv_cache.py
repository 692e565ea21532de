"""The KV cache manager: allocation, prefix hits, publishing and freeing.

Its callers speak of sequences and token counts, never of blocks. There is a store for each kind of
layer: full attention, sliding windows and running states. A prefix hit ends where all of them can go on.
"""

from collections.abc import Hashable

from adapter_hub.core.steps import BLOCK, Capacity, Chunk, blocks_for
from adapter_hub.engine.block_table import BlockTable
from adapter_hub.engine.blocks import BlockPool
from adapter_hub.engine.reservation import Reservation
from adapter_hub.engine.sequence import Sequence
from adapter_hub.engine.states import StateCache
from adapter_hub.engine.windows import WindowCache


class KVCacheManager:
    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._tables: dict[Sequence, BlockTable] = {}
        self.clear()

    def clear(self) -> None:
        """Drops the prefix cache. No sequence may hold any of it."""
        capacity = self._capacity
        self._pool = BlockPool(capacity.blocks)
        self._windows = WindowCache(capacity.window, capacity.window_blocks) if capacity.window else None
        self._states = StateCache(capacity.states) if capacity.states else None
        self._unit_bytes = {self._pool: capacity.block_bytes}
        for store, size in ((self._windows, capacity.window_block_bytes), (self._states, capacity.state_bytes)):
            if store:
                self._unit_bytes[store.pool] = size

    def add(self, sequence: Sequence) -> None:
        is_cached = self._capacity.shares_blocks and sequence.job.use_cache
        self._tables[sequence] = BlockTable(sequence, is_cached)

    def remove(self, sequence: Sequence) -> None:
        self.free(sequence)
        del self._tables[sequence]

    def reservation(self) -> Reservation:
        return Reservation(self._tables, self._pool, self._windows, self._capacity.step_tokens)

    def reuse_prefix(self, sequence: Sequence) -> None:
        """Move `computed` past whatever the cache already has."""
        table = self._tables[sequence]
        if not (ahead := table.reusable()):
            return
        end, matched = self._longest_hit(table, ahead)
        if matched > ahead.start:  # it parts from another text here, and so may the next
            table.resume_points = (*table.own_points, end, matched)
        if end == ahead.start:
            return
        table.blocks += [self._pool.share(table.key(index)) for index in range(ahead.start, end)]
        for store in (self._windows, self._states):
            if store:
                store.resume(table, end)
        sequence.computed = end * BLOCK

    def _longest_hit(self, table: BlockTable, ahead: range) -> tuple[int, int]:
        """In blocks: where every kind of layer can go on, and where full attention alone could."""
        windows, states = self._windows, self._states
        end, last_gap = ahead.start, -1
        for index in ahead:
            if self._pool.find(key := table.key(index)) is None:
                return end, index
            if windows and windows.pool.find(key) is None:
                last_gap = index
            has_window = not windows or last_gap < windows.first_needed((index + 1) * BLOCK)
            if has_window and (not states or states.pool.find(key) is not None):
                end = index + 1
        return end, ahead.stop

    def next_work(self, sequence: Sequence) -> Hashable:
        """Equal for sequences that would next compute the same thing, and can share it instead."""
        table = self._tables[sequence]
        return table.key(ahead[0]) if (ahead := table.reusable()) else sequence

    def cut(self, sequence: Sequence, most: int) -> int:
        """How many of `most` further tokens to compute, so that it and others can still hit the cache."""
        table, computed = self._tables[sequence], sequence.computed
        if self._states and table.is_cached:  # a state can be saved only where a step ends
            most = min([most, *(point * BLOCK - computed for point in table.resume_points if point * BLOCK > computed)])
        if most >= sequence.pending:
            return sequence.pending
        return aligned if (aligned := most - (computed + most) % BLOCK) > 0 else most

    def allocate(self, sequence: Sequence, tokens: int) -> bool:
        """Make room for the first `tokens` tokens, or change nothing and return False."""
        table, windows = self._tables[sequence], self._windows
        missing = blocks_for(tokens) - len(table.blocks)
        if missing > self._pool.available or (windows and windows.missing(table, tokens) > windows.pool.available):
            return False
        table.blocks += [self._pool.take() for _ in range(missing)]
        if windows:
            windows.grow(table, tokens)
        if self._states:
            self._states.make_writable(table, sequence.computed)
        return True

    def can_speculate(self, running: int) -> bool:
        """Whether guesses can be stored, and taken back, without crowding out real tokens."""
        return not self._states and all(pool.available > 2 * running for pool in self._unit_bytes)

    def chunk(self, sequence: Sequence, count: int) -> Chunk:
        """The sequence's next `count` tokens, with where the runner is to store them."""
        start, table = sequence.computed, self._tables[sequence]
        chunk = Chunk(sequence.key, sequence.job, sequence.tokens, start, start + count, table.blocks)
        chunk.window_blocks, chunk.state = table.window_blocks if self._windows else None, table.state
        return chunk

    def publish(self, sequence: Sequence, since: int) -> None:
        """Offer others what was computed from position `since` on, and let go of what a window has passed."""
        table = self._tables[sequence]
        if table.is_cached:
            for index in range(since // BLOCK, sequence.computed // BLOCK):
                self._pool.publish(table.blocks[index], table.key(index))
                if self._windows:
                    self._windows.pool.publish(table.window_blocks[index], table.key(index))
            if self._states:
                self._states.publish(table, sequence.computed)
        if self._windows:
            self._windows.slide(table, sequence.computed)

    def free(self, sequence: Sequence) -> None:
        """What it published stays cached until the memory is needed."""
        table = self._tables[sequence]
        self._pool.release(table.blocks)
        for store in (self._windows, self._states):
            if store:
                store.free(table)
        table.blocks, sequence.computed = [], 0

    def forget(self, digest: str) -> None:
        for pool in self._unit_bytes:
            pool.forget(digest)

    def usage(self) -> dict[str, int]:
        stores = self._unit_bytes.items()
        return {
            "kv_used_bytes": sum(pool.used * size for pool, size in stores),
            "kv_cached_bytes": sum(pool.cached * size for pool, size in stores),
            "kv_total_bytes": sum(pool.size * size for pool, size in stores),
        }
