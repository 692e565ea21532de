"""KV blocks, and the prefix cache that keeps full ones after their sequences end."""

from collections import Counter, OrderedDict

# The weights' digest, and a hash of the cache salt and every token up to the block's end.
BlockKey = tuple[str | None, bytes]


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._untouched = 0  # blocks from here on were never written, and cost no memory on a CPU
        self._free: list[int] = []
        self._users: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unused, least recently used first
        self._block_of: dict[BlockKey, int] = {}
        self._key_of: dict[int, BlockKey] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def cached(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return self.size - self.used

    def take(self) -> int:
        if self._free:
            block = self._free.pop()
        elif self._untouched < self.size:
            block, self._untouched = self._untouched, self._untouched + 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self._users[block] = 1
        return block

    def find(self, key: BlockKey) -> int | None:
        return self._block_of.get(key)

    def is_published(self, block: int) -> bool:
        return block in self._key_of

    def share(self, key: BlockKey) -> int:
        block = self._block_of[key]
        self._idle.pop(block, None)
        self._users[block] += 1
        return block

    def publish(self, block: int, key: BlockKey) -> None:
        if key not in self._block_of:
            self._block_of[key], self._key_of[block] = block, key

    def release(self, blocks: list[int], is_wanted: bool = True) -> None:
        """Published blocks stay cached. Those that are not wanted are the first to make room."""
        for block in reversed(blocks):  # so that a prefix outlives the blocks that need it
            self._users[block] -= 1
            if self._users[block]:
                continue
            del self._users[block]
            if block in self._key_of:
                self._idle[block] = None
                self._idle.move_to_end(block, last=is_wanted)
            else:
                self._free.append(block)

    def discard(self, key: BlockKey) -> None:
        """Unless it is in use."""
        if (block := self._block_of.get(key)) is not None and block in self._idle:
            del self._idle[block], self._block_of[key], self._key_of[block]
            self._free.append(block)

    def forget(self, digest: str) -> None:
        for key in [key for key in self._block_of if key[0] == digest]:
            self.discard(key)
