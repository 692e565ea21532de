"""Reads the values that models write in calls: JSON, Python's literals and Gemma's."""

import re
from typing import Any

import msgspec

GEMMA_QUOTE = '<|"|>'
NAME = r"[\w.:-]{1,128}"
_SPACE = re.compile(r"\s*")
_STRING = re.compile(
    r'<\|"\|>(?P<raw>.*?)<\|"\|>'
    r'|"(?P<double>(?:[^"\\]|\\.)*+)"'
    # Some templates escape nothing, so a quote ends a string only where a value can end.
    r"|'(?P<single>(?:[^'\\]|\\.|'(?!\s*(?:[,:)\]}]|\Z)))*+)'",
    re.S,
)
_KEY = re.compile(r"[^:=,(){}\[\]]+")
_WORD = re.compile(r"[\w.+-]+")
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", "'": "'", '"': '"'}


def read_json(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from error


class Literals:
    """A cursor over `text`. Its methods raise ValueError at what they cannot read."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self._text, self._past_space())
        self._at = found.end() if found else self._at
        return found

    def take(self, mark: str) -> bool:
        found = self._text.startswith(mark, self._past_space())
        self._at += len(mark) * found
        return found

    @property
    def is_over(self) -> bool:
        return self._past_space() == len(self._text)

    def value(self) -> Any:
        if (text := self._string()) is not None:
            return text
        if self.take("{"):
            return self.pairs("}")
        if self.take("["):
            items = []
            while not self.take("]"):
                items.append(self.value())
                self.take(",")
            return items
        word = self._expect(_WORD)
        return read_json(_PYTHON.get(word, word))

    def pairs(self, closer: str) -> dict[str, Any]:
        pairs = {}
        while not self.take(closer):
            if (key := self._string()) is None:
                key = self._expect(_KEY).strip()
            if not (self.take(":") or self.take("=")):
                raise ValueError("a key has no value")
            pairs[key] = self.value()
            self.take(",")
        return pairs

    def _past_space(self) -> int:
        space = _SPACE.match(self._text, self._at)
        self._at = space.end() if space else self._at
        return self._at

    def _expect(self, pattern: re.Pattern[str]) -> str:
        if not (found := self.match(pattern)):
            raise ValueError("a value is cut short or malformed")
        return found[0]

    def _string(self) -> str | None:
        if not (found := self.match(_STRING)):
            return None
        if found["raw"] is not None:
            return found["raw"]
        try:
            return read_json(found[0])
        except ValueError:
            return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[0]), found[0][1:-1])


def read_literal(text: str) -> Any:
    """One whole value."""
    literals = Literals(text)
    value = literals.value()
    if not literals.is_over:
        raise ValueError("text follows the value")
    return value
