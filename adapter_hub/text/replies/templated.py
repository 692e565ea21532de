"""Replies that are read by the `response_template` that their tokenizer brings."""

import json
from collections.abc import Iterable
from typing import Any

from adapter_hub.text.chat import Tool
from adapter_hub.text.replies.blocks import BlockFormat
from adapter_hub.text.replies.format import ReplyFormat
from adapter_hub.text.replies.parser import Piece, ReplyParser, Start
from adapter_hub.text.scanning import Trimmer

_STATES = {"thinking": "reasoning", "reasoning": "reasoning", "reasoning_content": "reasoning", "tool_calls": "call"}
_PATTERN_SECONDS = 0.25
_FAILURES = (ValueError, KeyError, TypeError, RecursionError, TimeoutError)


def _delimiters(field: dict[str, Any]) -> str:
    """Near enough to their literal text to look for a marker in."""
    written = (field.get(key, "") for key in ("open", "open_pattern", "close", "close_pattern"))
    return " ".join(text if isinstance(text, str) else " ".join(text) for text in written).replace("\\", "")


def adds_to(spec: dict[str, Any], form: ReplyFormat, knows_calls: bool) -> bool:
    """Whether a valid response template sets off anything that `form` does not."""
    return any(
        not any(marker in _delimiters(field) for marker in form.markers)
        for name, field in spec["fields"].items()
        if field.keys() & {"open", "open_pattern"} and not (name == "tool_calls" and knows_calls)
    )


class _Timed:
    """A pattern from an adapter's files, which must not hold up the hub."""

    def __init__(self, pattern: Any) -> None:
        self._pattern = pattern

    def search(self, text: str, position: int, partial: bool = False) -> Any:
        return self._pattern.search(text, position, partial=partial, timeout=_PATTERN_SECONDS)

    def finditer(self, text: str) -> Any:
        return self._pattern.finditer(text, timeout=_PATTERN_SECONDS)


def fault_in(spec: Any) -> str | None:
    try:
        _load(spec)
    except _FAILURES as error:
        return str(error)[:300]
    return None


def _load(spec: Any) -> Any:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    template = load_response_template(spec)
    template.start_anchor_re = _Timed(template.start_anchor_re)
    for field in template.fields.values():
        field.open_re, field.close_re = (one and _Timed(one) for one in (field.open_re, field.close_re))
    return template


class TemplatedFormat(BlockFormat):
    """A response template says how to read a reply but not how to write one, so grammars stay `known`'s."""

    def __init__(self, known: BlockFormat, spec: dict[str, Any], tokens: Iterable[str]) -> None:
        super().__init__(known.reasoning, known.knows_reasoning, known.syntaxes)
        self._with_calls = _load(spec)
        others = {name: field for name, field in spec["fields"].items() if name != "tool_calls"}
        self._without_calls = _load(spec | {"fields": others or {"content": {}}})
        written = json.dumps(spec, ensure_ascii=False).replace("\\", "")
        self.markers += tuple(token for token in tokens if token in written)

    def parser(self, start: Start, tools: list[Tool], strip: bool, bound: bool) -> ReplyParser:
        if bound:
            return super().parser(start, tools, strip, bound)
        return TemplatedParser(self._with_calls if tools else self._without_calls, start, tools)


class TemplatedParser(ReplyParser):
    """Text that the template cannot read, and all after it, is content."""

    def __init__(self, template: Any, start: Start, tools: list[Tool]) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        super().__init__(start, strip=True)
        self._reasoning = Trimmer(None, None)
        self._length = 0
        self._call_text: list[str] = []
        self._stream: Any = None
        try:
            self._stream = ResponseParser(template, start.tail, tools=[tool.definition for tool in tools])
        except _FAILURES:
            return
        self._read(event for event in self._stream.initial_events if event["type"] != "region_chunk")
        self._pieces, self.finished_calls = [], 0

    def _advance(self) -> bool:
        # transformers goes over its whole buffer at each step, so the steps grow with the reply.
        if self._stream and len(self._buffer) * 256 < self._length:
            return False
        self._length += len(self._buffer)
        self._step(self._release(), final=False)
        return False

    def _step(self, text: str, final: bool, end_token: str = "") -> None:
        try:
            if self._stream:
                self._read(self._stream.feed(text))
                text = ""
                self._read(self._stream.feed(end_token if self.state == "call" else ""))
                self._read(self._stream.finalize()[1] if final else ())
        except _FAILURES:
            self._stream, self.state = None, "content"
            text = "".join(self._call_text) + text
        self._emit("content", text)

    def _read(self, events: Iterable[dict[str, Any]]) -> None:
        for event in events:
            self.state = _STATES.get(event["field"], "content")
            if event["type"] == "region_chunk" and self.state == "call":
                self._call_text.append(event["text"])
            elif event["type"] == "region_chunk":
                self._emit("reasoning" if self.state == "reasoning" else "content", event["text"])
            elif event["type"] == "region_close":
                if self.state == "call":
                    self._read_calls(event["value"])
                self.state = "content"

    def _read_calls(self, value: Any) -> None:
        entries = value if isinstance(value, list) else [value]
        functions: list[Any] = [dict(entry).get("function", entry) for entry in entries]
        self._emit_calls([(str(one["name"]), one.get("arguments", {})) for one in functions])
        self._call_text = []

    def finish(self, end_token: str = "") -> list[Piece]:
        self._step(self._release(), final=True, end_token=end_token)
        return self._pieces
