"""One engine, as a Ray Serve replica."""

import asyncio
import dataclasses
import tempfile
import weakref
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from blake3 import blake3
from ray import serve

from adapter_hub.catalog.folders import CONFIG, WEIGHTS
from adapter_hub.catalog.store import StoredAdapter
from adapter_hub.core.adapters import BaseInfo
from adapter_hub.core.jobs import EngineStats, Job, Progress
from adapter_hub.logs import configure_logs, quiet_libraries
from adapter_hub.serve import start_engine
from adapter_hub.settings import Settings


@dataclass(frozen=True)
class Parcel:
    """An adapter's two files, on their way to a replica."""

    config: bytes
    weights: np.ndarray
    blob: str  # the digest that the weights must still have when they arrive


@dataclass(frozen=True)
class Status:
    info: BaseInfo
    stats: EngineStats
    pinned: frozenset[str]


@dataclass
class _Shelf:
    """Ray evicts these with no regard for running requests, which is safe: each job holds its own adapter."""

    adapter: StoredAdapter | None = None


def _receive(digest: str, parcel: Parcel) -> StoredAdapter:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        paths = {name: Path(folder, name) for name in (CONFIG, WEIGHTS)}
        paths[CONFIG].write_bytes(parcel.config)
        paths[WEIGHTS].write_bytes(parcel.weights.data)
        return StoredAdapter(digest, {CONFIG: blake3(parcel.config).hexdigest(), WEIGHTS: parcel.blob}, paths)


class Replica:
    def __init__(self, settings: Settings, base: str) -> None:
        quiet_libraries()
        configure_logs(settings.log_format)
        self._engine = start_engine(settings, base)
        self._engine.ready.result()
        self._shelves: weakref.WeakValueDictionary[str, _Shelf] = weakref.WeakValueDictionary()
        self._pinned: dict[str, StoredAdapter] = {}

    async def shelf(self, digest: str) -> _Shelf:
        shelf = self._shelves[digest] = _Shelf(self._pinned.get(digest))
        return shelf

    async def run(self, job: Job, digest: str | None, parcel: Parcel | None) -> AsyncIterator[list[Progress] | None]:
        """Yields None, and ends, to ask for the adapter's files."""
        if digest:
            shelf = await self.shelf(digest)
            if parcel and not shelf.adapter:
                shelf.adapter = await asyncio.to_thread(_receive, digest, parcel)
            if not shelf.adapter:
                yield None
                return
            job = dataclasses.replace(job, adapter=shelf.adapter)
        loop, arrived = asyncio.get_running_loop(), asyncio.Queue[Progress]()

        def sink(progress: Progress) -> None:
            loop.call_soon_threadsafe(arrived.put_nowait, progress)

        cancel = self._engine.submit(job, sink)
        try:
            while True:
                batch = [await arrived.get(), *(arrived.get_nowait() for _ in range(arrived.qsize()))]
                yield batch
                if batch[-1].finish:
                    return
        finally:
            cancel()

    async def pin(self, parcels: dict[str, Parcel]) -> None:
        self._pinned = {
            digest: self._pinned.get(digest) or await asyncio.to_thread(_receive, digest, parcel)
            for digest, parcel in parcels.items()
        }
        self._engine.pin(list(self._pinned.values()))

    async def forget(self, digest: str) -> None:
        if shelf := self._shelves.get(digest):
            shelf.adapter = None
        self._engine.forget(digest)

    async def status(self) -> Status:
        return Status(self._engine.info, self._engine.stats(), frozenset(self._pinned))

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if self._engine.failure:
            raise RuntimeError(self._engine.failure)


def replica_class(max_adapters: int) -> type[Replica]:
    """Multiplexing is what tells Ray's router which replicas hold which adapters."""
    shelf = serve.multiplexed(max_num_models_per_replica=max_adapters)(Replica.shelf)
    return type("Engine", (Replica,), {"shelf": shelf})
