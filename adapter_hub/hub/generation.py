"""Jobs in flight, as seen from the event loop."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial

from adapter_hub.core.jobs import Cancel, Progress
from adapter_hub.hub.reply import Delta, Reply
from adapter_hub.hub.requests import Plan


class Doorbell:
    """Wakes the event loop once for a whole step's results, rather than once for each."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._events: deque[asyncio.Event] = deque()
        self._rung = False

    def ring(self, event: asyncio.Event) -> None:
        self._events.append(event)
        if not self._rung:
            self._rung = True
            with suppress(RuntimeError):  # the loop has closed, and nobody is listening
                self._loop.call_soon_threadsafe(self._answer)

    def _answer(self) -> None:
        self._rung = False
        while self._events:
            self._events.popleft().set()


class Generation:
    """Stops its work when it is closed, and at the latest when the task that started it ends."""

    def __init__(self, plans: list[Plan], doorbell: Doorbell, on_end: Callable[[Reply, str], None]) -> None:
        self.replies = [Reply(index, plan) for index, plan in enumerate(plans)]
        self._on_end = on_end
        self._arrived = asyncio.Event()
        self._inbox: deque[tuple[int, Progress]] = deque()  # bounded by max_tokens, so no reader is waited for
        self._open: dict[int, Cancel] = {reply.index: lambda: None for reply in self.replies}
        self._task = asyncio.current_task()
        if self._task:
            self._task.add_done_callback(self.close)
        for index, plan in enumerate(plans):
            sink = partial(_deliver, self._inbox, doorbell, self._arrived, index)
            self._open[index] = plan.model.base.backend.submit(plan.job, sink)

    async def deltas(self) -> AsyncIterator[Delta]:
        outcome = "cancelled"
        try:
            while self._open:
                await self._arrived.wait()
                self._arrived.clear()
                while self._inbox:
                    index, progress = self._inbox.popleft()
                    if index not in self._open:
                        continue
                    if progress.error:
                        outcome = "error"
                        # A copy: raising the original would tie this frame into a cycle, and keep the adapter open.
                        raise type(progress.error)(*progress.error.args)
                    if delta := self.replies[index].take(progress):
                        if delta.finish:
                            self._end(index, delta.finish)
                        yield delta
        finally:
            self.close(outcome=outcome)

    async def wait(self) -> list[Reply]:
        async for _ in self.deltas():
            pass
        return self.replies

    def _end(self, index: int, outcome: str) -> None:
        self._open.pop(index)()
        self._on_end(self.replies[index], outcome)

    def close(self, _: object = None, outcome: str = "cancelled") -> None:
        for index in list(self._open):
            self._end(index, outcome)
        if self._task:
            self._task.remove_done_callback(self.close)
            self._task = None


def _deliver(
    inbox: deque[tuple[int, Progress]],
    doorbell: Doorbell,
    arrived: asyncio.Event,
    index: int,
    progress: Progress,
) -> None:
    inbox.append((index, progress))
    doorbell.ring(arrived)
