"""Prompt-lookup speculation: guess that the text goes on as it did the last time it got here."""

_GUESSES = ((16, 23), (8, 11), (4, 5), (2, 2))  # a match this long earns a guess this long
_LONGEST_BACKOFF = 32


class Drafter:
    def __init__(self) -> None:
        self._text = ""  # one character for each token, so that str.rfind does the search
        self._misses = 0
        self._backoff = 0

    def guess(self, history: list[int], most: int) -> list[int]:
        if self._backoff:
            self._backoff -= 1
            return []
        self._text += "".join(map(chr, history[len(self._text) :]))
        for matched, length in _GUESSES:
            found = self._text.rfind(self._text[-matched:], 0, len(self._text) - 1)
            if found >= 0:
                return history[found + matched : found + matched + min(length, most)]
        return []

    def record(self, accepted: int) -> None:
        """Guess less often while guesses fail, so that text which never repeats pays almost nothing."""
        self._misses = 0 if accepted else self._misses + 1
        self._backoff = min(2 ** (self._misses - 1), _LONGEST_BACKOFF) if self._misses > 1 else 0
