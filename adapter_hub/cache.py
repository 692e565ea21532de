"""The cache folder: one file for each key, replaced whole, and the least recently used dropped first.

An entry's file holds aligned buffers, a JSON header, the header's length, and a digest of all those. The header has
a stamp of what the entry was made from, which changes when any of that does.
"""

import logging
import mmap
import os
import re
import shutil
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import BinaryIO, Generic, TypeVar

import msgspec
from blake3 import blake3
from filelock import AcquireReturnProxy, FileLock, Timeout
from huggingface_hub import try_to_load_from_cache
from msgspec import Struct

from adapter_hub.progress import stage
from adapter_hub.settings import GIB, MIB, Settings

FileStates = dict[str, tuple[int, int, int]]
_LIBRARIES = ("torch", "transformers", "tokenizers", "bitsandbytes", "unsloth", "unsloth_zoo")
_WEIGHTS = (".safetensors", ".bin", ".gguf")
Extent = tuple[int, int]  # a buffer's offset and size
_ALIGNMENT = 4096
_LENGTH_BYTES = 8
_DIGEST_BYTES = 32
_READ_BYTES = 4 << 20
_HUGE_PAGE = 2 << 20
_LONGEST_HEADER = 64 << 20
log = logging.getLogger(__name__)
T = TypeVar("T")
_OURS = re.compile(r"[0-9a-f]{32}\.(entry|draft)")  # the folder may hold other people's files
_SPARE_DISK = 256 * MIB


def digest_of(*parts: object) -> str:
    return blake3(msgspec.json.encode(parts, order="sorted")).hexdigest(16)


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


@cache
def software() -> str:
    """A digest of the libraries' versions and the hub's source, whose version does not change with every edit."""
    digest = blake3()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest_of(digest.hexdigest(), [_version(library) for library in _LIBRARIES])


def _states(base: str, wanted: Callable[[Path], bool], also: Callable[[Path], list[Path]]) -> FileStates:
    """The size and times of a base's files.

    A file's change time moves with any write or rename, even one that puts its modification time back.
    A hub id's files are those downloaded so far, and their paths name the commit.
    """
    place = Path(base)
    if not place.exists():
        try:
            config = try_to_load_from_cache(base, "config.json")
        except ValueError:  # not a hub id either
            return {}
        if not isinstance(config, str):
            return {}
        place = Path(config).parent
    paths = [place] if place.is_file() else [*filter(wanted, place.iterdir()), *also(place)]
    found = {str(path): path.stat() for path in paths if path.is_file()}
    return {name: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in found.items()}


def _shards(folder: Path) -> list[Path]:
    """The files that a folder's indexes name, which may be of any kind, in any folder."""
    names: set[str] = set()
    for index in folder.glob("*.index.json"):
        try:
            names.update(map(str, msgspec.json.decode(index.read_bytes())["weight_map"].values()))
        except (ValueError, LookupError, TypeError, AttributeError):
            continue  # the loader will say so, if it needs that index
    return [folder / name for name in names]


def weight_files(base: str) -> FileStates:
    def wanted(path: Path) -> bool:
        is_config = path.name in ("config.json", "generation_config.json") or path.name.endswith(".index.json")
        return is_config or path.suffix in _WEIGHTS

    return _states(base, wanted, _shards)


def tokenizer_files(base: str) -> FileStates:
    return _states(
        base, lambda path: path.suffix not in _WEIGHTS, lambda folder: list(folder.glob("additional_chat_templates/*"))
    )


def only_downloaded(base: str, before: FileStates, after: FileStates) -> bool:
    """Whether what was read between the two looks is what is there now."""
    return before == after if Path(base).exists() else before.items() <= after.items()


class Damaged(Exception):
    """An entry's file is not as it was written."""


class Header(Struct):
    source: str  # these two are for people
    holds: str
    stamp: str  # of everything that the contents were made from
    contents: msgspec.Raw


def map_file(file: BinaryIO) -> memoryview:
    """Maps a file copy-on-write, since torch has no read-only tensors. The map outlives the file."""
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


