"""A Responses API reply. The unstreamed body is what its events add up to."""

import secrets
import time
from collections.abc import Iterator, Mapping

from adapter_hub.api.dialects.logprobs import shown_tokens, token_logprobs
from adapter_hub.api.dialects.tools import Origin, custom_input
from adapter_hub.api.http import wire
from adapter_hub.api.http.wire import Json
from adapter_hub.core.jobs import Token
from adapter_hub.errors import HubError
from adapter_hub.hub.reply import Delta, Reply
from adapter_hub.text.replies import Piece

_PART_TYPES = {"message": "output_text", "reasoning": "reasoning_text"}
_ITEM_TYPES = {"content": "message", "reasoning": "reasoning"}
_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}  # OpenAI's list is closed


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


class ResponseEvents:
    """Each event shows the body as it is at that moment, so encode it before asking for the next."""

    def __init__(self, body: Json, reply: Reply, origins: Mapping[str, Origin], with_timings: bool) -> None:
        self.body, self._reply, self._origins, self._with_timings = body, reply, origins, with_timings
        self._count = self._calls = 0
        self._item: Json = {}  # the open one, if any
        self._texts: list[str] = []  # of the open item
        self._textless: list[Token] = []  # tokens whose text has not come out yet

    def _event(self, kind: str, **fields: object) -> Json:
        self._count += 1
        return {"type": kind, "sequence_number": self._count - 1, **fields}

    def _item_event(self, kind: str, **fields: object) -> Json:
        place = {"item_id": self._item["id"], "output_index": len(self.body["output"]) - 1}
        part = {"content_index": 0} if self._item["type"] in _PART_TYPES else {}
        timings = {"timings": wire.timings([self._reply])} if self._with_timings else {}
        return self._event(f"response.{kind}", **place, **part, **fields, **timings)

    def begin(self) -> Iterator[Json]:
        for kind in ("response.created", "response.in_progress"):
            yield self._event(kind, response=self.body)

    def add(self, delta: Delta) -> Iterator[Json]:
        wants_logprobs = self._reply.plan.job.top_logprobs is not None
        for step in delta.by_token() if wants_logprobs else [delta]:
            if wants_logprobs:
                self._textless += shown_tokens(self._reply, step.tokens)
            for piece in step.pieces:
                yield from self._add_piece(piece)
        if delta.finish:
            yield from self._finish()

    def _add_piece(self, piece: Piece) -> Iterator[Json]:
        if piece.kind == "call" or (piece.kind in _ITEM_TYPES and self._item.get("type") != _ITEM_TYPES[piece.kind]):
            yield from self._close_item("completed")
            yield from self._open_item(piece)
        tokens, self._textless = self._textless, []
        if piece.kind == "content":
            own = tokens if self._texts else self._without_markers(tokens, piece.text)
            logprobs = [token_logprobs(self._reply.model, token) for token in own]
            self._item["content"][0]["logprobs"] += logprobs
            yield self._item_event("output_text.delta", delta=piece.text, logprobs=logprobs)
        elif piece.kind == "reasoning":
            yield self._item_event("reasoning_text.delta", delta=piece.text)
        elif piece.kind == "arguments" and self._item["type"] == "function_call":
            yield self._item_event("function_call_arguments.delta", delta=piece.text)
        if piece.kind != "call":
            self._texts.append(piece.text)

    def _without_markers(self, tokens: list[Token], text: str) -> list[Token]:
        """The last tokens, as many as spell a message's first text. Those before only led up to it."""
        bytes_of, missing = self._reply.model.text.format.vocabulary.bytes_of, len(text.encode())
        start = len(tokens)
        while start and missing > 0:
            start -= 1
            missing -= len(bytes_of(tokens[start].id))
        return tokens[start:]

    def _new_item(self, piece: Piece) -> Json:
        if piece.kind == "content":
            return {"type": "message", "id": new_id("msg"), "role": "assistant", "content": []}
        if piece.kind == "reasoning":
            return {"type": "reasoning", "id": new_id("rs"), "summary": [], "content": []}
        call, self._calls = self._reply.calls[self._calls], self._calls + 1
        origin = self._origins.get(call.name, Origin(call.name))
        named = {"call_id": call.id, "name": origin.name} | (
            {"namespace": origin.namespace} if origin.namespace else {}
        )
        if origin.is_custom:
            return {"type": "custom_tool_call", "id": new_id("ctc"), **named, "input": ""}
        return {"type": "function_call", "id": new_id("fc"), **named, "arguments": ""}

    def _open_item(self, piece: Piece) -> Iterator[Json]:
        item = self._item = self._new_item(piece) | {"status": "in_progress"}
        self.body["output"].append(item)
        yield self._event("response.output_item.added", output_index=len(self.body["output"]) - 1, item=item)
        if item["type"] in _PART_TYPES:
            extra: Json = {"annotations": [], "logprobs": []} if item["type"] == "message" else {}
            item["content"].append({"type": _PART_TYPES[item["type"]], "text": "", **extra})
            yield self._item_event("content_part.added", part=item["content"][0])

    def _close_item(self, status: str) -> Iterator[Json]:
        if not (item := self._item):
            return
        text, self._texts = "".join(self._texts), []
        if item["type"] == "function_call":
            item["arguments"] = text
            yield self._item_event("function_call_arguments.done", name=item["name"], arguments=text)
        elif item["type"] == "custom_tool_call":
            item["input"] = custom_input(text)
            yield self._item_event("custom_tool_call_input.delta", delta=item["input"])
            yield self._item_event("custom_tool_call_input.done", input=item["input"])
        else:
            part = item["content"][0]
            part["text"] = text
            extra = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
            yield self._item_event(f"{part['type']}.done", text=text, **extra)
            yield self._item_event("content_part.done", part=part)
        item["status"] = status
        yield self._event("response.output_item.done", output_index=len(self.body["output"]) - 1, item=item)
        self._item = {}

    def _finish(self) -> Iterator[Json]:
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
                # OpenAI counts the writes that it bills. Ours are a side effect of reading the prompt.
                "input_tokens_details": counted["prompt_tokens_details"] | {"cache_write_tokens": 0},
                "output_tokens_details": counted["completion_tokens_details"],
            },
        }

    def last(self, cut_event: str) -> Json:
        kind = cut_event if self._reply.finish == "length" else "completed"
        return self._event(f"response.{kind}", response=self.body, timings=wire.timings([self._reply]))

    def fail(self, error: HubError) -> Iterator[Json]:
        yield from self._close_item("incomplete")
        details = wire.error_reply("/v1/responses", error)[1]["error"]
        yield self._event("error", code=error.code, message=error.message, param=error.param, error=details)
        failure = {"code": _FAILURE_CODES.get(error.status, "server_error"), "message": error.message}
        self.body |= {"status": "failed", "error": failure | {"type": error.code}}
        yield self._event("response.failed", response=self.body)
