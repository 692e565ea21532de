"""Splits a reply, as it streams, into reasoning, content and tool calls."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

import regex

from adapter_hub.text.chat import Tool
from adapter_hub.text.prompts import Opening
from adapter_hub.text.scanning import Trimmer, split_at_marker
from adapter_hub.text.traits import CallStyle

THINK, END_THINK, CALL, END_CALL = "<think>", "</think>", "<tool_call>", "</tool_call>"
_CALL_HEAD = regex.compile(
    r'[\s;]*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_XML_CALL = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.S)
_XML_ARGUMENT = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.S)


@dataclass(frozen=True, slots=True)
class Piece:
    kind: Literal["content", "reasoning", "call", "arguments"]  # a call's text is its name; its arguments follow
    text: str


class ReplyParser:
    """With no tags or tools, all is content. Subclasses know a format's markers."""

    markers: tuple[str, ...] = ()

    def __init__(self, strip: bool = False) -> None:
        self._strip = strip
        self._content = Trimmer(None, None) if strip else Trimmer()
        self._reasoning = Trimmer("\n", "\n")
        self._pieces: list[Piece] = []
        self._buffer = ""
        self.state = "content"
        self.finished_calls = 0

    def feed(self, text: str, final: bool = False) -> list[Piece]:
        self._buffer += text
        while self._buffer and self._advance():
            pass
        if final:
            self._finish()
        pieces, self._pieces = self._pieces, []
        return pieces

    def _advance(self) -> bool:
        """Consumes what it can of the buffer. Returns False when it needs more text."""
        return self._pass_until("content", ()) is not None

    def _finish(self) -> None:
        self._emit("reasoning" if self.state == "reasoning" else "content", self._buffer)

    def _emit(self, kind: Any, text: str) -> None:
        trimmer = {"content": self._content, "reasoning": self._reasoning}.get(kind)
        if text := trimmer.feed(text) if trimmer else text:
            self._pieces.append(Piece(kind, text))

    def _pass_until(self, kind: str, markers: tuple[str, ...]) -> str | None:
        before, marker, self._buffer = split_at_marker(self._buffer, markers)
        self._emit(kind, before)
        return marker


