"""Health, metrics, live state and the console's files."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files

import msgspec
from litestar import Response, get
from litestar.params import FromPath
from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

from adapter_hub.api.http.service import Incoming, hub_of, service_of
from adapter_hub.api.http.wire import Answer, Json
from adapter_hub.core.callers import current_scope
from adapter_hub.engine_process.client import EngineClient
from adapter_hub.errors import NotFound
from adapter_hub.hub.hub import HubServer
from adapter_hub.hub.metrics import process_memory
from adapter_hub.hub.models import Base
from adapter_hub.progress import current_stage
from adapter_hub.version import __version__

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_SHOWN = (
    "loader",
    "device",
    "dtype",
    "quant",
    "unquantized",
    "precision",
    "runner",
    "context",
    "served_on",
    "revision",
)


@get("/health")
async def health(request: Incoming) -> Answer:
    """200 when requests can be served; 503 while loading, and after the device thread has died."""
    service = service_of(request)
    if not service.ready.is_set():
        return Response({"status": "loading", "stage": current_stage()}, status_code=503)
    failure = service.hub.failure
    if failure:
        return Response({"status": "error", "error": failure}, status_code=503)
    return Response({"status": "ok", "engine": service.hub.bases[0].backend.info.runner})


def _is_in_scope(hub: HubServer, model: str) -> bool:
    """Whether a model's figures are the caller's to see. The base's, and those of blends, mix every key's requests."""
    scope = current_scope()
    is_adapter = not model.startswith("(") and not hub.models.base_called(model)
    return scope.is_everything or (is_adapter and scope.has(model.partition("@")[0]))


@dataclass(frozen=True)
class _OwnMetrics(Collector):
    hub: HubServer

    def collect(self) -> Iterator[Metric]:
        for family in self.hub.metrics.registry.collect():
            by_model = [sample for sample in family.samples if "model" in sample.labels]
            family.samples = [sample for sample in by_model if _is_in_scope(self.hub, sample.labels["model"])]
            if family.samples:
                yield family


@get("/metrics")
async def metrics(request: Incoming) -> Answer:
    """Prometheus metrics. A key with a scope gets those of its own models alone."""
    hub = hub_of(request)
    collector = hub.metrics.registry if current_scope().is_everything else _OwnMetrics(hub)
    return Response(generate_latest(collector), media_type="text/plain; version=0.0.4")


def _unquantized_weights(base: Base) -> Json | None:
    """Those beside the 4-bit ones, while they are loaded."""
    lease = base.unquantized.loaded if base.unquantized else None
    if lease is None:
        return None
    return {"source": lease.info.name} | {field: getattr(lease.info, field) for field in (*_SHOWN, "folder")}


def _stats(base: Base) -> Json:
    stats = msgspec.to_builtins(base.backend.stats())
    return stats if current_scope().is_everything else stats | {"resident": []}  # digests, of everyone's adapters


@get("/admin/status")
async def status(request: Incoming) -> Json:
    """Each base as it was loaded, with its engine's counters, queue and memory, and each version's figures."""
    hub = hub_of(request)
    default = hub.settings.default_model
    backends = [base.backend for base in hub.bases]
    bases = [
        {
            "name": base.name,
            "source": base.backend.info.name,
            "folder": base.backend.info.folder,
            "unquantized_weights": _unquantized_weights(base),
            "stats": _stats(base),
            "takes_images": bool((tower := base.backend.info.tower) and not tower.refusal),
        }
        | {field: getattr(base.backend.info, field) for field in _SHOWN}
        for base in hub.bases
    ]
    return {
        "version": __version__,
        "data_dir": str(hub.settings.data_dir.absolute()),
        "catalog": hub.catalog.id,
        "default_model": default if current_scope().has_reference(default) else None,
        "adapter_memory": hub.settings.adapter_memory,
        "start_seconds": service_of(request).start_seconds,
        "process_memory": process_memory() + sum(one.memory() for one in backends if isinstance(one, EngineClient)),
        "bases": bases,
        "versions": [one for one in hub.metrics.versions.listing() if _is_in_scope(hub, one["model"])],
    }


@get("/admin/modules")
async def modules(request: Incoming) -> Json:
    """The first base's modules that an adapter can attach to, with their sizes."""
    return {"modules": msgspec.to_builtins(list(hub_of(request).bases[0].backend.info.modules.values()))}


def _console_file(name: str, status_code: int = 200) -> Answer:
    found = {entry.name: entry for entry in files("adapter_hub.console").iterdir()}.get(name)
    if found is None or (media_type := _MEDIA_TYPES.get(name.rpartition(".")[2])) is None:
        raise NotFound("The console has no such file.")
    headers = {"content-security-policy": _POLICY, "cache-control": "no-cache"}
    return Response(found.read_bytes(), media_type=media_type, headers=headers, status_code=status_code)


@get("/")
async def console(request: Incoming) -> Answer:
    """The web console. Without a key that may manage, it is a 401, and the page asks for the key."""
    return _console_file("index.html", 401 if request.state.anonymous else 200)


@get("/console/{name:str}")
async def console_file(name: FromPath[str]) -> Answer:
    """The console's scripts and styles."""
    return _console_file(name)


ROUTES = (health, metrics, status, modules, console, console_file)
