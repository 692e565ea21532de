"""An image among a message's parts, in each dialect's spelling."""

import re
from typing import Any

from msgspec import Struct

from adapter_hub.api.http.fields import FieldSorter, hints, refused
from adapter_hub.api.http.wire import Json
from adapter_hub.errors import BadRequest, Unsupported
from adapter_hub.text.chat import Image

IMAGE_PARTS = ("image_url", "input_image", "image")
_HINTS = {
    **hints("detail uuid cache_control prompt_cache_breakpoint"),
    **refused("transformations", unless=({}, {"oversized_image": "downsize"})),
    **refused("min_pixels max_pixels resized_width resized_height"),  # Qwen's own
}
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_BASE64 = re.compile(r"[\w+/=\s-]{32,}", re.ASCII)
_CURE = "Send the file itself, as data:image/png;base64,... or, to /v1/messages, as a source of type base64."


class _Part(Struct):
    type: str
    image_url: str | Json | None = None  # OpenAI's
    source: Json | None = None  # Anthropic's
    url: str | None = None  # transformers'
    file_id: str | None = None


class _Url(Struct):
    url: str


class _Source(Struct):
    type: str
    data: str | None = None
    url: str | None = None
    file_id: str | None = None
    media_type: str | None = None  # the file's own first bytes decide


def image_at(url: str, where: str) -> Image:
    """`url` is a data URL, or bare base64."""
    if found := _DATA_URL.match(url):
        return Image(url[found.end() :], where)
    if _BASE64.fullmatch(url[:4096]):
        return Image(url, where)
    if url[:5].lower() == "data:":
        raise BadRequest(f"The data URL in {where} is not base64. {_CURE}", where)
    raise Unsupported(f"{where} names an image, and the hub fetches no URL and opens no path. {_CURE}", where)


def read_image(fields: Any, where: str, sorter: FieldSorter) -> Image:
    part = sorter.read(fields, _Part, where, _HINTS)
    given, file_id = [part.url], part.file_id
    if isinstance(part.image_url, dict):
        given.append(sorter.read(part.image_url, _Url, f"{where}.image_url", _HINTS).url)
    else:
        given.append(part.image_url)
    if part.source is not None:
        source = sorter.read(part.source, _Source, f"{where}.source")
        given, file_id = [*given, source.data, source.url], file_id or source.file_id
    if file_id:
        raise Unsupported(f"{where} has a file_id, and the hub stores no files. {_CURE}", where)
    if len(urls := [url for url in given if url]) != 1:
        message = f"{where} is of type {part.type}, and must hold one image, not {len(urls)}. {_CURE}"
        raise Unsupported(message, where.partition("[")[0])
    return image_at(urls[0], where)
