"""Jobs in flight, as seen from the event loop."""

import asyncio
import dataclasses
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import suppress
from functools import partial

from adapter_hub.core.jobs import Cancel, Progress
from adapter_hub.errors import HubError
from adapter_hub.hub.queue import Queue, Share
from adapter_hub.hub.reply import Delta, Reply

_TIME_SLICE = 0.002  # seconds for which a backlog of deltas, and their reader, may hold the loop
Inbox = deque[tuple[int, Progress]]


class LoopWaker:
    """Sets events from any thread, waking the event loop once for a whole step's results."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._events: deque[asyncio.Event] = deque()
        self._is_scheduled = False

    def set(self, event: asyncio.Event) -> None:
        self._events.append(event)
        if not self._is_scheduled:
            self._is_scheduled = True
            with suppress(RuntimeError):  # the loop has closed, and nobody is listening
                self._loop.call_soon_threadsafe(self._set_all)

    def _set_all(self) -> None:
        self._is_scheduled = False
        while self._events:
            self._events.popleft().set()


class Generation:
    """Stops its work when it is closed, and at the latest when the task that started it ends.

    A reply changes only when the next delta is asked for. Reading is also what frees places in
    the request's share, so a request that starts several generations must read them all at once.
    """

    def __init__(
        self,
        replies: list[Reply],
        queue: Queue,
        share: Share,
        waker: LoopWaker,
        on_end: Callable[[list[Reply], str], None],
    ) -> None:
        self.replies = replies
        self._queue, self._share, self._waker, self._on_end = queue, share, waker, on_end
        self._arrived = asyncio.Event()
        self._inbox: Inbox = deque()  # bounded by max_tokens, so no reader is waited for
        self._open = {reply.index for reply in replies}
        self._cancels: dict[int, Cancel] = {}
        self._refusal: HubError | None = None
        self._task = asyncio.current_task()
        if self._task:
            self._task.add_done_callback(self.close)
        queue.enter(share, [partial(self._submit, reply.index) for reply in replies])
        if self._refusal:
            self.close(outcome="error")
            raise _copy(self._refusal)

    def _submit(self, index: int) -> bool:
        if index not in self._open or self._refusal:
            return False
        plan = self.replies[index].plan
        job = dataclasses.replace(plan.job, request=self._share.id)
        sink = partial(_deliver, self._inbox, self._waker, self._arrived, index)
        try:
            self._cancels[index] = plan.model.base.backend.submit(job, sink)
        except HubError as error:
            self._refusal = _copy(error)
            sink(Progress(finish="error", error=self._refusal))
        return index in self._cancels

    async def deltas(self) -> AsyncIterator[Delta]:
        outcome = "cancelled"
        try:
            while self._open:
                if self._inbox:
                    await asyncio.sleep(0)
                else:
                    self._arrived.clear()
                    await self._arrived.wait()
                deadline = time.perf_counter() + _TIME_SLICE
                while self._inbox:
                    index, progress = self._inbox.popleft()
                    if index not in self._open:
                        continue
                    if progress.error:
                        outcome = "error"
                        raise _copy(progress.error)
                    if delta := self.replies[index].take(progress):
                        if delta.finish:
                            self._end([index], delta.finish)
                        yield delta
                    if time.perf_counter() > deadline:
                        break
        finally:
            self.close(outcome=outcome)

    async def wait(self) -> list[Reply]:
        async for _ in self.deltas():
            pass
        return self.replies

    def _end(self, indexes: Collection[int], outcome: str) -> None:
        self._open.difference_update(indexes)
        cancels = [self._cancels.pop(index) for index in indexes if index in self._cancels]
        for cancel in cancels:
            cancel()
        self._queue.leave(self._share, len(indexes), len(cancels))
        self._on_end([self.replies[index] for index in indexes], outcome)

    def close(self, _: object = None, outcome: str = "cancelled") -> None:
        if self._open:
            self._end(list(self._open), outcome)
            self._arrived.set()
        if self._task:
            self._task.remove_done_callback(self.close)
            self._task = None


def _copy(error: HubError) -> HubError:
    """Raising the original would tie its holder into a cycle, and keep the adapter open."""
    return type(error)(*error.args)


def _deliver(inbox: Inbox, waker: LoopWaker, arrived: asyncio.Event, index: int, progress: Progress) -> None:
    inbox.append((index, progress))
    waker.set(arrived)
