"""A hub behind a port: listening, signals and draining."""

import asyncio
import contextlib
import errno
import gc
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator

import psutil
import uvicorn

from adapter_hub import progress
from adapter_hub.api.app import create_app
from adapter_hub.api.http.memory import share_one_heap
from adapter_hub.api.http.service import Service
from adapter_hub.api.http.tracing import Tracer
from adapter_hub.errors import StartupError
from adapter_hub.hub.threads import FairExecutor
from adapter_hub.runtime import OpenBackends, Runtime, open_server_engine
from adapter_hub.settings import Settings

_HELPER_THREADS = 24
OnReady = Callable[["Server"], Awaitable[None]]


def listen(settings: Settings) -> socket.socket:
    """Before the base loads, so that a busy port is reported at once."""
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"Port {settings.port} is in use. Stop what has it, or choose another --port.") from None
        raise StartupError(f"Cannot listen on {settings.host}:{settings.port} ({error}). Check --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `Server` handles them, since it must also drain the engines


class Server:
    def __init__(self, settings: Settings, open_backends: OpenBackends = open_server_engine) -> None:
        self._settings = settings
        tracer = Tracer(settings.otlp_endpoint) if settings.otlp_endpoint else None
        self._listener = listen(settings)
        try:
            self._runtime = Runtime(settings, open_backends)
        except BaseException:
            self._listener.close()
            raise
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._listener.getsockname()[1]}"
        self.service = Service(settings, self._runtime.keys, tracer=tracer)
        self.stopping = asyncio.Event()

    async def run(self, on_ready: OnReady | None = None) -> None:
        config = uvicorn.Config(
            create_app(self.service),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=self._settings.drain_seconds + 2,
        )
        http = _Uvicorn(config)
        serving = asyncio.create_task(http.serve([self._listener]))
        starting, stopping = (
            asyncio.create_task(self._start(on_ready)),
            asyncio.create_task(self.stopping.wait()),
        )
        try:
            await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
            if starting.done():
                starting.result()
                await stopping
        finally:
            starting.cancel()
            stopping.cancel()
            await self._drain(http, serving)

    async def _start(self, on_ready: OnReady | None) -> None:
        runtime, service = self._runtime, self.service
        # The default, on two cores, is so few that a large upload and an evaluation could hold them all.
        asyncio.get_running_loop().set_default_executor(FairExecutor(_HELPER_THREADS))
        await runtime.start()
        service.hub, service.admin, service.evaluations = runtime.hub, runtime.admin, runtime.evaluations
        service.start_seconds = time.time() - psutil.Process().create_time()
        service.ready.set()
        if on_ready:
            await on_ready(self)
        await runtime.watch_engines()  # a crash ends the hub too, so that whatever restarts it can

    async def _drain(self, http: uvicorn.Server, serving: asyncio.Task[None]) -> None:
        """Requests in flight get `drain_seconds` to end. Those left then get an error, not silence."""
        ready = self.service.ready.is_set()
        http.should_exit = True
        if ready:
            await self.service.evaluations.suspend()
        else:
            http.force_exit = True
        await asyncio.wait([serving], timeout=self._settings.drain_seconds)
        await self._runtime.stop_engines()
        await serving
        self._listener.close()
        self._runtime.close()
        if self.service.tracer:
            await asyncio.to_thread(self.service.tracer.close)

    def banner(self) -> str:
        lines = []
        for base in self.service.hub.bases:
            info = base.backend.info
            lines += [
                ("Base", f"{info.name} (loaded by {info.loader}, context {info.context})"),
                ("Device", info.device),
                ("Precision", info.precision),
                ("Runner", info.runner),
            ]
            if base.unquantized and (lease := base.unquantized.loaded):
                lines.append(("Also", f"{lease.info.name} unquantized ({lease.info.precision}), for its adapters"))
        lines += [("Data", str(self._settings.data_dir)), ("URL", f"{self.url}  (API at /v1, console at /)")]
        return "\n".join(f"{label:<10} {value}" for label, value in lines)


def serve(settings: Settings, open_backends: OpenBackends = open_server_engine, then: OnReady | None = None) -> None:
    """Runs until SIGINT or SIGTERM. A second one ends the process at once."""

    async def main() -> None:
        server, loop = Server(settings, open_backends), asyncio.get_running_loop()
        starting = contextlib.ExitStack()

        def on_signal(number: int, _: object) -> None:
            if server.stopping.is_set():
                os._exit(128 + number)
            loop.call_soon_threadsafe(server.stopping.set)

        async def announce(server: Server) -> None:
            sys.setswitchinterval(0.001)  # the device thread takes the GIL back several times a step
            gc.collect()
            gc.freeze()  # a full collection over torch's and transformers' objects would stall every stream
            starting.close()
            print(server.banner(), flush=True)
            if then:
                await then(server)

        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, on_signal)
        with starting:
            starting.callback(gc.set_threshold, 10_000)  # tokens are many objects, and none is in a cycle
            gc.set_threshold(100_000)  # imports make millions of objects, and little garbage
            starting.enter_context(progress.shown(settings.log_format))
            await server.run(announce)

    share_one_heap()
    with asyncio.Runner(loop_factory=uvicorn.Config("", log_config=None).get_loop_factory()) as runner:
        runner.run(main())
