"""OpenAI's Responses API."""

import asyncio
import dataclasses
import time
from collections.abc import AsyncIterator, Iterable
from typing import Annotated, Any

from litestar import Response, delete, get, post
from litestar.params import FromPath
from msgspec import Meta, Struct

from adapter_hub.api.dialects.messages import (
    Content,
    Effort,
    ToolChoice,
    WireMessage,
    flatten,
    read_chat,
    read_messages,
)
from adapter_hub.api.dialects.response_events import ResponseEvents, new_id
from adapter_hub.api.dialects.sampling import UNSUPPORTED, Alternatives
from adapter_hub.api.http import wire
from adapter_hub.api.http.bodies import Neutral, convert, read_body
from adapter_hub.api.http.service import Incoming, hub_of
from adapter_hub.api.http.wire import Answer, Json
from adapter_hub.core.models import SamplingOptions
from adapter_hub.errors import BadRequest, NotFound, Unsupported
from adapter_hub.hub.reply import Reply
from adapter_hub.hub.requests import Request
from adapter_hub.text.chat import Chat, Message, ToolCall

_UNSUPPORTED: Neutral = {
    **UNSUPPORTED,
    **dict.fromkeys(("conversation", "prompt", "max_tool_calls", "context_management"), ()),
    **dict.fromkeys(("max_tokens", "messages", "logit_bias", "reasoning_effort"), ()),
    "background": (False,),
    "truncation": ("disabled",),
    "n": (1,),
    "stream_options": (...,),
}


class _Reasoning(Struct):
    effort: Effort | None = None


class _Text(Struct):
    format: dict[str, Any] | None = None
    verbosity: str | None = None


class ResponsesBody(SamplingOptions, kw_only=True):
    input: str | list[dict[str, Any]] = []
    model: str | None = None
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    stream: bool = False
    store: bool = True
    previous_response_id: str | None = None
    reasoning: _Reasoning | None = None
    text: _Text | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    include: list[str] = []
    top_logprobs: Alternatives | None = None
    seed: int | None = None
    stop: list[str] | None = None
    ignore_eos: bool = False


class _ReasoningItem(Struct):
    content: Content = None


class _CallItem(Struct):
    name: str
    call_id: str = ""
    arguments: str = "{}"


class _OutputItem(Struct):
    call_id: str = ""
    output: Content = None


def _to_messages(items: list[Json]) -> list[Message]:
    """An assistant's reasoning, text and calls are separate items here, and one message to a template."""
    messages: list[Message] = []

    def extend_turn(content: str = "", reasoning: str | None = None, calls: Iterable[ToolCall] = ()) -> None:
        last = messages[-1] if messages else None
        said = last and (last.content or last.calls)
        if not last or last.role != "assistant" or (said and (content or reasoning)):
            messages.append(last := Message("assistant", ""))
        merged = {"content": last.content + content, "reasoning": reasoning or last.reasoning}
        messages[-1] = dataclasses.replace(last, **merged, calls=[*last.calls, *calls])  # type: ignore[arg-type]

    for item in items:
        kind = item.get("type") or "message"
        if kind == "message":
            (message,) = read_messages([convert(item, WireMessage)])
            if message.role == "assistant":
                extend_turn(content=message.content)
            else:
                messages.append(message)
        elif kind == "reasoning":
            extend_turn(reasoning=flatten(convert(item, _ReasoningItem).content, "input"))
        elif kind == "function_call":
            call = convert(item, _CallItem)
            extend_turn(calls=[ToolCall(call.call_id, call.name, call.arguments)])
        elif kind == "function_call_output":
            result = convert(item, _OutputItem)
            names = [call.name for message in messages for call in message.calls if call.id == result.call_id]
            if not names:
                raise BadRequest(f"No function_call has the call_id {result.call_id[:80]!r}. Send it first.", "input")
            messages.append(Message("tool", flatten(result.output, "input"), call_id=result.call_id, name=names[-1]))
        else:
            raise Unsupported(f"Input items of type {str(kind)[:40]} are not supported.", "input")
    return messages


