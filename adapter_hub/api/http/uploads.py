"""Streams an upload to disk: one archive as the body, or a form of files."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path
from typing import BinaryIO

from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header

from adapter_hub.errors import BadRequest, TooLarge
from adapter_hub.folders.archives import place
from adapter_hub.folders.search import is_wanted
from adapter_hub.settings import MAX_ARCHIVE_FILES, MIB

_SNIFFED = 512
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz")


async def peek(chunks: AsyncIterator[bytes]) -> tuple[bytes, AsyncIterator[bytes]]:
    """A body's first bytes, and the whole body still to be read."""
    start = b""
    while len(start) < _SNIFFED and (chunk := await anext(chunks, None)) is not None:
        start += chunk

    async def whole() -> AsyncIterator[bytes]:
        yield start
        async for rest in chunks:
            yield rest

    return start, whole()


def is_archive(start: bytes) -> bool:
    """By content, since curl calls whatever it sends a form."""
    return start.startswith((b"PK", b"GGUF", b"\x1f\x8b", b"BZh", b"\xfd7zXZ")) or start[257:263] in (
        b"ustar\0",
        b"ustar ",
    )


async def within(chunks: AsyncIterator[bytes], declared: int | None, limit: int) -> AsyncIterator[bytes]:
    received = 0
    async for chunk in chunks:
        received += len(chunk)
        if max(received, declared or 0) > limit:
            raise TooLarge(f"The upload is over the limit of {limit / MIB:g} MiB (--max-upload).")
        if chunk:
            yield chunk


async def save_archive(chunks: AsyncIterator[bytes], workspace: Path) -> Path:
    with (path := workspace / "upload").open("wb") as file:
        async for chunk in chunks:
            await asyncio.to_thread(file.write, chunk)
    return path


class _Form:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.fields: dict[str, bytes] = {}
        self.files: list[Path] = []
        self._field: str | None = None
        self.file: BinaryIO | None = None

    def take(self, part: MultipartSegment | bytes | bytearray | None) -> None:
        if isinstance(part, MultipartSegment):
            self._field = part.name if part.filename is None else None
            if self._field is not None:
                self.fields[self._field] = b""
                return
            self.files.append(path := place(self._root, part.filename or ""))
            path.touch()
            self.file = path.open("wb") if is_wanted(path) or path.suffix in _ARCHIVE_SUFFIXES else None
        elif part is None:
            if self.file:
                self.file.close()
            self.file = None
        elif self._field is not None:
            self.fields[self._field] += part
            if sum(map(len, self.fields.values())) > MIB:
                raise TooLarge("The form's text fields are over the limit of 1 MiB. Send files as files.")
        elif self.file:
            self.file.write(part)


async def save_form(
    chunks: AsyncIterator[bytes], content_type: str, workspace: Path
) -> tuple[Path | None, dict[str, str]]:
    """Returns the one archive or the folder of files, and the form's other fields."""
    form = _Form(root := workspace / "upload")
    try:
        boundary = parse_options_header(content_type)[1].get("boundary", "")
        with PushMultipartParser(boundary, max_segment_count=MAX_ARCHIVE_FILES) as parser:

            def feed(chunk: bytes) -> None:
                for part in parser.parse(chunk):
                    form.take(part)

            async for chunk in chunks:
                await asyncio.to_thread(feed, chunk)
    except MultipartError as error:
        raise BadRequest(f"The multipart body is not valid: {error}.") from error
    finally:
        form.take(None)
    fields = {name: value.decode(errors="replace") for name, value in form.fields.items()}
    if len(form.files) == 1 and form.files[0].suffix in _ARCHIVE_SUFFIXES:
        return form.files[0], fields
    return root if form.files else None, fields
