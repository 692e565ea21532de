"""A Messages reply. The unstreamed body is what its events add up to."""

import secrets
from collections.abc import Iterator

import msgspec

from adapter_hub.api.http import wire
from adapter_hub.api.http.wire import Json
from adapter_hub.hub.reply import Delta, Reply
from adapter_hub.text.replies import Piece

_BLOCK_TYPES = {"content": "text", "reasoning": "thinking", "call": "tool_use", "arguments": "tool_use"}
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use", "stop": "end_turn"}
_SIGNATURE = "unsigned"  # clients send back only the thinking that has one


def _tool_input(arguments: str) -> Json:
    """`input` must be an object, so arguments that are cut short or malformed are wrapped in one."""
    try:
        return msgspec.json.decode(arguments or "{}", type=dict)
    except (msgspec.DecodeError, RecursionError):
        return {"INVALID_JSON": arguments}


class MessageEvents:
    """Each event shows the body as it is at that moment, so encode it before asking for the next."""

    def __init__(self, reply: Reply) -> None:
        self._reply, self._calls = reply, 0
        self._block: Json = {}  # the open one, if any
        self._texts: list[str] = []  # of the open block
        self.body: Json = wire.identity(reply.model) | {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def _usage(self, output_tokens: int) -> Json:
        """Anthropic counts cached tokens apart from the input."""
        return {
            "input_tokens": len(self._reply.plan.job.prompt) - self._reply.cached,
            "cache_read_input_tokens": self._reply.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": output_tokens,
        }

    def _block_event(self, kind: str, **fields: object) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self.body["content"]) - 1, **fields}

    def add(self, delta: Delta) -> Iterator[Json]:
        if delta.is_first:
            yield {"type": "message_start", "message": self.body | {"usage": self._usage(0)}}
        for piece in delta.pieces:
            kind = _BLOCK_TYPES[piece.kind]
            if piece.kind == "call" or self._block.get("type") != kind:
                yield from self._close_block()
                yield self._open_block(piece)
            if piece.kind == "arguments":
                yield self._block_event("delta", delta={"type": "input_json_delta", "partial_json": piece.text})
            elif piece.kind != "call":
                yield self._block_event("delta", delta={"type": f"{kind}_delta", kind: piece.text})
            if piece.kind != "call":
                self._texts.append(piece.text)
        if delta.finish:
            yield from self._finish(delta.finish)

    def _open_block(self, piece: Piece) -> Json:
        if piece.kind == "content":
            self._block = {"type": "text", "text": ""}
        elif piece.kind == "reasoning":
            self._block = {"type": "thinking", "thinking": "", "signature": ""}
        else:
            call, self._calls = self._reply.calls[self._calls], self._calls + 1
            self._block = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
        self.body["content"].append(self._block)
        return self._block_event("start", content_block=self._block)

    def _close_block(self) -> Iterator[Json]:
        if not (block := self._block):
            return
        text, self._texts, self._block = "".join(self._texts), [], {}
        if block["type"] == "tool_use":
            block["input"] = _tool_input(text)
        else:
            block[block["type"]] = text
        if block["type"] == "thinking":
            block["signature"] = _SIGNATURE
            yield self._block_event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield self._block_event("stop")

    def _finish(self, finish: str) -> Iterator[Json]:
        if not self.body["content"]:
            yield self._open_block(Piece("content", ""))
        yield from self._close_block()
        sequence = self._reply.stop_string if finish == "stop" else None
        stop = {"stop_reason": "stop_sequence" if sequence else _STOP_REASONS[finish], "stop_sequence": sequence}
        self.body |= stop | {"usage": self._usage(len(self._reply.tokens))}
        yield {"type": "message_delta", "delta": stop, "usage": self.body["usage"]}
        yield {"type": "message_stop"}
