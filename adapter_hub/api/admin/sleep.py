"""Lending the KV store's memory to a trainer on the same device, by vLLM's routes."""

import asyncio

from litestar import get, post

from adapter_hub.api.http.service import Incoming, hub_of
from adapter_hub.api.http.wire import Json
from adapter_hub.errors import Unsupported


def _state(request: Incoming) -> Json:
    return {"is_sleeping": any(base.backend.asleep for base in hub_of(request).bases)}


@post("/sleep", status_code=200)
async def sleep(request: Incoming) -> Json:
    """Let running requests end, and free the KV store. The weights stay, and new requests wait for `/wake_up`."""
    if request.query_params.get("level", "1") != "1":
        raise Unsupported("The hub frees its KV store, and never its weights. Leave level out.", "level")
    for base in hub_of(request).bases:
        await asyncio.to_thread(base.backend.sleep)
    return _state(request)


@post("/wake_up", status_code=200)
async def wake_up(request: Incoming) -> Json:
    """Take the KV store's memory back."""
    for base in hub_of(request).bases:
        await asyncio.to_thread(base.backend.wake)
    return _state(request)


@get("/is_sleeping")
async def is_sleeping(request: Incoming) -> Json:
    """Whether requests are waiting for `/wake_up`."""
    return _state(request)


ROUTES = (sleep, wake_up, is_sleeping)
