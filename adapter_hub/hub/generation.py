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
_STALLED_SECONDS = 2
_TOKEN_BYTES, _ALTERNATIVE_BYTES = 300, 100  # about what they take while they wait to be read
# A write to a stream costs as much as twenty tokens do, and takes the GIL from the engine. So when there are many
# streams they take turns, and each write carries several steps.
_FEW_STREAMS = 32
_WRITES_PER_SECOND = 2500
_LONGEST_WAIT = 0.1  # seconds, for a stream's turn
_TICK = 0.005
_MOST_JOINED = 64  # steps in one delta


class Dispatcher:
    """Tells the event loop of new output from the engines' threads, waking it once for a whole step."""

    def __init__(self, queue: Queue) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue = queue
        self._urgent: deque[_Output] = deque()
        self._paced: deque[_Output] = deque()
        self._is_urgent_due = self._is_paced_due = False
        self._paced_at = 0.0

    @property
    def is_crowded(self) -> bool:
        return self._queue.places > _FEW_STREAMS

    def now(self, output: "_Output") -> None:
        self._urgent.append(output)
        if not self._is_urgent_due:
            self._is_urgent_due = True
            self._on_loop(self._announce_urgent)

    def in_turn(self, output: "_Output") -> None:
        self._paced.append(output)
        if not self._is_paced_due:
            self._is_paced_due = True
            self._on_loop(self._announce_paced)

    def _on_loop(self, work: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the loop has closed, and nobody is listening
            self._loop.call_soon_threadsafe(work)

    def _announce_urgent(self) -> None:
        self._is_urgent_due = False
        while self._urgent:
            self._urgent.popleft().announce()

    def _announce_paced(self) -> None:
        now = time.perf_counter()
        rate = max(_WRITES_PER_SECOND, self._queue.places / _LONGEST_WAIT)
        writes = min(now - self._paced_at, 4 * _TICK) * rate  # a long pause does not earn a long burst
        self._paced_at = now
        if self.is_crowded and writes < len(self._paced):
            for _ in range(int(writes)):
                self._paced.popleft().announce()
            self._loop.call_later(_TICK, self._announce_paced)
            return
        self._is_paced_due = False
        while self._paced:
            self._paced.popleft().announce()


class _Output:
    """One job's unread output. max_tokens bounds it, so the engine never has to wait for a reader."""

    def __init__(self, reply: Reply, dispatcher: Dispatcher, on_arrival: Callable[["_Output"], None]) -> None:
        self.reply = reply
        self._dispatcher = dispatcher
        self.on_arrival: Callable[[_Output], None] | None = on_arrival  # None once it is read or cancelled
        self.steps: deque[Progress] = deque()
        self.cancel: Cancel | None = None  # once it is submitted
        self.holds_place = self.is_ready = self.has_ended = False
        self.unread_bytes = 0  # counted once it has ended
        self._has_begun = self._is_dispatched = False

    def deliver(self, progress: Progress) -> None:
        """The job's sink, called on an engine's thread. A first and a last token are never held back."""
        self.steps.append(progress)
        if progress.finish or not self._has_begun:
            self._has_begun = True
            self.has_ended = bool(progress.finish)
            self._dispatcher.now(self)
        elif not self._is_dispatched:
            self._is_dispatched = True
            self._dispatcher.in_turn(self)

    def announce(self) -> None:
        self._is_dispatched = False
        if self.on_arrival:
            self.on_arrival(self)

    def take(self, most: int) -> Progress:
        """Up to `most` steps as one. An error comes alone, so that the tokens before it are read."""
        steps = self.steps
        last = steps.popleft()
        if most == 1 or not steps:
            return last
        tokens = [*last.tokens]
        scores = [*last.scores]
        for _ in range(min(len(steps), most - 1)):
            if steps[0].error:
                break
            last = steps.popleft()
            tokens += last.tokens
            scores += last.scores
        return Progress(tokens, scores, last.cached, last.queued, last.finish, loading=last.loading)

    def size(self) -> int:
        tokens = [token for step in self.steps for token in (*step.tokens, *step.scores)]
        return sum(_TOKEN_BYTES + _ALTERNATIVE_BYTES * len(token.top) for token in tokens)


class Generation:
    """The replies of one call to the hub. It stops their work when it is closed, or when its task ends.

    A reply changes only when the next delta is asked for. Reading is also what lets a request's further
    sequences in, so a request that starts several generations must read them all at once.
    """

    def __init__(
        self,
        replies: list[Reply],
        queue: Queue,
        share: Share,
        dispatcher: Dispatcher,
        on_end: Callable[[list[Reply], str], None],
    ) -> None:
        self.replies = replies
        self._queue = queue
        self._share = share
        self._dispatcher = dispatcher
        self._on_end = on_end
        self._open = {reply.index: _Output(reply, dispatcher, self._on_arrival) for reply in replies}
        self._ready: deque[_Output] = deque()
        self._arrived = asyncio.Event()
        self._error: HubError | None = None  # of the generation as a whole
        self._away_since: float | None = time.perf_counter()  # None while its reader waits for output
        self._task: asyncio.Task[object] | None = None

    def start(self) -> None:
        self._task = asyncio.current_task()
        if self._task:
            self._task.add_done_callback(self.close)
        self._queue.enter(self._share, [partial(self._submit, index) for index in self._open])
        if self._error:
            self.close(outcome="error")
            raise self._error.copy()

    def _submit(self, index: int) -> bool:
        output = self._open.get(index)
        if not output or self._error:
            return False
        reply = output.reply
        share = self._share
        job = dataclasses.replace(
            reply.job,
            request=share.id,
            tenant=share.caller.name,
            priority=share.priority,
            cache_salt=share.cache_partition + reply.job.cache_salt,
        )
        try:
            output.cancel = reply.model.base.backend.submit(job, output.deliver)
        except HubError as error:
            self._error = error.copy()
            self._arrived.set()
            return False
        output.holds_place = True
        output.reply.entered_at = time.perf_counter()
        return True

    def _on_arrival(self, output: _Output) -> None:
        if output.steps and not output.is_ready:
            output.is_ready = True
            self._ready.append(output)
            self._arrived.set()
        if output.has_ended and output.holds_place:
            output.holds_place = False
            self._queue.free_place(self._share)
            output.unread_bytes = output.size()
            self._queue.count_unread(self, output.unread_bytes)

    async def deltas(self) -> AsyncIterator[Delta]:
        outcome = "cancelled"
        try:
            while self._open and not self._error:
                await self._wait_for_output()
                deadline = time.perf_counter() + _TIME_SLICE
                while self._ready and not self._error:
                    output = self._ready.popleft()
                    delta = self._read(output)
                    if delta:
                        if delta.is_pending:
                            await asyncio.to_thread(delta.reply.settle, delta)
                        if delta.finish and output.on_arrival:
                            self._end([output], delta.finish)
                        self._away_since = time.perf_counter()
                        yield delta
                        self._away_since = None
                    if time.perf_counter() > deadline:
                        break
            if self._error:
                raise self._error.copy()
        except HubError:
            outcome = "error"
            raise
        finally:
            self.close(outcome=outcome)

    async def _wait_for_output(self) -> None:
        self._away_since = None
        if self._ready:
            await asyncio.sleep(0)
        else:
            self._arrived.clear()
            await self._arrived.wait()

    def _read(self, output: _Output) -> Delta | None:
        if not output.on_arrival:
            return None
        is_crowded = self._dispatcher.is_crowded
        progress = output.take(_MOST_JOINED if is_crowded else 1)
        output.is_ready = bool(output.steps)
        if output.is_ready:
            self._ready.append(output)
        if progress.error:
            self._error = progress.error
            return None
        return output.reply.read(progress, may_join=is_crowded)

    async def wait(self) -> list[Reply]:
        async for _ in self.deltas():
            pass
        return self.replies

    @property
    def is_stalled(self) -> bool:
        return self._away_since is not None and time.perf_counter() - self._away_since > _STALLED_SECONDS

    def drop(self, error: HubError) -> None:
        """Ends it now. Its reader gets the error when it comes back."""
        self._error = error
        self.close(outcome="error")

    def close(self, _: object = None, outcome: str = "cancelled") -> None:
        if self._open:
            self._end(list(self._open.values()), outcome)
            self._arrived.set()
        if self._task:
            self._task.remove_done_callback(self.close)
            self._task = None

    def _end(self, outputs: Collection[_Output], outcome: str) -> None:
        for output in outputs:
            del self._open[output.reply.index]
            output.on_arrival = None
            output.steps.clear()
            if output.cancel and not output.has_ended:
                output.cancel()
            if output.holds_place:
                self._queue.free_place(self._share)
            self._queue.count_unread(self, -output.unread_bytes)
        submitted = sum(output.cancel is not None for output in outputs)
        self._queue.leave(self._share, len(outputs), submitted)
        self._on_end([output.reply for output in outputs], outcome)
