"""What some sequences will hold once the tokens that they have now are computed."""

from collections.abc import Mapping

from adapter_hub.core.steps import blocks_for
from adapter_hub.engine.block_table import BlockTable
from adapter_hub.engine.blocks import BlockKey, BlockPool
from adapter_hub.engine.sequence import Sequence
from adapter_hub.engine.windows import WindowCache


class _Tally:
    """For one store. A block that several share counts once, whether it is stored already or still to come."""

    def __init__(self, pool: BlockPool, room: int, windows: WindowCache | None = None) -> None:
        self._pool, self._room, self._windows = pool, room, windows
        self._shared: set[int | BlockKey] = set()
        self._own = 0

    def add(self, table: BlockTable, tokens: int) -> None:
        shared, own = self._needs(table, tokens)
        self._shared.update(shared)
        self._own += own + 1  # and one to grow into, or the next token could preempt it

    def fits(self, table: BlockTable, tokens: int) -> bool:
        shared, own = self._needs(table, tokens)
        added = own + len(set(shared) - self._shared)
        return len(self._shared) + self._own + added <= self._room

    def _needs(self, table: BlockTable, tokens: int) -> tuple[list[int | BlockKey], int]:
        """The blocks that others could share, by number or else by key, and how many more."""
        first = self._windows.first_needed(tokens - 1) if self._windows else 0
        shared: list[int | BlockKey] = [*(table.window_blocks if self._windows else table.blocks)[first:]]
        ahead = table.reusable()
        for key in map(table.key, range(max(first, ahead.start), ahead.stop)):
            shared.append(key if (block := self._pool.find(key)) is None else block)
        return shared, max(0, blocks_for(tokens) - first - len(shared))


class Reservation:
    def __init__(
        self, tables: Mapping[Sequence, BlockTable], pool: BlockPool, windows: WindowCache | None, step_tokens: int
    ) -> None:
        self._tables, self._tallies = tables, [_Tally(pool, pool.size)]
        if windows:  # during a step, a prompt holds its window and the whole of its chunk
            room = windows.pool.size - min(blocks_for(step_tokens), windows.pool.size // 4)
            self._tallies.append(_Tally(windows.pool, room, windows))

    def add(self, sequence: Sequence) -> None:
        for tally in self._tallies:
            tally.add(self._tables[sequence], len(sequence.tokens))

    def fits(self, sequence: Sequence) -> bool:
        return all(tally.fits(self._tables[sequence], len(sequence.tokens)) for tally in self._tallies)
