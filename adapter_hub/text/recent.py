"""A small cache that any thread may use."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    def __init__(self, size: int) -> None:
        self._size = size
        self._items: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key in self._items:
                self._items.move_to_end(key)
            return self._items.get(key)

    def put(self, key: Hashable, item: T) -> list[T]:
        """Returns what had to go."""
        with self._lock:
            self._items[key] = item
            return [self._items.popitem(last=False)[1] for _ in range(len(self._items) - self._size)]

    def discard(self, unwanted: Callable[[T], bool]) -> None:
        with self._lock:
            self._items = OrderedDict((key, item) for key, item in self._items.items() if not unwanted(item))
