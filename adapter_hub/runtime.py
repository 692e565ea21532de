"""Wiring: settings to a catalog, engines and a hub, and their orderly end. It opens no port."""

import asyncio
import ctypes
import logging
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Self, cast

from adapter_hub.cache import cache_for
from adapter_hub.catalog.catalog import Catalog
from adapter_hub.core.adapters import NF4, UNQUANTIZED
from adapter_hub.core.jobs import Backend
from adapter_hub.core.repositories import is_url
from adapter_hub.engine.engine import Engine
from adapter_hub.engine_process.client import EngineClient
from adapter_hub.errors import HubError, ModelNotFound, StartupError, Unavailable
from adapter_hub.evals.runs import Evaluations
from adapter_hub.folders.find.object_storage import LocalFolder, open_source
from adapter_hub.folders.find.sources import Source
from adapter_hub.hub.admin import Admin
from adapter_hub.hub.hub import HubServer
from adapter_hub.hub.models import Base
from adapter_hub.hub.sources import AdapterSources
from adapter_hub.hub.stored_blends import register_blend
from adapter_hub.hub.unquantized import Loader, UnquantizedWeights
from adapter_hub.local_engine import EngineLoader, start_engine
from adapter_hub.progress import stage
from adapter_hub.settings import Settings
from adapter_hub.text.formats import Formats
from adapter_hub.text.templates import Renderer

log = logging.getLogger(__name__)
OpenBackends = Callable[[Settings], Awaitable[list[Backend]]]


async def _once_ready(engine: Engine | EngineClient) -> list[Backend]:
    ready = asyncio.wrap_future(engine.ready)
    ready.add_done_callback(lambda done: done.exception())  # or asyncio logs the end of a load that was called off
    try:
        await asyncio.shield(ready)
    except BaseException:
        await asyncio.to_thread(engine.close)  # a thread's loading cannot be stopped, but what it loads is then let go
        raise
    return [engine]


def _only_base(settings: Settings) -> str:
    if len(settings.bases) > 1:
        raise StartupError("Several bases need Ray. Add --replicas 1, or start a hub for each base.")
    return settings.bases[0]


async def open_local_engine(settings: Settings) -> list[Backend]:
    return await _once_ready(start_engine(settings, _only_base(settings)))


def _has_gpu() -> bool:
    """Asks NVIDIA's driver as torch would, since importing torch takes seconds. It takes no memory on the card."""
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


async def open_server_engine(settings: Settings) -> list[Backend]:
    """A GPU's engine gets a process. On a CPU that would cost memory and gain nothing: a step takes every core."""
    wants_process = settings.engine_process
    if wants_process is None:
        wants_process = settings.device != "cpu" and _has_gpu()
    if not wants_process:
        return await open_local_engine(settings)
    if os.name != "posix":
        raise StartupError("--engine-process needs Linux or macOS. Leave it out.")
    return await _once_ready(EngineClient(settings, _only_base(settings)))


def _open_base(backend: Backend, renderer: Renderer, settings: Settings) -> Base:
    info = backend.info
    config = Path(info.source, "decision_config.json")
    files = {config.name: config.read_bytes()} if config.is_file() else {}
    try:
        with stage("Loading the tokenizer"):
            formats = Formats(info.source, info.end_ids, files, renderer, cache_for(settings), info.tower)
    except Exception as error:
        raise StartupError(
            f"The tokenizer of {info.name} cannot be loaded ({error}). Save it beside the model."
        ) from error
    if isinstance(backend, EngineClient):
        backend.prepare_grammars(formats.vocabulary, info.end_ids)
    if settings.quant != "auto" or info.served_on != NF4:
        return Base(backend, formats)
    loader = EngineLoader(backend, settings) if isinstance(backend, Engine) else cast(Loader, backend)
    return Base(backend, formats, UnquantizedWeights(loader))


def _check_adapter_sources(settings: Settings) -> None:
    """Refuses a mistyped source. A bucket is not asked, so that a hub starts while its store is down."""
    for url in settings.adapter_sources:
        try:
            source = open_source(url)
        except HubError as error:
            raise StartupError(f"--adapter-source: {error}") from error
        if not url or (isinstance(source, LocalFolder) and not source.path.is_dir()):
            raise StartupError(f"--adapter-source: there is no folder {url!r}. Make it, or give a bucket's URL.")


