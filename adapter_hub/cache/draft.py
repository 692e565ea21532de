"""An entry while it is written. It takes buffers whether or not the disk does, so a start never fails for it."""

import logging
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from adapter_hub.cache.entry import EntryWriter, Extent, Header, map_file

log = logging.getLogger(__name__)


class Draft:
    def __init__(self, path: Path | None = None, make_room: Callable[[int], None] = lambda _: None) -> None:
        """With no `path`, buffers stay in memory. `make_room` takes the entry's size, and raises OSError to refuse."""
        self._path, self._make_room = path, make_room
        self._file: BinaryIO | None = None
        self._writer: EntryWriter | None = None
        self._held: list[Extent | memoryview] = []
        self._discard = weakref.finalize(self, remove_quietly, path)  # also if Ctrl-C ends the process around it

    def begin(self, expected_size: int) -> None:
        if self._path:
            try:
                self._make_room(expected_size)
                self._file = open(self._path, "x+b", buffering=0, opener=_for_owner)  # noqa: SIM115
                self._writer = EntryWriter(self._file)
            except OSError as error:
                self._give_up(error)

    def add(self, data: memoryview) -> int:
        """Returns its place in `buffers`. Unless the disk has failed, `data` is not held."""
        held: Extent | memoryview = data
        if self._writer:
            try:
                held = self._writer.add(data)
            except OSError as error:
                self._give_up(error)
        self._held.append(held)
        return len(self._held) - 1

    def buffers(self) -> list[memoryview]:
        mapped = map_file(self._file) if self._file and self.extents else memoryview(b"")
        return [one if isinstance(one, memoryview) else mapped[one[0] : sum(one)] for one in self._held]

    @property
    def extents(self) -> list[Extent]:
        return [one for one in self._held if isinstance(one, tuple)]

    def publish(self, header: Header, destination: Path) -> None:
        """Not synced: a reader checks the digest."""
        if self._writer and self._path:
            try:
                self._writer.finish(header)
                self._make_room(self._writer.size)
                if os.name == "nt":  # which cannot rename an open file
                    self._close_file()
                self._path.replace(destination)
            except OSError as error:
                self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        self._writer = None
        if self._path:
            warn_not_kept(self._path.parent, error)

    def _close_file(self) -> None:
        if self._file:
            self._file.close()

    def close(self) -> None:
        self._close_file()
        self._held.clear()
        self._discard()


def remove_quietly(path: Path | None) -> None:
    if path:
        with suppress(OSError):
            path.unlink()


def _for_owner(path: str, flags: int) -> int:
    """The checkpoint may be private."""
    return os.open(path, flags, 0o600)


def warn_not_kept(folder: Path, error: Exception) -> None:
    _warn_once(folder, getattr(error, "strerror", None) or str(error))


@cache
def _warn_once(folder: Path, reason: str) -> None:
    log.warning(
        "The next start will be as slow as this one, since %s cannot keep its work: %s. "
        "See --cache-dir, --cache-size and --no-cache.",
        folder,
        reason,
    )
