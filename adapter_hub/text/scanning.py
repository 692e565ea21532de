"""Small streaming steps between tokens and a reply's text. Each holds back only what it must."""

import codecs
from collections.abc import Collection, Sequence

from adapter_hub.text.vocabulary import Vocabulary


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary, shown: Collection[str] = (), starts_text: bool = False) -> None:
        """Special tokens give no text, except those in `shown`."""
        self._vocabulary = vocabulary
        self._shown = {vocabulary.added.get(text) for text in shown}
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drop_space = starts_text and vocabulary.drops_first_space

    def feed(self, token: int) -> str:
        if token in self._vocabulary.special_ids and token not in self._shown:
            return ""
        piece = self._vocabulary.bytes_of(token)
        if self._drop_space:
            piece, self._drop_space = piece.removeprefix(b" "), False
        return self._decoder.decode(piece)

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)


def split_at_marker(text: str, markers: Sequence[str]) -> tuple[str, str | None, str]:
    """(before, marker, after) at the first marker. With none, `after` is a tail that may yet become one."""
    if found := [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]:
        at, marker = min(found)
        return text[:at], marker, text[at + len(marker) :]
    for at in range(max(0, len(text) - max(map(len, markers), default=0)), len(text)):
        if any(marker.startswith(text[at:]) for marker in markers):
            return text[:at], None, text[at:]
    return text, None, ""


class StopScanner:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None

    def feed(self, text: str) -> str:
        before, self.found, self._held = split_at_marker(self._held + text, self._stops)
        return before

    def flush(self) -> str:
        return "" if self.found else self._held


class Trimmer:
    """Drops leading characters, and holds back trailing ones until more text shows that they were not last."""

    def __init__(self, leading: str | None = "", trailing: str | None = "") -> None:
        self.leading, self._trailing = leading, trailing  # None is all white space
        self.held = ""

    def feed(self, text: str) -> str:
        text = self.held + text.lstrip(self.leading)
        if text:
            self.leading = ""
        kept = text.rstrip(self._trailing)
        self.held = text[len(kept) :]
        return kept
