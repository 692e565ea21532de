"""Which adapters are on the device."""

from collections import OrderedDict
from collections.abc import Callable, Collection
from concurrent.futures import Executor, Future
from typing import Any

from adapter_hub.core.adapters import AdapterHandle
from adapter_hub.core.steps import Runner
from adapter_hub.errors import LimitExceeded
from adapter_hub.settings import MIB


class Residency:
    """Files are read on another thread; only installing them happens between steps."""

    def __init__(self, runner: Runner, budget: int, slots: int, reader: Executor, wake: Callable[[], None]) -> None:
        self._runner, self._budget, self._slots = runner, budget, slots
        self._reader, self._wake = reader, wake
        self._sizes: OrderedDict[str, int] = OrderedDict()  # least recently used first, reads included
        self._reads: dict[str, Future[Any]] = {}
        self.pinned: frozenset[str] = frozenset()
        self.loads = 0

    @property
    def size(self) -> int:
        return sum(self._sizes.values())

    @property
    def resident(self) -> list[str]:
        return [digest for digest in self._sizes if digest not in self._reads]

    def is_ready(self, digest: str | None) -> bool:
        return digest is None or (digest in self._sizes and digest not in self._reads)

    def claim(self, adapter: AdapterHandle, in_use: Collection[str | None]) -> bool:
        """Make room and start reading, unless the room is held by adapters that are in use."""
        if adapter.digest in self._sizes:
            self._sizes.move_to_end(adapter.digest)
            return True
        pinned = [digest for digest in self._sizes if digest in self.pinned]
        if not self._fits(adapter, pinned):
            raise LimitExceeded(
                f"This adapter ({adapter.size / MIB:.0f} MiB) does not fit beside the {len(pinned)} pinned ones "
                f"in --adapter-memory {self._budget / MIB:.0f}MiB and --max-adapters {self._slots}. "
                "Raise those, or unpin an adapter."
            )
        idle = [d for d in self._sizes if d not in in_use and d not in self.pinned and d not in self._reads]
        if not self._fits(adapter, self._sizes.keys() - idle):
            return False
        while not self._fits(adapter, self._sizes):
            self.evict(idle.pop(0))
        self._sizes[adapter.digest] = adapter.size
        self._reads[adapter.digest] = read = self._reader.submit(lambda: self._runner.stage(adapter.read()))
        read.add_done_callback(lambda _: self._wake())
        return True

    def _fits(self, adapter: AdapterHandle, beside: Collection[str]) -> bool:
        size = adapter.size + sum(self._sizes[digest] for digest in beside)
        return len(beside) < self._slots and size <= self._budget

    def install_finished_reads(self) -> dict[str, Exception]:
        """Returns the adapters that could not be loaded."""
        failures = {}
        for digest in [digest for digest, read in self._reads.items() if read.done()]:
            try:
                self._sizes[digest] = self._runner.install(digest, self._reads.pop(digest).result())
                self.loads += 1
            except Exception as error:
                self.evict(digest)
                failures[digest] = error
        return failures

    def evict(self, digest: str) -> None:
        self._reads.pop(digest, None)
        if self._sizes.pop(digest, None) is not None:
            self._runner.evict(digest)

    def evict_idle(self, in_use: Collection[str | None]) -> None:
        for digest in self.resident:
            if digest not in in_use and digest not in self.pinned:
                self.evict(digest)
