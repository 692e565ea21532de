"""Text files as editors on any system save them."""

import json
from typing import Any


def decode_text(raw: bytes) -> str:
    """UTF-8, 16 or 32. Raises UnicodeDecodeError rather than guess a code page."""
    return raw.decode(json.detect_encoding(raw)).lstrip("\ufeff").rstrip("\x1a")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) is not value and result[key] != value:
            raise ValueError(f"the key {key!r} has two different values")
    return result


def parse_json(text: str) -> Any:
    """Raises ValueError for anything that is not one unambiguous JSON value."""
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
        if "\\ud" in text or "\\uD" in text:
            json.dumps(value, ensure_ascii=False).encode()  # half of a surrogate pair is not text
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return value
