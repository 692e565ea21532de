"""A Responses API reply. The unstreamed body is what its events add up to."""

import secrets
import time
from collections.abc import Iterator

from adapter_hub.api.http import wire
from adapter_hub.api.http.wire import Json
from adapter_hub.errors import HubError
from adapter_hub.hub.reply import Delta, Reply
from adapter_hub.text.replies import Piece

_PART_TYPES = {"message": "output_text", "reasoning": "reasoning_text"}
_ITEM_TYPES = {
    "content": "message",
    "reasoning": "reasoning",
    "call": "function_call",
    "arguments": "function_call",
}


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


class ResponseEvents:
    """Each event shows the body as it is at that moment, so encode it before asking for the next."""

    def __init__(self, body: Json, reply: Reply) -> None:
        self.body, self._reply = body, reply
        self._count = self._calls = 0
        self._item: Json | None = None

    def _event(self, kind: str, **fields: object) -> Json:
        self._count += 1
        return {"type": kind, "sequence_number": self._count - 1, **fields}

    def _item_event(self, kind: str, **fields: object) -> Json:
        assert self._item
        place = {"item_id": self._item["id"], "output_index": len(self.body["output"]) - 1}
        part = {} if self._item["type"] == "function_call" else {"content_index": 0}
        return self._event(f"response.{kind}", **place, **part, **fields)

    def begin(self) -> Iterator[Json]:
        for kind in ("response.created", "response.in_progress"):
            yield self._event(kind, response=self.body)

    def add(self, delta: Delta) -> Iterator[Json]:
        wanted = self._reply.plan.job.top_logprobs is not None
        logprobs = wire.shown_logprobs(self._reply, delta.tokens) if wanted else []
        for piece in delta.pieces:
            if piece.kind == "call" or not self._item or self._item["type"] != _ITEM_TYPES[piece.kind]:
                yield from self._close_item("completed")
                yield from self._open_item(piece)
            assert self._item
            if piece.kind == "arguments":
                self._item["arguments"] += piece.text
                yield self._item_event("function_call_arguments.delta", delta=piece.text)
            elif piece.kind != "call":
                part = self._item["content"][0]
                part["text"] += piece.text
                extra = {"logprobs": logprobs} if piece.kind == "content" else {}
                yield self._item_event(f"{part['type']}.delta", delta=piece.text, **extra)
                part.get("logprobs", []).extend(logprobs)
                logprobs = []

    def _open_item(self, piece: Piece) -> Iterator[Json]:
        kind = _ITEM_TYPES[piece.kind]
        item: Json = {"type": kind, "status": "in_progress"}
        if kind == "function_call":
            call, self._calls = self._reply.calls[self._calls], self._calls + 1
            item |= {"id": new_id("fc"), "call_id": call.id, "name": call.name, "arguments": ""}
        elif kind == "message":
            item |= {"id": new_id("msg"), "role": "assistant", "content": []}
        else:
            item |= {"id": new_id("rs"), "summary": [], "content": []}
        self._item = item
        self.body["output"].append(item)
        yield self._event("response.output_item.added", output_index=len(self.body["output"]) - 1, item=item)
        if kind in _PART_TYPES:
            extra: Json = {"annotations": [], "logprobs": []} if kind == "message" else {}
            item["content"].append({"type": _PART_TYPES[kind], "text": "", **extra})
            yield self._item_event("content_part.added", part=item["content"][0])

    def _close_item(self, status: str) -> Iterator[Json]:
        if not (item := self._item):
            return
        if item["type"] == "function_call":
            yield self._item_event("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        else:
            part = item["content"][0]
            extra = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
            yield self._item_event(f"{part['type']}.done", text=part["text"], **extra)
            yield self._item_event("content_part.done", part=part)
        item["status"] = status
        yield self._event("response.output_item.done", output_index=len(self.body["output"]) - 1, item=item)
        self._item = None

    def finish(self) -> Iterator[Json]:
        cut = self._reply.finish == "length"
        status = "incomplete" if cut else "completed"
        if not self.body["output"]:
            yield from self._open_item(Piece("content", ""))
        yield from self._close_item(status)
        counted = wire.usage([self._reply])
        self.body |= {
            "status": status,
            "completed_at": None if cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": counted["prompt_tokens"],
                "output_tokens": counted["completion_tokens"],
                "total_tokens": counted["total_tokens"],
                "input_tokens_details": counted["prompt_tokens_details"],
                "output_tokens_details": counted["completion_tokens_details"],
            },
        }

    def last(self, cut_event: str) -> Json:
        return self._event(
            f"response.{cut_event if self._reply.finish == 'length' else 'completed'}", response=self.body
        )

    def fail(self, error: HubError) -> Iterator[Json]:
        details = wire.error_reply("/v1/responses", error)[1]["error"]
        yield self._event("error", code=error.code, message=error.message, param=error.param, error=details)
        self.body |= {"status": "failed", "error": {"code": error.code, "message": error.message}}
        yield self._event("response.failed", response=self.body)
