"""The cache folder: one file for each key, replaced whole, and the least recently used removed for room."""

import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
from filelock import AcquireReturnProxy, FileLock, Timeout
from msgspec import Struct

from adapter_hub.cache.draft import Draft, remove_quietly, warn_not_kept
from adapter_hub.cache.entry import Damaged, Extent, Header, map_file, read_header, verify
from adapter_hub.progress import stage
from adapter_hub.settings import GIB, MIB, Settings

log = logging.getLogger(__name__)
T = TypeVar("T")
_OURS = re.compile(r"[0-9a-f]{32}\.(entry|draft)")  # the folder may hold other people's files
_SPARE_DISK = 256 * MIB


@dataclass
class Stored(Generic[T]):
    record: T
    extents: list[Extent]


class Listed(Struct):
    key: str
    source: str
    holds: str
    size: int
    used: float


@dataclass(frozen=True)
class Cache:
    folder: Path
    limit: int

    def _path(self, key: str, kind: str = "entry") -> Path:
        return self.folder / f"{key}.{kind}"

    def has(self, key: str) -> bool:
        return os.path.exists(self._path(key))

    def read(
        self, key: str, stamp: str, kind: type[T], on_read: Callable[[float], None] = lambda _: None
    ) -> tuple[T, list[memoryview]] | None:
        """The record and its mapped buffers, only if the entry has this stamp and every byte is as written."""
        path = self._path(key)
        try:
            with path.open("rb") as file:
                if (header := read_header(file)).stamp != stamp:
                    return None
                verify(file, on_read)
                mapped = map_file(file)
        except Damaged:
            log.warning("%s is damaged, and will be made again.", path)
            remove_quietly(path)
            return None
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path)
        stored = msgspec.json.decode(header.contents, type=Stored[kind])  # type: ignore[valid-type]
        return stored.record, [mapped[offset : offset + size] for offset, size in stored.extents]

    def _lock(self, key: str) -> FileLock:
        """Keys share locks, so that lock files need never be removed."""
        return FileLock(self.folder / "locks" / key[:2])

    @contextmanager
    def draft(self, key: str, wait: float = 0) -> Iterator[Draft]:
        """The only writer of `key` in any process, or else a draft that keeps nothing."""
        with ExitStack() as stack:
            draft = Draft()
            try:
                (self.folder / "locks").mkdir(parents=True, exist_ok=True)
                stack.enter_context(_acquire(self._lock(key), wait))
                self._path(key, "draft").unlink(missing_ok=True)
                draft = Draft(self._path(key, "draft"), lambda size: self._make_room(key, size))
            except Timeout:
                if wait:
                    log.warning("Another hub is still preparing this base, so this one prepares its own.")
            except (OSError, NotImplementedError) as error:  # the latter where a file system has no locks
                warn_not_kept(self.folder, error)
            stack.callback(draft.close)
            yield draft

    def publish(self, draft: Draft, key: str, stamp: str, record: object, source: str, holds: str) -> None:
        contents = msgspec.Raw(msgspec.json.encode(Stored(record, draft.extents)))
        draft.publish(Header(source, holds, stamp, contents), self._path(key))

    def _make_room(self, key: str, size: int) -> None:
        if size > self.limit:
            raise OSError(f"that takes {size / GIB:.2f} GiB, and the cache's limit is {self.limit / GIB:.2f} GiB")
        remove_quietly(self._path(key))
        self.sweep()
        others = self.entries()
        while others and sum(one.size for one in others) + size > self.limit:
            self.remove(others.pop())
        is_written = self._path(key, "draft").exists()
        if not is_written and (free := shutil.disk_usage(self.folder).free) < size + _SPARE_DISK:
            raise OSError(f"that takes {size / GIB:.2f} GiB, and its disk has {free / GIB:.2f} GiB free")

    def _files(self, kind: str) -> list[Path]:
        return [path for path in self.folder.glob(f"*.{kind}") if _OURS.fullmatch(path.name)]

    def sweep(self) -> None:
        """Removes the drafts of hubs that were killed."""
        for path in self._files("draft"):
            with suppress(OSError), self._lock(path.stem).acquire(timeout=0):
                path.unlink()

    def entries(self) -> list[Listed]:
        """The most recently used first."""
        found = []
        for path in self._files("entry"):
            with suppress(OSError), path.open("rb") as file:
                stat, source, holds = os.fstat(file.fileno()), "", "damaged"
                with suppress(Damaged):
                    header = read_header(file)
                    source, holds = header.source, header.holds
                found.append(Listed(path.stem, source, holds, stat.st_size, stat.st_mtime))
        return sorted(found, key=lambda one: -one.used)

    def remove(self, entry: Listed) -> None:
        """A hub that has it mapped goes on serving."""
        self._path(entry.key).unlink(missing_ok=True)


def cache_for(settings: Settings) -> Cache | None:
    return Cache(settings.cache_dir, settings.cache_size) if settings.cache else None


def _acquire(lock: FileLock, wait: float) -> AcquireReturnProxy:
    try:
        return lock.acquire(timeout=0)
    except Timeout:
        if not wait:
            raise
    with stage("Waiting for another hub's first start"):
        return lock.acquire(timeout=wait)