class TagParser(ReplyParser):
    """<think> blocks, and calls as Qwen (in tags) or Llama (a bare JSON object) writes them."""

    markers = (THINK, END_THINK, CALL, END_CALL)

    def __init__(self, opening: Opening, style: CallStyle, tools: list[Tool], strip: bool) -> None:
        super().__init__(strip)
        self._tools = {tool.name: tool for tool in tools}
        self._tagged = bool(tools) and style == "tagged"
        self._answer_state = "bare" if tools and style == "bare" else "content"
        self.state = self._answer_state if opening == "content" else opening
        if self._tagged and not strip:
            self._content = Trimmer("", "\n")  # the newline before a call belongs to the call
        self._depth, self._in_string, self._escaped = 0, False, False

    def _advance(self) -> bool:
        state = getattr(self, f"_in_{self.state}")()
        self.state = state or self.state
        return state is not None

    def _in_free(self) -> str | None:
        start = self._buffer.lstrip()
        if start.startswith(THINK):
            self._buffer = start.removeprefix(THINK)
            return "reasoning"
        return None if THINK.startswith(start) else self._answer_state

    def _in_reasoning(self) -> str | None:
        if not self._pass_until("reasoning", (END_THINK,)):
            return None
        self._content.leading = None if self._strip else "\n"
        return self._answer_state

    def _in_content(self) -> str | None:
        return "call" if self._pass_until("content", (CALL,) if self._tagged else ()) else None

    def _in_bare(self) -> str | None:
        head = _CALL_HEAD.match(self._buffer, partial=True)
        if head and head.partial:
            return None
        return self._open_call(head) if head and head[1] in self._tools else "content"

    def _in_call(self) -> str | None:
        if head := _CALL_HEAD.match(self._buffer):
            return self._open_call(head)
        body, closed, rest = self._buffer.partition(END_CALL)
        if not closed:
            return None
        self._buffer = rest
        if call := self._parse_whole(body):
            self._emit("call", call[0])
            self._emit("arguments", json.dumps(call[1], ensure_ascii=False))
            self._close_call()
        else:
            self._emit("content", CALL + body + END_CALL)
        return "content"

    def _open_call(self, head: "regex.Match[str]") -> str:
        self._emit("call", head[1])
        self._buffer = self._buffer[head.end() - 1 :]
        return "arguments"

    def _close_call(self) -> None:
        self.finished_calls += 1
        self._content.held, self._content.leading = "", None

    def _in_arguments(self) -> str | None:
        for at, character in enumerate(self._buffer, 1):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = character == "\\" and not self._escaped
                continue
            self._in_string = character == '"'
            self._depth += (character in "{[") - (character in "}]")
            if not self._depth:
                self._emit("arguments", self._buffer[:at])
                self._buffer = self._buffer[at:]
                self._close_call()
                return "closing"
        self._emit("arguments", self._buffer)
        self._buffer = ""
        return None

    def _in_closing(self) -> str | None:
        _, marker, self._buffer = split_at_marker(self._buffer, (END_CALL if self._tagged else "}",))
        return self._answer_state if marker else None

    def _parse_whole(self, body: str) -> tuple[str, Any] | None:
        """A call that cannot stream: its name comes last, or it is in the XML of newer Qwen models."""
        if xml := _XML_CALL.fullmatch(body):
            schemas = self._tools[xml[1]].parameters.get("properties") if xml[1] in self._tools else None
            return xml[1], {key: _typed(text, schemas, key) for key, text in _XML_ARGUMENT.findall(xml[2])}
        call = _typed(body, None, "")
        if isinstance(call, dict) and isinstance(call.get("name"), str):
            arguments = call.get("arguments", call.get("parameters", {}))
            return call["name"], _typed(arguments, None, "") if isinstance(arguments, str) else arguments
        return None

    def _finish(self) -> None:
        if self.state == "call":
            self._buffer = CALL + self._buffer
        if self.state != "closing":
            super()._finish()
        if self._content.held and not self._strip and self.state == "content":
            self._pieces.append(Piece("content", self._content.held))


def _typed(text: str, schemas: Any, key: str) -> Any:
    schema = schemas.get(key) if isinstance(schemas, dict) else None
    try:
        return text if isinstance(schema, dict) and schema.get("type") == "string" else json.loads(text)
    except (ValueError, RecursionError):
        return text


class HarmonyParser(ReplyParser):
    """gpt-oss: messages of a header and a body, where the header names a channel and perhaps a function."""

    _ENDS = ("<|end|>", "<|call|>", "<|return|>")
    markers = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", *_ENDS)

    def __init__(self, opening: Opening, has_tools: bool, strip: bool) -> None:
        super().__init__(strip)
        self._has_tools = has_tools
        self.state = "content" if opening == "content" else "header"

    def _advance(self) -> bool:
        if self.state != "header":
            if not self._pass_until(self.state, self._ENDS):
                return False
            self.finished_calls += self.state == "arguments"
            self.state = "header"
            return True
        header, opened, body = self._buffer.partition("<|message|>")
        if not opened:
            return False
        self._buffer = body
        if self._has_tools and (recipient := re.search(r"to=functions\.([^\s<]+)", header)):
            self._emit("call", recipient[1])
            self.state = "arguments"
        else:
            self.state = "reasoning" if "<|channel|>analysis" in header else "content"
        return True

    def _finish(self) -> None:
        if self.state != "header":
            self._emit(self.state, self._buffer)
        elif not any(marker in self._buffer for marker in self.markers):
            self._emit("content", self._buffer)  # a model that ignores the format is still heard
