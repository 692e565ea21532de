"""The limit on sequences in flight, and each request's share of it."""

import asyncio
import secrets
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

from adapter_hub.errors import LimitExceeded, QueueFull
from adapter_hub.settings import Settings

Submit = Callable[[], bool]  # False if the sequence was cancelled before its turn


@dataclass(eq=False)
class Share:
    """One request's sequences, over all the generations that it starts."""

    id: str = field(default_factory=lambda: secrets.token_hex(8))
    planning: asyncio.Lock = field(default_factory=asyncio.Lock)  # so it holds one helper thread
    open: int = 0
    submitted: int = 0
    backlog: deque[Submit] = field(default_factory=deque)


_current: ContextVar[Share] = ContextVar("share")


def begin_request() -> None:
    """What this task and its child tasks start from now on counts as one request."""
    _current.set(Share())


def current_share() -> Share:
    return _current.get(None) or Share()


class Queue:
    """A request holds a window of places, and its other sequences enter as those end.

    The window is two batches, so that an engine always has the next sequences at hand.
    """

    def __init__(self, settings: Settings) -> None:
        self._limit = limit = settings.max_queue
        slots = settings.max_batch * max(1, settings.replicas)
        self._window = max(1, min(2 * slots, max(slots, limit // 2), limit - 1))
        self.places = 0

    def check_room(self, share: Share, count: int) -> None:
        if count > self._limit:
            raise LimitExceeded(f"This request needs {count} sequences, over --max-queue {self._limit}. Split it up.")
        if self.places + self._added_places(share, count) > self._limit:
            raise QueueFull(f"The queue is at its limit of {self._limit} sequences (--max-queue). Try again shortly.")

    def enter(self, share: Share, submits: list[Submit]) -> None:
        self.places += self._added_places(share, len(submits))
        share.open += len(submits)
        share.backlog += submits
        self._fill_window(share)

    def leave(self, share: Share, count: int, submitted: int) -> None:
        """`count` sequences have ended, of which `submitted` had reached a backend."""
        self.places += self._added_places(share, -count)
        share.open -= count
        share.submitted -= submitted
        self._fill_window(share)

    def _added_places(self, share: Share, count: int) -> int:
        return min(share.open + count, self._window) - min(share.open, self._window)

    def _fill_window(self, share: Share) -> None:
        if not share.open:
            share.backlog.clear()  # cancelled ones, which would keep their adapters open
        while share.backlog and share.submitted < self._window:
            share.submitted += share.backlog.popleft()()
