"""Wiring: settings to catalog, engines, hub and server, and their orderly end."""

import asyncio
import contextlib
import errno
import gc
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import uvicorn

from adapter_hub.api.app import create_app
from adapter_hub.api.http.service import Service
from adapter_hub.catalog.catalog import Catalog
from adapter_hub.core.jobs import Backend
from adapter_hub.core.steps import Runner
from adapter_hub.engine.engine import Engine
from adapter_hub.errors import HubError, ModelNotFound, StartupError
from adapter_hub.evals.runs import Evaluations
from adapter_hub.folders.sources import Source
from adapter_hub.hub.admin import Admin
from adapter_hub.hub.hub import Hub
from adapter_hub.hub.models import Base
from adapter_hub.model.loading.base_name import check_base_exists, resolve_base
from adapter_hub.settings import Settings
from adapter_hub.text.formats import Formats
from adapter_hub.text.templates import Renderer

log = logging.getLogger(__name__)
_HELPER_THREADS = 24
OpenBackends = Callable[[Settings], Awaitable[list[Backend]]]
OnReady = Callable[["Server"], Awaitable[None]]


def start_engine(settings: Settings, base: str) -> Engine:
    def open_runner() -> Runner:
        name = resolve_base(base, settings.quant)
        if name != base:
            log.info("Base %s is %s", base, name)
        check_base_exists(name)
        from adapter_hub.model import startup

        return startup.open_runner(settings, name, base)

    return Engine(open_runner, settings.adapter_memory, settings.max_adapters)


async def open_local_engine(settings: Settings) -> list[Backend]:
    if len(settings.bases) > 1:
        raise StartupError("Several bases need Ray. Add --replicas 1, or start a hub for each base.")
    engine = start_engine(settings, settings.bases[0])
    await asyncio.shield(asyncio.wrap_future(engine.ready))
    return [engine]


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


def _open_base(backend: Backend, renderer: Renderer) -> Base:
    info = backend.info
    config = Path(info.name, "decision_config.json")
    files = {config.name: config.read_bytes()} if config.is_file() else {}
    try:
        return Base(backend, Formats(info.name, info.end_ids, files, renderer))
    except Exception as error:
        raise StartupError(
            f"The tokenizer of {info.name} cannot be loaded ({error}). Save it beside the model."
        ) from error


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `Server` handles them, since it must also drain the engines


class Server:
    def __init__(self, settings: Settings, open_backends: OpenBackends = open_local_engine) -> None:
        self._settings, self._open_backends = settings, open_backends
        self._listener = listen(settings)
        try:
            self._catalog = Catalog(settings.data_dir)
        except BaseException:
            self._listener.close()
            raise
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._listener.getsockname()[1]}"
        self.service = Service(settings)
        self.stopping = asyncio.Event()
        self._renderer = Renderer()
        self._backends: list[Backend] = []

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
        settings, service = self._settings, self.service
        # The default, on two cores, is so few that a large upload and an evaluation could hold them all.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_HELPER_THREADS))
        self._renderer.start()
        self._backends = await self._open_backends(settings)
        bases = [await asyncio.to_thread(_open_base, backend, self._renderer) for backend in self._backends]
        service.hub = hub = Hub(settings, self._catalog, bases)
        service.admin, service.evaluations = Admin(hub), Evaluations(hub)
        try:
            await asyncio.to_thread(self._catalog.sweep)
            await asyncio.to_thread(hub.responses.expire)
        except HubError as error:
            log.warning("Leftovers were not swept. %s", error)
        for name, path in settings.adapters:
            await self._register(name, path)
        try:
            await hub.models.exactly(settings.default_model)
        except HubError as error:
            when = "until it is registered" if isinstance(error, ModelNotFound) else "until that is mended"
            log.warning("Requests for the default model will fail %s. %s", when, error)
        await service.admin.refresh_pins()
        service.evaluations.resume()
        service.ready.set()
        if on_ready:
            await on_ready(self)

    async def _register(self, name: str, path: str) -> None:
        admin = self.service.admin
        if not os.path.exists(os.path.expanduser(path)) and await self.service.hub.models.versions_of(name):
            return log.warning("%s is gone, so %s is served from the catalog's copy.", path, name)
        try:
            async with admin.workspace() as workspace:
                record = await admin.register(name, Source(path, from_operator=True), {}, workspace)
        except HubError as error:
            raise StartupError(f"--adapter {name}={path}: {error}") from error
        if record.version != record.current:
            reference = f"{name}@{record.version}"
            log.warning(
                "%s is %s, which is not current. To serve it: adapter-hub promote %s", path, reference, reference
            )
        for warning in record.report.warnings if record.report else ():
            log.warning("%s: %s", name, warning)

    async def _drain(self, http: uvicorn.Server, serving: asyncio.Task[None]) -> None:
        """Requests in flight get `drain_seconds` to end. Those left then get an error, not silence."""
        ready = self.service.ready.is_set()
        http.should_exit = True
        if ready:
            await self.service.evaluations.suspend()
        else:
            http.force_exit = True
        await asyncio.wait([serving], timeout=self._settings.drain_seconds)
        for backend in self._backends:
            await asyncio.to_thread(backend.close)
        await serving
        self._listener.close()
        self._renderer.close()
        self._catalog.close()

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
        lines += [("Data", str(self._settings.data_dir)), ("URL", f"{self.url}  (API at /v1, console at /)")]
        return "\n".join(f"{label:<10} {value}" for label, value in lines)


def serve(settings: Settings, open_backends: OpenBackends = open_local_engine, then: OnReady | None = None) -> None:
    """Runs until SIGINT or SIGTERM. A second one ends the process at once."""

    async def main() -> None:
        server, loop = Server(settings, open_backends), asyncio.get_running_loop()

        def on_signal(number: int, _: object) -> None:
            if server.stopping.is_set():
                os._exit(128 + number)
            loop.call_soon_threadsafe(server.stopping.set)

        async def announce(server: Server) -> None:
            sys.setswitchinterval(0.001)  # the device thread takes the GIL back several times a step
            gc.collect()
            gc.freeze()  # a full collection over torch's and transformers' objects would stall every stream
            print(server.banner(), flush=True)
            if then:
                await then(server)

        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, on_signal)
        await server.run(announce)

    with asyncio.Runner(loop_factory=uvicorn.Config("", log_config=None).get_loop_factory()) as runner:
        runner.run(main())
