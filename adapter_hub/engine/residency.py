"""Which adapters are on the device."""

from collections import OrderedDict
from collections.abc import Callable, Collection
from concurrent.futures import Executor, Future
from typing import Any

from adapter_hub.core.adapters import AdapterHandle
from adapter_hub.core.steps import Runner
from adapter_hub.errors import LimitExceeded
from adapter_hub.settings import MIB

InUse = Collection[str | None]


class Residency:
    """Files are read on another thread; only installing them happens between steps."""

    def __init__(self, runner: Runner, budget: int, slots: int, reader: Executor, wake: Callable[[], None]) -> None:
        self._runner, self._budget, self._slots = runner, budget, slots
        self._reader, self._wake = reader, wake
        self._held: OrderedDict[str, None] = OrderedDict()  # least recently used first, reads included
        self._sizes: dict[str, int] = {}  # on the device: estimated, or measured once installed
        self._reads: dict[str, Future[Any]] = {}
        self.pinned: frozenset[str] = frozenset()
        self.loads = 0

    @property
    def size(self) -> int:
        return sum(self._sizes[digest] for digest in self._held)

    @property
    def resident(self) -> list[str]:
        return [digest for digest in self._held if digest not in self._reads]

    def is_ready(self, digest: str | None) -> bool:
        return digest is None or (digest in self._held and digest not in self._reads)

    def has_room(self, adapter: AdapterHandle, in_use: InUse) -> bool:
        """False while adapters that are in use hold the room. Raises if there never will be any."""
        digest = adapter.digest
        if digest in self._held:
            return True
        if digest not in self._sizes:
            self._sizes[digest] = self._runner.footprint(adapter.manifest)
        pinned = self._held.keys() & self.pinned
        if not self._fit({digest, *pinned}):
            raise LimitExceeded(
                f"This adapter ({self._sizes[digest] / MIB:.0f} MiB on the device) does not fit beside "
                f"the {len(pinned)} pinned ones in --adapter-memory {self._budget / MIB:.0f}MiB and "
                f"--max-adapters {self._slots}. Raise those, or unpin an adapter."
            )
        return self._fit({digest, *self._held} - set(self._idle(in_use)))

    def claim(self, adapter: AdapterHandle, in_use: InUse) -> None:
        """Make the room that `has_room` found, and start reading."""
        digest = adapter.digest
        if digest in self._held:
            return self._held.move_to_end(digest)
        self._held[digest] = None
        self._evict_until_fit({digest, *in_use})
        self._reads[digest] = read = self._reader.submit(lambda: self._runner.stage(adapter.read()))
        read.add_done_callback(lambda _: self._wake())

    def finished_reads(self) -> list[str]:
        return [digest for digest, read in self._reads.items() if read.done()]

    def install(self, digest: str, in_use: InUse) -> bool:
        """False if it proved larger than its estimate and the room: it must be claimed again."""
        try:
            self._sizes[digest] = self._runner.install(digest, self._reads.pop(digest).result())
        except Exception:
            self.evict(digest)
            raise
        self.loads += 1
        if not (fits := self._evict_until_fit({digest, *in_use})):
            self.evict(digest)
        return fits

    def evict(self, digest: str) -> None:
        self._reads.pop(digest, None)
        if digest in self._held:
            del self._held[digest]
            self._runner.evict(digest)

    def evict_idle(self, in_use: InUse) -> None:
        for digest in self._idle(in_use):
            self.evict(digest)

    def forget(self, digest: str) -> None:
        self.evict(digest)
        self._sizes.pop(digest, None)

    def _idle(self, in_use: InUse) -> list[str]:
        return [digest for digest in self.resident if digest not in in_use and digest not in self.pinned]

    def _fit(self, digests: Collection[str]) -> bool:
        return len(digests) <= self._slots and sum(self._sizes[digest] for digest in digests) <= self._budget

    def _evict_until_fit(self, in_use: InUse) -> bool:
        for digest in self._idle(in_use):
            if self._fit(self._held):
                break
            self.evict(digest)
        return self._fit(self._held)