class EntryWriter:
    """Writes an entry's file from start to end."""

    def __init__(self, file: BinaryIO) -> None:
        """`file` is unbuffered, so that a full disk fails the write that met it."""
        self._file = file
        self._digest = blake3()
        self.size = 0

    def _write(self, data: bytes | memoryview) -> None:
        """Linux keeps a part of a file in a huge page if its first write fills one, and weights are read faster so."""
        view = memoryview(data).cast("B")
        self._digest.update(view)
        self.size += len(view)
        last_page = len(view) - self.size % _HUGE_PAGE  # where in `view` it begins
        if last_page <= 0 or sys.platform != "linux":
            return self._write_all(view)
        self._write_all(view[:last_page])
        self._write_all(memoryview(view[last_page:].tobytes().ljust(_HUGE_PAGE, b"\0")))
        self._file.seek(self.size)

    def _write_all(self, rest: memoryview) -> None:
        while rest:
            rest = rest[self._file.write(rest) :]

    def add(self, data: bytes | memoryview) -> Extent:
        extent = self.size, memoryview(data).nbytes
        self._write(data)
        self._write(bytes(64 + -(self.size + 64) % _ALIGNMENT))  # a kernel may read a vector past the end
        return extent

    def finish(self, header: Header) -> None:
        encoded = msgspec.json.encode(header)
        self._write(encoded + len(encoded).to_bytes(_LENGTH_BYTES, "little"))
        self._write(self._digest.digest())
        if os.fstat(self._file.fileno()).st_size > self.size:
            self._file.truncate(self.size)


def read_header(file: BinaryIO) -> Header:
    """An entry's header, which is not to be trusted until `verify` has passed."""
    end = os.fstat(file.fileno()).st_size - _LENGTH_BYTES - _DIGEST_BYTES
    file.seek(max(end, 0))
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    if length > min(end, _LONGEST_HEADER):
        raise Damaged
    file.seek(end - length)
    try:
        return msgspec.json.decode(file.read(length), type=Header)
    except ValueError as error:
        raise Damaged from error


def verify(file: BinaryIO, on_read: Callable[[float], None]) -> None:
    """Checks an entry's digest, and tells `on_read` each share of the whole that it has read."""
    # Not through a map, which would leave every byte resident.
    size = os.fstat(file.fileno()).st_size
    digest = blake3(max_threads=blake3.AUTO if size > 16 * _READ_BYTES else 1)
    left = size - _DIGEST_BYTES
    file.seek(0)
    while left > 0 and (part := file.read(min(left, _READ_BYTES))):
        digest.update(part)
        left -= len(part)
        on_read(len(part) / size)
    if file.read() != digest.digest():
        raise Damaged


class Draft:
    """An entry while it is written. It takes buffers whether or not the disk does, so a start never fails for it."""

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
        """Puts the entry in place. It is not synced, since a reader checks the digest."""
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
    """Opens a file that only its owner may read, since the checkpoint may be private."""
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


@dataclass
class Stored(Generic[T]):
    record: T
    extents: list[Extent]


class Listed(Struct):
    """An entry, as it is shown to users."""

    key: str
    source: str
    holds: str
    size: int
    used: float


@dataclass(frozen=True)
class Cache:
    """The entries in one folder, which several hubs may share."""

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
                header = read_header(file)
                if header.stamp != stamp:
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
        if is_written:
            return
        free = shutil.disk_usage(self.folder).free
        if free < size + _SPARE_DISK:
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
                stat = os.fstat(file.fileno())
                source = ""
                holds = "damaged"
                with suppress(Damaged):
                    header = read_header(file)
                    source, holds = header.source, header.holds
                found.append(Listed(path.stem, source, holds, stat.st_size, stat.st_mtime))
        return sorted(found, key=lambda one: -one.used)

    def remove(self, entry: Listed) -> None:
        """Deletes an entry. A hub that has it mapped goes on serving."""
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
