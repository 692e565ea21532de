"""Reads a JSON body, whatever its content type, within the stated limits."""

import asyncio
import gzip
import io
import json
import re
import zlib
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import msgspec
import zstandard

from adapter_hub.api.http.fields import FieldSorter, Neutral
from adapter_hub.api.http.json_size import MAX_NODES, MAX_VALUES, check_json_size
from adapter_hub.api.http.service import Incoming, service_of
from adapter_hub.api.http.users import note_user
from adapter_hub.core.files import decode_text
from adapter_hub.errors import BadRequest, TooLarge, Unsupported
from adapter_hub.settings import MIB

T = TypeVar("T", bound=msgspec.Struct)
R = TypeVar("R")

_SMALL = 32 << 10  # bytes; up to here, decoding costs the event loop about what a thread's hop does
_MAX_NODES_OF = {"/admin/evals": MAX_VALUES}  # a data set's rows may come as JSON


def _too_large(limit: int) -> TooLarge:
    return TooLarge(f"The request body is over the limit of {limit / MIB:g} MiB (--max-body).")


def _decompress(raw: bytes, encoding: str, limit: int) -> bytes:
    try:
        if encoding in ("gzip", "x-gzip"):
            return gzip.GzipFile(fileobj=io.BytesIO(raw)).read(limit + 1)
        if encoding == "zstd":
            return zstandard.ZstdDecompressor().stream_reader(raw, read_across_frames=True).read(limit + 1)
    except (OSError, EOFError, zlib.error, zstandard.ZstdError) as error:
        raise BadRequest(f"The body is not valid {encoding}, which its Content-Encoding says it is.") from error
    raise Unsupported(f"Content-Encoding {encoding[:40]} is not supported. Use gzip, zstd or none.")


async def _read(request: Incoming, chunks: AsyncIterator[bytes] | None, interpret: Callable[[dict[str, Any]], R]) -> R:
    limit = service_of(request).settings.max_body
    if (request.content_length or 0) > limit:
        raise _too_large(limit)
    received = bytearray()
    async for chunk in chunks or request.stream():
        received += chunk
        if len(received) > limit:
            raise _too_large(limit)
    encoding = request.headers.get("content-encoding", "identity").lower()
    max_nodes = _MAX_NODES_OF.get(request.scope["path"], MAX_NODES)

    def decode() -> R:
        raw = received if encoding == "identity" else _decompress(bytes(received), encoding, limit)
        if len(raw) > limit:
            raise _too_large(limit)
        return interpret(parse_object(raw, max_nodes))

    if encoding == "identity" and len(received) <= _SMALL:
        return decode()
    return await asyncio.to_thread(decode)


def parse_object(raw: bytes | bytearray, max_nodes: int = MAX_NODES) -> dict[str, Any]:
    try:
        # Plain UTF-8 is decoded where it lies, since each copy of a large body holds the GIL.
        if json.detect_encoding(raw) != "utf-8" or raw.endswith(b"\x1a"):
            raw = decode_text(bytes(raw)).encode()
        check_json_size(raw, max_nodes)
        value = msgspec.json.decode(raw) if raw and not raw.isspace() else {}
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadRequest(f"The body is not valid JSON: {error}. Check its quoting.") from error
    if not isinstance(value, dict):
        raise BadRequest("The body must be a JSON object.")
    return value


def convert(fields: dict[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert({name: value for name, value in fields.items() if value is not None}, kind)
    except msgspec.ValidationError as error:
        problem = str(error)
    if len(problem) > 400:  # it quotes the value, and ends with its place
        problem = f"{problem[:200]}...{problem[-200:]}"
    named = re.search(r"at `\$\.([^`]+)`", problem) or re.search(r"field `([^`]+)`", problem)
    raise BadRequest(f"The request is not valid: {problem}.", named[1] if named else None)


async def read_object(request: Incoming, chunks: AsyncIterator[bytes] | None = None) -> dict[str, Any]:
    return await _read(request, chunks, lambda fields: fields)


async def read_body(request: Incoming, kind: type[T], neutral: Neutral | None = None) -> T:
    """Fields that `kind` lacks are refused, or named in a reply header as ignored."""

    def interpret(fields: dict[str, Any]) -> T:
        note_user(request, fields)
        if not kind.__struct_config__.forbid_unknown_fields:
            FieldSorter(request.state.headers).sort(fields, kind.__struct_fields__, neutral or {})
        return convert(fields, kind)

    return await _read(request, None, interpret)
