"""Blocks for layers with a sliding window. A sequence holds only those that its next token can see."""

from adapter_hub.core.steps import BLOCK, blocks_for
from adapter_hub.engine.block_table import BlockTable
from adapter_hub.engine.blocks import BlockPool

PASSED = -1


class WindowCache:
    def __init__(self, window: int, blocks: int) -> None:
        self._window, self.pool = window, BlockPool(blocks)

    def first_needed(self, position: int) -> int:
        """The first block that the token at this position sees."""
        return max(0, position - self._window + 1) // BLOCK

    def missing(self, table: BlockTable, tokens: int) -> int:
        return max(0, blocks_for(tokens) - len(table.window_blocks))

    def grow(self, table: BlockTable, tokens: int) -> None:
        table.window_blocks += [self.pool.take() for _ in range(self.missing(table, tokens))]

    def resume(self, table: BlockTable, end: int) -> None:
        """Goes on after block `end`, whose window must be held or cached."""
        self.slide(table, end * BLOCK)
        ahead = range(len(table.window_blocks), end)
        table.window_blocks += [self.pool.share(table.key(index)) for index in ahead]

    def slide(self, table: BlockTable, position: int) -> None:
        """What it lets go of stays cached, but makes room first unless a resume point needs it.

        Otherwise one long prompt would push out the ends of all other conversations.
        """
        blocks, first = table.window_blocks, self.first_needed(position)
        for index in range(table.passed, min(first, len(blocks))):
            is_wanted = any(self.first_needed(point * BLOCK) <= index < point for point in table.resume_points)
            self.pool.release([blocks[index]], is_wanted)
            blocks[index] = PASSED
        blocks += [PASSED] * (first - len(blocks))
        table.passed = first

    def free(self, table: BlockTable) -> None:
        self.pool.release(table.window_blocks[table.passed :])
        table.window_blocks, table.passed = [], 0
