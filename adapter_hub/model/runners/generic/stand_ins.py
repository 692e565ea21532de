"""Our functions in the place of a model's modules, for the length of a step."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn


class _StandIn(partial[Any]):
    """Calls the function, and otherwise looks like the module."""

    module: nn.Module

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)


class StandIns:
    """Where a parent names its child, the function is found without `nn.Module`'s look-up and hooks."""

    def __init__(self, root: nn.Module, forwards: Mapping[nn.Module, Callable[..., Any]]) -> None:
        self._entries = [(vars(module), "forward", forward) for module, forward in forwards.items()]
        for parent in root.modules():
            for name, child in parent.named_children():
                if child in forwards and name.isidentifier():
                    stand_in = _StandIn(forwards[child])
                    stand_in.module = child
                    self._entries.append((vars(parent), name, stand_in))

    @contextmanager
    def in_place(self) -> Iterator[None]:
        previous = [names.get(name) for names, name, _ in self._entries]
        for names, name, ours in self._entries:
            names[name] = ours
        try:
            yield
        finally:
            for (names, name, _), own in zip(self._entries, previous, strict=True):
                if own is None:
                    del names[name]
                else:
                    names[name] = own
