"""Slots for running states, and the saved states that a prefix hit needs.

A state is saved by publishing its slot where a step ends on a block's edge. That slot is then never
written again, so whoever goes on from it moves to another. A sequence holds one slot at a time.
"""

from adapter_hub.core.steps import BLOCK, StateSlots
from adapter_hub.engine.block_table import BlockTable
from adapter_hub.engine.blocks import BlockPool


class StateCache:
    def __init__(self, slots: int) -> None:
        self.pool = BlockPool(slots)

    def resume(self, table: BlockTable, end: int) -> None:
        self._release(table)
        slot = self.pool.share(table.key(end - 1))
        table.state = StateSlots(slot, slot)

    def make_writable(self, table: BlockTable, computed: int) -> None:
        source = table.state.target if table.state else None
        if source is not None and not self.pool.is_published(source):
            table.state = StateSlots(source, source)
            return
        if source is not None:
            is_wanted = computed // BLOCK in table.resume_points
            self._release(table, is_wanted)
            if table.passing_save:
                self.pool.discard(table.passing_save)
            table.passing_save = None if is_wanted else table.key(computed // BLOCK - 1)
        table.state = StateSlots(source, self.pool.take())

    def publish(self, table: BlockTable, computed: int) -> None:
        if table.state and computed % BLOCK == 0:
            self.pool.publish(table.state.target, table.key(computed // BLOCK - 1))

    def free(self, table: BlockTable) -> None:
        """Its last save is where the next turn of a chat, or its own return from preemption, goes on."""
        self._release(table)
        if table.passing_save and self.pool.find(table.passing_save) is not None:
            self.pool.release([self.pool.share(table.passing_save)])
        table.passing_save = None

    def _release(self, table: BlockTable, is_wanted: bool = True) -> None:
        if table.state:
            self.pool.release([table.state.target], is_wanted)
            table.state = None