class Runtime:
    """`async with Runtime(settings) as runtime` gives a hub. A server takes the same steps one at a time."""

    hub: HubServer  # these three exist once it has started
    admin: Admin
    evaluations: Evaluations

    def __init__(
        self, settings: Settings, open_backends: OpenBackends = open_local_engine, is_guest: bool = False
    ) -> None:
        """Opens the data folder, so that its problems are reported before the base loads.

        A guest is one program's hub. It leaves unfinished evaluations alone, since a server may be running them.
        """
        _check_adapter_sources(settings)
        self._sources: AdapterSources | None = None
        self._is_guest = is_guest
        self._settings = settings
        self._open_backends = open_backends
        self._catalog = Catalog(settings.data_dir)
        self.keys = self._catalog.keys  # a server checks them from before the base has loaded
        self._renderer = Renderer()
        self._backends: list[Backend] = []

    async def __aenter__(self) -> Self:
        try:
            await self.start()
        except BaseException:
            await self.stop_engines()
            self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.evaluations.suspend()
        await self.stop_engines()
        self.close()

    async def start(self) -> None:
        settings = self._settings
        self._renderer.start()
        self._backends = await self._open_backends(settings)
        bases = [await asyncio.to_thread(_open_base, one, self._renderer, settings) for one in self._backends]
        self.hub = HubServer(settings, self._catalog, bases)
        self.admin = Admin(self.hub)
        self.evaluations = Evaluations(self.hub)
        await asyncio.to_thread(self._tidy)
        for name, path in settings.adapters:
            await self._register(name, path)
        if settings.adapter_sources:
            self._sources = AdapterSources(self.hub, self.admin)
            await self._sources.start()
            self.hub.models.sources = self._sources
        if settings.default_blend:
            await self._blend_default_model()
        for alias in settings.aliases:
            await self._name_default_model(alias)
        try:
            await self.hub.models.exactly(settings.default_model)
        except HubError as error:
            when = "until it is registered" if isinstance(error, ModelNotFound) else "until that is mended"
            log.warning("Requests for the default model will fail %s. %s", when, error)
        if not self._is_guest:
            await self._load_unquantized()
        await self.admin.pins.refresh()
        if not self._is_guest:
            self.evaluations.resume()

    async def _load_unquantized(self) -> None:
        """Now, if a current version needs them, so that its first request does not wait."""
        models = self.hub.models
        for version in await asyncio.to_thread(self._catalog.records.current_versions):
            if version.served_on != UNQUANTIZED:
                continue
            base = await asyncio.to_thread(models.home_of, version.layout, version.trained_on)
            if base and base.unquantized and not base.unquantized.loaded:
                try:
                    await models.exactly(version.name)
                except HubError as error:
                    log.warning("Requests for %s will fail. %s", version.name, error)

    def _tidy(self) -> None:
        problem = self._catalog.unknown_files_problem()
        if problem:
            log.warning("%s", problem)
        try:
            self._catalog.sweep()
        except HubError as error:
            log.warning("Leftovers were not swept. %s", error)
        if self._is_guest:  # a server on this folder may keep responses for longer than a guest's default
            self._catalog.start_upkeep()
        else:
            self._catalog.start_upkeep(self.hub.responses.expire)

    async def _blend_default_model(self) -> None:
        name = self._settings.default_model
        weights = dict.fromkeys(self._settings.default_blend, 1.0)
        try:
            async with self.admin.workspace() as workspace:
                await register_blend(self.hub, self.admin, name, weights, {}, workspace)
        except HubError as error:
            raise StartupError(f"--lora: {error} To serve them apart, add --lora-init-without-apply.") from error

    async def _name_default_model(self, alias: str) -> None:
        target = self._settings.default_model
        models = self.hub.models
        if alias == target or (models.base_called(alias) and models.base_called(target)):
            return
        try:
            await self.admin.set_alias(alias, target)
        except HubError as error:
            raise StartupError(f"--alias {alias}: {error}") from error

    async def _register(self, name: str, path: str) -> None:
        has_copy = bool(await self.hub.models.versions_of(name))
        if has_copy and not is_url(path) and not os.path.exists(os.path.expanduser(path)):
            return log.warning("%s is gone, so %s is served from the catalog's copy.", path, name)
        try:
            async with self.admin.workspace() as workspace:
                record = await self.admin.register(
                    name,
                    Source(path, from_operator=True),
                    {},
                    workspace,
                    trained_precision=self._settings.trained_precision,
                    accept_mismatch=self._settings.accept_mismatch,
                )
        except HubError as error:
            if has_copy and is_url(path) and isinstance(error, Unavailable):
                return log.warning("%s is served from the catalog's copy. %s", name, error)
            raise StartupError(f"--adapter {name}={path}: {error}") from error
        if record.version != record.current:
            reference = f"{name}@{record.version}"
            log.warning(
                "%s is %s, which is not current. To serve it: adapter-hub promote %s", path, reference, reference
            )

    async def watch_engines(self) -> None:
        """Raises DeviceLost when an engine's process dies. Returns at once if there is none."""
        for backend in self._backends:
            if isinstance(backend, EngineClient):
                await asyncio.wrap_future(backend.crashed)

    async def stop_engines(self) -> None:
        """Requests still in flight end in an error."""
        if self._sources:
            await self._sources.close()
        for backend in self._backends:
            await asyncio.to_thread(backend.close)

    def close(self) -> None:
        self._renderer.close()
        self._catalog.close()
