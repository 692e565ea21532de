"""What recent uploads came to. A page that aborts one cannot tell whether the hub had already acted on it."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

from adapter_hub.errors import NotFound

T = TypeVar("T")
_KEPT = 32


class Outcomes:
    def __init__(self) -> None:
        self._replies: dict[str, asyncio.Future[Any]] = {}

    async def keep(self, request_id: str | None, work: Awaitable[T]) -> T:
        if not request_id:
            return await work
        reply = self._replies[request_id[:64]] = asyncio.get_running_loop().create_future()
        if len(self._replies) > _KEPT:
            del self._replies[next(iter(self._replies))]
        result = None
        try:
            return (result := await work)
        finally:
            reply.set_result(result)

    async def wait_for(self, request_id: str) -> Any:
        reply = self._replies.get(request_id)
        if reply is None or (result := await asyncio.shield(reply)) is None:
            raise NotFound("No recent upload with that x-request-id changed anything.")
        return result
