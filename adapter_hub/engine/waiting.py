"""The sequences that wait for a slot, by request."""

from collections import OrderedDict, deque
from collections.abc import Mapping

from adapter_hub.engine.sequence import RequestKey, Sequence


class WaitingQueue:
    def __init__(self) -> None:
        self._requests: OrderedDict[RequestKey, deque[Sequence]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._requests)

    def append(self, sequence: Sequence) -> None:
        self._requests.setdefault(sequence.request, deque()).append(sequence)

    def prepend(self, sequence: Sequence) -> None:
        self._requests.setdefault(sequence.request, deque()).appendleft(sequence)
        self._requests.move_to_end(sequence.request, last=False)

    def remove(self, sequence: Sequence) -> None:
        own = self._requests[sequence.request]
        own.remove(sequence)
        if not own:
            del self._requests[sequence.request]

    def end_turn(self, request: RequestKey) -> None:
        if request in self._requests:
            self._requests.move_to_end(request)

    def first_of(self, request: RequestKey) -> Sequence | None:
        return self._requests[request][0] if request in self._requests else None

    def next(self, slots_held: Mapping[RequestKey, int]) -> Sequence | None:
        """From the request that holds the fewest slots, and of those the one that waited longest."""
        for request, own in self._requests.items():
            if not slots_held[request]:
                return own[0]
        if not self._requests:
            return None
        return self._requests[min(self._requests, key=slots_held.__getitem__)][0]
