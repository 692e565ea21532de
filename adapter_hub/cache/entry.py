"""One file of the cache: aligned buffers, a JSON header, the header's length, and a digest of all those."""

import mmap
import os
from collections.abc import Callable
from typing import BinaryIO

import msgspec
from blake3 import blake3
from msgspec import Struct

Extent = tuple[int, int]  # a buffer's offset and size
_ALIGNMENT = 4096
_LENGTH, _DIGEST = 8, 32
_READ = 4 << 20
_LONGEST_HEADER = 64 << 20


class Damaged(Exception):
    pass


class Header(Struct):
    source: str  # these two are for people
    holds: str
    stamp: str  # of everything that the contents were made from
    contents: msgspec.Raw


def map_file(file: BinaryIO) -> memoryview:
    """Copy on write, since torch has no read-only tensors. It outlives the file's name and descriptor."""
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


class EntryWriter:
    def __init__(self, file: BinaryIO) -> None:
        """`file` is unbuffered, so that a full disk fails the write that met it."""
        self._file, self._digest = file, blake3()
        self.size = 0

    def _write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data).cast("B")
        self._digest.update(rest)
        self.size += len(rest)
        while rest:
            rest = rest[self._file.write(rest) :]

    def add(self, data: bytes | memoryview) -> Extent:
        extent = self.size, memoryview(data).nbytes
        self._write(data)
        self._write(bytes(64 + -(self.size + 64) % _ALIGNMENT))  # a kernel may read a vector past the end
        return extent

    def finish(self, header: Header) -> None:
        encoded = msgspec.json.encode(header)
        self._write(encoded + len(encoded).to_bytes(_LENGTH, "little"))
        self._write(self._digest.digest())


def read_header(file: BinaryIO) -> Header:
    """Not yet to be trusted: see `verify`."""
    end = os.fstat(file.fileno()).st_size - _LENGTH - _DIGEST
    file.seek(max(end, 0))
    length = int.from_bytes(file.read(_LENGTH), "little")
    if length > min(end, _LONGEST_HEADER):
        raise Damaged
    file.seek(end - length)
    try:
        return msgspec.json.decode(file.read(length), type=Header)
    except ValueError as error:
        raise Damaged from error


def verify(file: BinaryIO, on_read: Callable[[float], None]) -> None:
    """Reads every byte, and not through a map, which would leave them all resident. Reports shares of the whole."""
    size = os.fstat(file.fileno()).st_size
    digest, left = blake3(max_threads=blake3.AUTO if size > 16 * _READ else 1), size - _DIGEST
    file.seek(0)
    while left > 0 and (part := file.read(min(left, _READ))):
        digest.update(part)
        left -= len(part)
        on_read(len(part) / size)
    if file.read() != digest.digest():
        raise Damaged
