"""What every request passes through first: its id, its path, access, readiness, the log, and its client leaving."""

import asyncio
import logging
import re
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any
from urllib.parse import quote

import msgspec
import structlog

from adapter_hub.api.http import access, paths, wire
from adapter_hub.api.http.memory import MemoryTrimmer
from adapter_hub.api.http.service import Service
from adapter_hub.core.callers import Caller, acting_as
from adapter_hub.errors import ClientLeft, HubError, Unavailable
from adapter_hub.hub.metrics import collect_replies
from adapter_hub.hub.queue import begin_request
from adapter_hub.hub.reply import Reply

Message = dict[str, Any]
_POLLED = ("/health", "/metrics", "/admin/status", "/admin/evals", "/console/")
_ENTER_AT_ONCE = 8  # requests with no key, in one turn of the event loop
log = logging.getLogger(__name__)


def _is_poll(method: str, path: str) -> bool:
    return method == "GET" and path.startswith(_POLLED)


def _token_counts(replies: list[Reply]) -> dict[str, int]:
    """As in the reply's `usage`, and up to where it stopped if its client left."""
    if not replies:
        return {}
    usage = wire.usage(replies)
    return {
        "prompt_tokens": usage["prompt_tokens"],
        "cached_tokens": usage["prompt_tokens_details"]["cached_tokens"],
        "completion_tokens": usage["completion_tokens"],
    }


class _Exchange:
    """One request's connection. Once the body is in, it listens for the client leaving."""

    def __init__(self, receive: Any, send: Any, headers: dict[str, str], stop_on_leaving: bool) -> None:
        self._receive = receive
        self._send = send
        self._headers = headers
        self._handler = asyncio.current_task() if stop_on_leaving else None
        self.listener: asyncio.Task[Message] | None = None
        self.late_headers: Callable[[], dict[str, str]] = dict  # read as the reply starts
        self.status: int | None = None
        self.left = self._complete = False

    async def receive(self) -> Message:
        if self.listener:
            return await asyncio.shield(self.listener)
        message: Message = await self._receive()
        if message["type"] == "http.disconnect":
            self.left = not self._complete
            if self.status is None:
                raise ClientLeft("The client left before it had sent its request.")
        elif not message.get("more_body"):
            self.listener = asyncio.create_task(self._listen())
        return message

    async def _listen(self) -> Message:
        message: Message = await self._receive()
        self.left = not self._complete
        if self.left and self._handler and self.status is None:  # Litestar stops a stream itself
            self._handler.cancel()
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            added = [(name.encode(), value.encode()) for name, value in (self._headers | self.late_headers()).items()]
            message["headers"] = [*message["headers"], *added]
        elif not message.get("more_body"):
            self._complete = True
        await self._send(message)

    async def refuse(self, path: str, error: HubError) -> None:
        status, body = wire.error_reply(path, error)
        headers = [(b"content-type", b"application/json")]
        await self.send({"type": "http.response.start", "status": status, "headers": headers})
        await self.send({"type": "http.response.body", "body": msgspec.json.encode(body)})


class Gateway:
    """The outermost ASGI application, which every request passes before Litestar routes it."""

    def __init__(self, app: Any, service: Service) -> None:
        self._app = app
        self._service = service
        self._trimmer = MemoryTrimmer()
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        # A burst that entered at once would go through each stage together, and none would reach the engine for long.
        self._entrance = asyncio.Semaphore(_ENTER_AT_ONCE)

    async def __call__(self, scope: Message, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began = time.perf_counter()
        path = paths.canonical(scope["path"])
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        given = headers.get("x-request-id", "")
        request_id = given if re.fullmatch(r"[\w-]{1,64}", given, re.A) else None
        own_id = uuid.uuid4().hex
        added = {"x-request-id": request_id or own_id, "x-content-type-options": "nosniff"}
        if path in ("/v1/systemone", "/v1/models"):
            added["x-typesafe-request-id"] = own_id
        state: Message = {"headers": added, "log": {}}
        if scope["method"] == "HEAD":  # answered as GET; the server, which keeps its own scope, drops the body
            scope = scope | {"method": "GET"}
        scope.update(path=path, raw_path=quote(path).encode(), state=state)
        # A change to the catalog runs to its end whether or not anyone waits for it.
        exchange = _Exchange(receive, send, added, stop_on_leaving=not paths.is_admin(path))
        structlog.contextvars.bind_contextvars(request_id=added["x-request-id"])
        replies = collect_replies()
        try:
            caller = await self._admit(scope["method"], path, headers, state)
            if caller.id and self._service.ready.is_set():
                exchange.late_headers = partial(self._service.hub.quotas.headers, caller)
            trimming = nullcontext() if _is_poll(scope["method"], path) else self._trimmer.during_request()
            with acting_as(caller), trimming:
                begin_request()
                await self._app(scope, exchange.receive, exchange.send)
        except HubError as error:
            state["log"]["error"] = error.code
            await exchange.refuse(path, error)
        except asyncio.CancelledError:
            if not exchange.left:
                raise
        finally:
            if exchange.listener:
                exchange.listener.cancel()
            self._record(scope, 499 if exchange.left else exchange.status or 500, began, headers, replies)
            replies.clear()  # they hold their adapters open, and the connection may keep this context

    async def _admit(self, method: str, path: str, headers: dict[str, str], state: Message) -> Caller:
        service = self._service
        caller = access.admit(method, path, headers, service.settings, service.keys)
        state["anonymous"] = caller is None
        caller = caller or Caller(role="inference")
        if caller.name:
            state["log"]["key"] = caller.name
        await self._wait_until_ready(method, path)
        if caller.name and service.ready.is_set():
            # A key's burst enters one request for each turn of the event loop, so another key's does not wait for it.
            async with self._turns[caller.name]:
                await asyncio.sleep(0)
            caller = access.with_base(caller, service.hub.bases)
        elif method == "POST":
            async with self._entrance:
                await asyncio.sleep(0)
        return caller

    async def _wait_until_ready(self, method: str, path: str) -> None:
        """Work waits for the base to load, since scripts do not retry. A look at the state is answered at once."""
        if self._service.ready.is_set() or path in ("/health", "/") or path.startswith("/console/"):
            return
        if method == "GET":
            raise Unavailable("The hub is loading its base. GET /health answers 200 when it is ready.")
        await self._service.ready.wait()

    def _record(self, scope: Message, status: int, began: float, headers: dict[str, str], replies: list[Reply]) -> None:
        """Counts, logs and traces the request, but never a header, a query or a body: those hold keys and prompts."""
        route = scope.get("path_template") or "(none)"
        if self._service.ready.is_set():
            self._service.hub.metrics.http.labels(route, status).inc()
        if _is_poll(scope["method"], route):
            return
        milliseconds = round((time.perf_counter() - began) * 1000, 1)
        fields = {"method": scope["method"], "route": route, "status": status, "ms": milliseconds}
        fields |= scope["state"]["log"] | _token_counts(replies)
        if self._service.tracer:
            request_id = scope["state"]["headers"]["x-request-id"]
            trace_id = self._service.tracer.record(headers, fields | {"request_id": request_id}, replies, began)
            if trace_id:
                fields["trace_id"] = trace_id
        log.info("request", extra=fields)