def _initial_body(body: ResponsesBody, chat: Chat, reply: Reply) -> Json:
    sampling, effort = reply.plan.job.sampling, body.reasoning.effort if body.reasoning else None
    text_format = (body.text and body.text.format) or {"type": "text"}
    if text_format.get("type") == "json_schema":  # Open Responses leaves the schema itself out of the echo
        text_format = {"name": "", "description": None, "strict": True} | text_format | {"schema": None}
    absent = dict.fromkeys(("description", "parameters", "strict"))
    return wire.identity(reply.model) | {
        "id": new_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "output": [],
        **dict.fromkeys(("completed_at", "incomplete_details", "error", "usage", "max_tool_calls")),
        **dict.fromkeys(("safety_identifier", "prompt_cache_key")),
        **{name: getattr(body, name) for name in ("previous_response_id", "instructions", "max_output_tokens")},
        **{name: getattr(body, name) for name in ("tool_choice", "parallel_tool_calls", "store", "metadata")},
        **{name: getattr(sampling, name) for name in ("temperature", "top_p", "presence_penalty", "frequency_penalty")},
        "tools": [{"type": "function"} | absent | tool.definition for tool in chat.tools],
        "text": {"format": text_format},
        "reasoning": {"effort": "none" if effort == "minimal" else effort, "summary": None},
        "top_logprobs": body.top_logprobs or 0,
        "truncation": "disabled",
        "background": False,
        "service_tier": "default",
    }


async def _conversation(request: Incoming, body: ResponsesBody) -> list[Json]:
    items: list[Json] = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    if body.previous_response_id:
        try:
            items = (await asyncio.to_thread(hub_of(request).responses.load, body.previous_response_id))[1] + items
        except NotFound as error:
            raise BadRequest(error.message, "previous_response_id") from None
    if not items:
        raise BadRequest("input is empty. Give text, or a list of items.", "input")
    return items


def _encode(events: Iterable[Json]) -> bytes:
    return b"".join(wire.event(event, event["type"]) for event in events)


@post("/v1/responses", status_code=200, opt={"body": ResponsesBody})
async def create_response(request: Incoming) -> Answer:
    """Answer text or items, as OpenAI's Responses API does."""
    hub, body = hub_of(request), await read_body(request, ResponsesBody, _UNSUPPORTED)
    if body.text and body.text.verbosity not in (None, "medium"):
        raise Unsupported("text.verbosity is not supported. Ask for the length in the instructions.", "text.verbosity")
    model = await wire.choose_model(request, body.model)
    items = await _conversation(request, body)
    messages = [Message("system", body.instructions)] if body.instructions else []
    text_format, effort = (
        (body.text and body.text.format) or {},
        body.reasoning.effort if body.reasoning else None,
    )
    chat = read_chat(body, messages + _to_messages(items), text_format, "text.format", effort)
    wants_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    wanted = Request(
        *(chat, body, body.max_output_tokens),
        seed=body.seed,
        stop=body.stop,
        ignore_eos=body.ignore_eos,
        top_logprobs=(body.top_logprobs or 0) if wants_logprobs else None,
    )
    generation = await hub.generate(model, wanted)
    events = ResponseEvents(_initial_body(body, chat, generation.replies[0]), generation.replies[0])

    async def run() -> AsyncIterator[bytes]:
        yield _encode(events.begin())
        async for delta in generation.deltas():
            if encoded := _encode(events.add(delta)):
                yield encoded
        yield _encode(events.finish())
        if body.store:  # before the last event, on which a client may at once ask for it
            await asyncio.to_thread(hub.responses.save, events.body, items + events.body["output"])
        yield _encode([events.last(hub.settings.cut_response_event)])

    if body.stream:
        return wire.stream(request, run(), lambda error: _encode(events.fail(error)))
    async for _ in run():
        pass
    return Response(events.body)


@get("/v1/responses/{response_id:str}")
async def get_response(request: Incoming, response_id: FromPath[str]) -> Json:
    """A stored response."""
    return (await asyncio.to_thread(hub_of(request).responses.load, response_id))[0]


@delete("/v1/responses/{response_id:str}", status_code=200)
async def delete_response(request: Incoming, response_id: FromPath[str]) -> Json:
    """Delete a stored response."""
    await asyncio.to_thread(hub_of(request).responses.delete, response_id)
    return {"id": response_id, "object": "response", "deleted": True}


ROUTES = (create_response, get_response, delete_response)
