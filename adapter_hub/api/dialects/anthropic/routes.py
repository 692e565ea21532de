"""The Messages API's routes."""

import asyncio
from collections.abc import Iterator

from litestar import post

from adapter_hub.api.dialects.anthropic.body import MESSAGES_NOT_HONOURED, MessagesBody
from adapter_hub.api.dialects.anthropic.events import MessageEvents
from adapter_hub.api.http import sending, wire
from adapter_hub.api.http.bodies import read_body
from adapter_hub.api.http.service import Incoming, hub_of
from adapter_hub.api.http.wire import Answer, Json
from adapter_hub.hub.models import Model
from adapter_hub.hub.recording import record
from adapter_hub.hub.reply import Delta
from adapter_hub.hub.requests import render


async def _read(request: Incoming) -> tuple[MessagesBody, Model]:
    request.state.headers["request-id"] = request.state.headers["x-request-id"]
    body = await read_body(request, MessagesBody, MESSAGES_NOT_HONOURED)
    return body, await wire.choose_model(request, body.model, body.blend)


@post("/v1/messages", status_code=200, opt={"body": MessagesBody})
async def create_message(request: Incoming) -> Answer:
    """Answer a conversation, as Anthropic's Messages API does."""
    body, model = await _read(request)
    chat, wanted = await asyncio.to_thread(body.request, wire.sorter_of(request))
    generation = await hub_of(request).generate(model, wanted)
    (reply,) = generation.replies
    events = MessageEvents(reply)
    record(hub_of(request), events.body["id"], generation.replies, chat)

    def encode(delta: Delta) -> Iterator[bytes]:
        return (wire.event(event, event["type"]) for event in events.add(delta))

    def whole() -> Json:
        for _ in events.add(reply.as_delta()):
            pass
        return events.body

    if body.stream:
        return sending.stream(request, sending.encode_deltas(generation, encode))
    await generation.wait()
    return await sending.whole(whole)


@post("/v1/messages/count_tokens", status_code=200, opt={"body": MessagesBody})
async def count_message_tokens(request: Incoming) -> Json:
    """The length in tokens of a request's prompt."""
    body, model = await _read(request)
    prompt = await asyncio.to_thread(lambda: render(model, body.request(wire.sorter_of(request))[0]))
    return wire.identity(model) | {"input_tokens": len(prompt.ids)}


ROUTES = (create_message, count_message_tokens)
