"""Stored replies. Responses and chat completions share a table, and their ids' prefixes tell them apart."""

import asyncio

from adapter_hub.api.http import sending
from adapter_hub.api.http.service import Incoming, hub_of
from adapter_hub.api.http.wire import Answer
from adapter_hub.errors import NotFound


def checked(reply_id: str, prefix: str) -> str:
    if not reply_id.startswith(prefix):
        raise NotFound(f"Nothing of this kind has the id {reply_id[:80]!r}. Their ids begin with {prefix}.")
    return reply_id


async def fetch(request: Incoming, reply_id: str, prefix: str) -> Answer:
    return sending.json_bytes(await asyncio.to_thread(hub_of(request).responses.body, checked(reply_id, prefix)))


async def delete(request: Incoming, reply_id: str, prefix: str) -> None:
    await asyncio.to_thread(hub_of(request).responses.delete, checked(reply_id, prefix))
