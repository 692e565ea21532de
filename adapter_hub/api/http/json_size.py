"""Counts what UTF-8 JSON holds, without building it.

A decoder is one C call, which keeps the GIL and so the event loop, on whichever thread it runs.
Its time goes with the number of values, not of bytes. These limits keep that call short.
"""

from collections.abc import Iterator
from itertools import accumulate

from adapter_hub.errors import LimitExceeded
from adapter_hub.settings import MAX_NESTING

MAX_VALUES = 1_200_000  # 1,024 prompts of 1,024 token ids fit
MAX_NODES = 250_000  # objects, lists and fields, which cost several times what a number does

_SLICE = 1 << 16
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},:'))
_DEPTH_CHANGE = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


def _punctuation(text: bytes | bytearray) -> Iterator[bytes]:
    """The brackets, commas and colons outside strings, a slice of the text at a time."""
    in_string, escape = 0, b""
    for start in range(0, len(text), _SLICE):
        piece = escape + text[start : start + _SLICE]
        piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.translate(None, _NOT_PUNCTUATION).replace(b'""', b"").split(b'"')
        yield b"".join(parts[in_string::2])
        in_string = (in_string + len(parts) - 1) % 2


def check_json_size(text: bytes | bytearray, max_nodes: int) -> None:
    """Text that is not JSON may pass; the decoder stops at its first fault."""
    depth = values = nodes = 0
    for marks in _punctuation(text):
        changes = map(_DEPTH_CHANGE.__getitem__, marks.translate(None, b",:"))
        depths = list(accumulate(changes, initial=depth))
        if max(depths) > MAX_NESTING:
            raise LimitExceeded(f"The body is nested past the limit of {MAX_NESTING} levels.")
        opened = marks.count(b"[") + marks.count(b"{")
        values += opened + marks.count(b",")
        nodes += opened + marks.count(b":")
        if nodes > max_nodes:
            raise LimitExceeded(
                f"The body is over the limit of {max_nodes:,} objects, lists and fields. "
                "Send fewer messages, tools or rows in one request."
            )
        if values > MAX_VALUES:
            raise LimitExceeded(
                f"The body is over the limit of {MAX_VALUES:,} values. Send fewer token ids or items in one request."
            )
        if (depth := depths[-1]) < 0:
            return
