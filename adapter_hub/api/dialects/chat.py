"""OpenAI's chat completions."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any

from litestar import Response, post
from msgspec import Meta

from adapter_hub.api.dialects.messages import Effort, Messages, ToolChoice, read_chat, read_messages
from adapter_hub.api.dialects.sampling import UNSUPPORTED, Alternatives, CompletionFields
from adapter_hub.api.http import wire
from adapter_hub.api.http.bodies import read_body
from adapter_hub.api.http.service import Incoming, hub_of
from adapter_hub.api.http.wire import Answer, Json
from adapter_hub.hub.generation import Generation
from adapter_hub.hub.models import Model
from adapter_hub.hub.reply import Delta, Reply
from adapter_hub.hub.requests import render
from adapter_hub.text.chat import Chat


class ChatBody(CompletionFields, kw_only=True):
    messages: Messages
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: dict[str, Any] = {}
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def chat(self) -> Chat:
        messages = read_messages(self.messages)
        return read_chat(self, messages, self.response_format, "response_format", self.reasoning_effort)


def envelope(prefix: str, kind: str, model: Model) -> Json:
    stamp = {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time())}
    return stamp | wire.identity(model) | {"system_fingerprint": model.digest or "base"}


async def stream_choices(
    head: Json, generation: Generation, choices_of: Callable[[Delta], list[Json]], wants_usage: bool
) -> AsyncIterator[bytes]:
    """The last chunk carries the timings: the one with the usage, if that was asked for."""
    replies = generation.replies
    async for delta in generation.deltas():
        chunks = [head | {"choices": [choice]} for choice in choices_of(delta)]
        if delta.finish and all(reply.finish for reply in replies):
            if wants_usage:
                chunks.append(head | {"choices": [], "usage": wire.usage(replies)})
            chunks[-1]["timings"] = wire.timings(replies)
        if chunks:
            yield b"".join(map(wire.event, chunks))
    yield wire.DONE


def _logprobs(reply: Reply, delta: Delta | None = None) -> Json | None:
    if reply.plan.job.top_logprobs is None:
        return None
    return {"content": wire.shown_logprobs(reply, (delta or reply).tokens), "refusal": None}


def _choice(reply: Reply) -> Json:
    message: Json = {"role": "assistant", "content": reply.content or (None if reply.calls else "")}
    if reasoning := reply.text_of("reasoning"):
        message["reasoning_content"] = reasoning
    if reply.calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in reply.calls
        ]
    return {
        "index": reply.index,
        "message": message,
        "logprobs": _logprobs(reply),
        "finish_reason": reply.finish,
    }


def _streamed_choices(delta: Delta) -> list[Json]:
    reply = delta.reply
    change: Json = {"role": "assistant", "content": ""} if delta.is_first else {}
    calls: dict[int, Json] = {}
    index = len(reply.calls) - 1 - sum(piece.kind == "call" for piece in delta.pieces)
    for piece in delta.pieces:
        if piece.kind == "call":
            index += 1
            function = {"name": piece.text, "arguments": ""}
            calls[index] = {
                "index": index,
                "id": reply.calls[index].id,
                "type": "function",
                "function": function,
            }
        elif piece.kind == "arguments":
            call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
            call["function"]["arguments"] += piece.text
        else:
            key = "content" if piece.kind == "content" else "reasoning_content"
            change[key] = change.get(key, "") + piece.text
    if calls:
        change["tool_calls"] = list(calls.values())
    logprobs = _logprobs(reply, delta)
    choices: list[Json] = []
    if change or (logprobs and logprobs["content"]):
        choices.append({"index": reply.index, "delta": change, "logprobs": logprobs, "finish_reason": None})
    if delta.finish:
        choices.append({"index": reply.index, "delta": {}, "logprobs": None, "finish_reason": delta.finish})
    return choices


@post("/v1/chat/completions", status_code=200, opt={"body": ChatBody})
async def chat_completions(request: Incoming) -> Answer:
    """Answer a conversation, as OpenAI's chat completions do."""
    body = await read_body(request, ChatBody, UNSUPPORTED)
    model = await wire.choose_model(request, body.model)
    top_logprobs = (body.top_logprobs or 0) if body.logprobs or body.top_logprobs else None
    wanted = body.request(body.chat(), body.max_completion_tokens, top_logprobs=top_logprobs)
    generation = await hub_of(request).generate(model, wanted)
    if body.stream:
        head = envelope("chatcmpl", "chat.completion.chunk", model)
        return wire.stream(request, stream_choices(head, generation, _streamed_choices, body.wants_usage))
    replies = await generation.wait()
    totals = {"usage": wire.usage(replies), "timings": wire.timings(replies)}
    return Response(envelope("chatcmpl", "chat.completion", model) | {"choices": list(map(_choice, replies))} | totals)


@post("/apply-template", status_code=200, opt={"body": ChatBody})
async def apply_template(request: Incoming) -> Json:
    """The exact prompt, and its token ids, that a chat request would be answered from."""
    body = await read_body(request, ChatBody, UNSUPPORTED)
    model = await wire.choose_model(request, body.model)
    prompt = await asyncio.to_thread(render, model, body.chat())
    return wire.identity(model) | {"prompt": prompt.text, "tokens": prompt.ids}


ROUTES = (chat_completions, apply_template)
