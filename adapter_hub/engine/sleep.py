"""Lending the KV store's memory to something else on the device, such as a trainer."""

from concurrent.futures import Future
from typing import NamedTuple

from adapter_hub.core.steps import Runner
from adapter_hub.engine.batch import Batch
from adapter_hub.engine.sequence import Sequence
from adapter_hub.errors import DeviceLost, OutOfMemory


class SleepRequest(NamedTuple):
    asleep: bool
    done: Future[None]


class Sleep:
    """Jobs that came before the request to sleep finish. Later ones are held until it wakes."""

    def __init__(self, runner: Runner, batch: Batch) -> None:
        self._runner, self._batch = runner, batch
        self.has_memory = True
        self.request: SleepRequest | None = None
        self.held: dict[int, Sequence] = {}

    @property
    def holds_new_jobs(self) -> bool:
        return not self.has_memory or bool(self.request and self.request.asleep)

    def advance(self) -> bool:
        """Carries out the request, if it can be by now."""
        if not (request := self.request) or (request.asleep and self._batch.sequences):
            return False
        try:
            self._sleep() if request.asleep else self._wake()
        except DeviceLost:
            raise
        except Exception as error:
            request.done.set_exception(error)
        else:
            request.done.set_result(None)
        self.request = None
        return True

    def _sleep(self) -> None:
        if self.has_memory:
            self.has_memory = False
            self._batch.cache.clear()
            self._runner.sleep()

    def _wake(self) -> None:
        if self.has_memory:
            return
        try:
            self._runner.wake()
        except OutOfMemory:
            raise OutOfMemory(
                "The hub cannot wake, because something else now holds the KV store's memory. It still sleeps. "
                "Free that memory (in a trainer: torch.cuda.empty_cache()) and wake it again, "
                "or start the hub with a smaller --kv-memory."
            ) from None
        self.has_memory = True
        for key in list(self.held):
            self._batch.add(self.held.pop(key))
