"""Keeps what a library prints off the terminal, and at hand for an error message."""

import io
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any


class _Muffled:
    """Other threads still print, as does a library that keeps this stream for later."""

    def __init__(self, heard: io.StringIO) -> None:
        self._heard, self._stream = heard, sys.stdout
        self.thread: int | None = threading.get_ident()

    def write(self, text: str) -> int:
        return (self._heard if threading.get_ident() == self.thread else self._stream).write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def muffled(heard: io.StringIO) -> Iterator[None]:
    stream = _Muffled(heard)
    try:
        with redirect_stdout(stream):
            yield
    finally:
        stream.thread = None
