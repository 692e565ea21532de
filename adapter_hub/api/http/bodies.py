"""Reads a JSON body, whatever its content type, within the stated limits."""

import gzip
import io
import re
import zlib
from collections.abc import AsyncIterator, Mapping
from typing import Any, TypeVar

import msgspec
import zstandard

from adapter_hub.api.http.service import Incoming, service_of
from adapter_hub.core.files import decode_text
from adapter_hub.errors import BadRequest, LimitExceeded, TooLarge, Unsupported
from adapter_hub.settings import MAX_NESTING, MIB

T = TypeVar("T", bound=msgspec.Struct)
# Fields that we know and cannot honour, each with the values that ask for nothing.
Neutral = Mapping[str, tuple[Any, ...]]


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


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        if not (level := [child for group in children for child in group if isinstance(child, dict | list)]):
            return
    raise RecursionError


async def read_object(request: Incoming, chunks: AsyncIterator[bytes] | None = None) -> dict[str, Any]:
    limit = service_of(request).settings.max_body
    if (request.content_length or 0) > limit:
        raise _too_large(limit)
    received = bytearray()
    async for chunk in chunks or request.stream():
        received += chunk
        if len(received) > limit:
            raise _too_large(limit)
    raw = bytes(received)
    if (encoding := request.headers.get("content-encoding", "identity").lower()) != "identity":
        raw = _decompress(raw, encoding, limit)
    if len(raw) > limit:
        raise _too_large(limit)
    return parse_object(raw)


def parse_object(raw: bytes) -> dict[str, Any]:
    try:
        value = msgspec.json.decode(decode_text(raw).strip() or "{}")
        if not isinstance(value, dict):
            raise BadRequest("The body must be a JSON object.")
        _check_nesting(value)
    except RecursionError:
        raise LimitExceeded(f"The body is nested past the limit of {MAX_NESTING} levels.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadRequest(f"The body is not valid JSON: {error}. Check its quoting.") from error
    return value


def convert(fields: dict[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert({name: value for name, value in fields.items() if value is not None}, kind)
    except msgspec.ValidationError as error:
        named = re.search(r"at `\$\.([^`]+)`", str(error)) or re.search(r"field `([^`]+)`", str(error))
        raise BadRequest(f"The request is not valid: {error}.", named[1] if named else None) from error


async def read_body(request: Incoming, kind: type[T], neutral: Neutral | None = None) -> T:
    """Fields that nobody has heard of are named in a reply header, since a script may send anything."""
    fields, neutral = await read_object(request), neutral or {}
    if kind.__struct_config__.forbid_unknown_fields:
        return convert(fields, kind)
    unknown = []
    for name, value in fields.items():
        if name in kind.__struct_fields__ or value is None:
            continue
        if name not in neutral:
            unknown.append(re.sub(r"[^\w.-]", "?", name[:40], flags=re.ASCII))
        elif ... not in neutral[name] and value not in neutral[name]:
            raise Unsupported(f"{name} is not supported, and would change the answer. Leave it out.", name)
    if unknown:
        request.state.headers["x-adapter-hub-ignored"] = ", ".join(unknown[:20])
    return convert(fields, kind)
