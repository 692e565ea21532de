"""Grammar masks, computed on other threads so that no grammar holds up a step."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from adapter_hub.core.jobs import Constraint, Grammar
from adapter_hub.errors import GrammarFailed

# The CPU time that one request's masks may take. A JSON schema's take well under a millisecond each.
_SECONDS_TO_START = 2.0
_SECONDS_PER_MASK = 0.01
_PATIENCE = 0.002  # seconds for which a step waits for the masks that were just asked for
_TURN = 0.005  # seconds after which a request gives its thread to the next


@dataclass(eq=False)
class _RequestMasks:
    """One request's masks. They are computed one after another, so a request never holds two threads."""

    seconds_left: float = _SECONDS_TO_START
    queue: deque[tuple["GrammarState", int | None]] = field(default_factory=deque)
    is_running: bool = False


@dataclass(eq=False)
class GrammarState:
    """Where one sequence stands in its grammar. It is ready once it has a mask or an error."""

    grammar: Grammar
    request: _RequestMasks
    constraint: Constraint | None = None
    mask: bytes | None = None
    error: Exception | None = None
    is_wanted: bool = True


class GrammarMasks:
    def __init__(self, workers: Executor, on_ready: Callable[[], None]) -> None:
        self._workers, self._on_ready = workers, on_ready
        self._requests: WeakValueDictionary[Hashable, _RequestMasks] = WeakValueDictionary()
        self._changed = threading.Condition()
        self._awaited: set[_RequestMasks] = set()

    def start(self, grammar: Grammar, request: Hashable) -> GrammarState:
        state = GrammarState(grammar, self._requests.setdefault(request, _RequestMasks()))
        self.advance(state, None)
        return state

    def advance(self, state: GrammarState, token: int | None) -> None:
        """Asks for the mask that follows `token`."""
        request = state.request
        state.mask = None
        with self._changed:
            request.queue.append((state, token))
            if request.is_running:
                return
            request.is_running = True
        self._awaited.add(request)
        self._workers.submit(self._take_turn, request)

    def wait_briefly(self) -> None:
        """Most masks take microseconds, and their sequences should not miss a whole step for that."""
        if not self._awaited:
            return
        with self._changed:
            self._changed.wait_for(lambda: not any(request.is_running for request in self._awaited), _PATIENCE)
        self._awaited.clear()

    def _take_turn(self, request: _RequestMasks) -> None:
        deadline = time.perf_counter() + _TURN
        has_more = True
        while has_more and time.perf_counter() < deadline:
            _compute(*request.queue.popleft())
            with self._changed:
                has_more = request.is_running = bool(request.queue)
                if not has_more:
                    self._changed.notify()
        self._on_ready()
        if has_more:
            with suppress(RuntimeError):  # the engine has closed
                self._workers.submit(self._take_turn, request)


def _compute(state: GrammarState, token: int | None) -> None:
    if not state.is_wanted:
        return
    request = state.request
    try:
        state.grammar.compile()  # the hub has found that this ends soon, and it is not the masks' time
        began = time.thread_time()
        if request.seconds_left < 0:
            raise GrammarFailed(
                f"The grammar is too slow to enforce: a request may spend {_SECONDS_TO_START:g} s on it, and "
                f"{_SECONDS_PER_MASK * 1000:g} ms more for each token. Make its rules less ambiguous."
            )
        state.constraint = state.constraint or state.grammar.start()
        if token is not None:
            state.constraint.advance(token)
        state.mask = state.constraint.allowed()
    except Exception as error:
        state.error = error
        return
    # Time that is not used is not saved up, or a long easy start would buy a stall later.
    spent = time.thread_time() - began
    request.seconds_left = min(request.seconds_left + _SECONDS_PER_MASK, _SECONDS_TO_START) - spent
