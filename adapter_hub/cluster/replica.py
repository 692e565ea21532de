"""One engine, as a Ray Serve replica."""

import asyncio
import dataclasses
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import ray
from blake3 import blake3
from ray import serve
from ray.exceptions import RayError

from adapter_hub.catalog.store import StoredAdapter
from adapter_hub.cluster.board import REPORT_SECONDS, AdapterFiles, Orders, Pin
from adapter_hub.cluster.ray_internals import keep_replica_on_loopback
from adapter_hub.core.adapters import BaseInfo
from adapter_hub.core.jobs import Job, Progress
from adapter_hub.folders.files import CONFIG, WEIGHTS
from adapter_hub.hub.unquantized import Lease, UnquantizedWeights
from adapter_hub.local_engine import EngineLoader, start_engine
from adapter_hub.logs import configure_logs, quiet_libraries
from adapter_hub.settings import Settings, is_loopback

Declined = Literal["batch full", "no adapter"]


@dataclass
class _CachedAdapter:
    """An entry of Ray's multiplexing cache. Ray may evict it at any time: each job holds its own adapter."""

    adapter: StoredAdapter | None = None
    receiving: asyncio.Lock = field(default_factory=asyncio.Lock)


def _receive(digest: str, files: AdapterFiles) -> StoredAdapter:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        paths = {name: Path(folder, name) for name in (CONFIG, WEIGHTS)}
        paths[CONFIG].write_bytes(files.config)
        paths[WEIGHTS].write_bytes(files.weights.data)
        return StoredAdapter(digest, {CONFIG: blake3(files.config).hexdigest(), WEIGHTS: files.blob}, paths)


class Replica:
    def __init__(self, settings: Settings, base: str, board: Any) -> None:
        if is_loopback(ray.util.get_node_ip_address()):
            keep_replica_on_loopback()
        quiet_libraries()
        configure_logs(settings.log_format)
        self._engine = start_engine(settings, base)
        self._engine.ready.result()
        self._cached: weakref.WeakValueDictionary[str, _CachedAdapter] = weakref.WeakValueDictionary()
        self._pinned: dict[str, StoredAdapter] = {}
        self._pins: set[Pin] = set()
        self._unquantized = UnquantizedWeights(EngineLoader(self._engine, settings))
        self._jobs = 0
        self._max_batch = settings.max_batch
        threading.Thread(target=self._report, args=(board,), daemon=True).start()

    async def cached_adapter(self, digest: str) -> _CachedAdapter:
        cached = self._cached[digest] = _CachedAdapter(self._pinned.get(digest))
        return cached

    async def run(
        self, job: Job, digest: str | None, files: AdapterFiles | None, may_decline: bool
    ) -> AsyncIterator[list[Progress] | Declined]:
        if may_decline and self._jobs >= self._max_batch:
            yield "batch full"
            return
        self._jobs += 1
        try:
            if digest:
                adapter = await self._adapter_for(digest, files)
                if not adapter:
                    yield "no adapter"
                    return
                job = dataclasses.replace(job, adapter=adapter)
            if job.precision:  # a replica that Ray has restarted has not heard that those weights are needed
                await self._hold_unquantized()
            async with aclosing(self._progress_of(job)) as batches:
                async for batch in batches:
                    yield batch
        finally:
            self._jobs -= 1

    async def _adapter_for(self, digest: str, files: AdapterFiles | None) -> StoredAdapter | None:
        if not (files or digest in self._cached or digest in self._pinned):
            return None  # `cached_adapter` would tell the router that it is here, and its files may go elsewhere
        cached = await self.cached_adapter(digest)
        async with cached.receiving:
            if files and not cached.adapter:
                cached.adapter = await asyncio.to_thread(_receive, digest, files)
        return cached.adapter

    async def _progress_of(self, job: Job) -> AsyncGenerator[list[Progress], None]:
        loop = asyncio.get_running_loop()
        arrived = asyncio.Queue[Progress]()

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

    async def info(self) -> BaseInfo:
        return self._engine.info

    async def _hold_unquantized(self, retry: bool = False) -> Lease:
        lease = await self._unquantized.hold(retry=retry)
        self._unquantized.keep(True)
        return lease

    async def load_unquantized(self) -> BaseInfo:
        return (await self._hold_unquantized(retry=True)).info

    async def release_unquantized(self) -> None:
        self._unquantized.keep(False)

    async def sleep(self) -> None:
        await asyncio.to_thread(self._engine.sleep)

    async def wake(self) -> None:
        await asyncio.to_thread(self._engine.wake)

    def _report(self, board: Any) -> None:
        name = uuid.uuid4().hex
        while not self._engine.failure:
            with suppress(RayError):  # Ray restarts the board
                self._obey(ray.get(board.report.remote(name, self._engine.stats(), self._pins)))
            time.sleep(REPORT_SECONDS)

    def _obey(self, orders: Orders) -> None:
        was_pinned = set(self._pinned)
        if orders.pins is not None:
            files = {digest: one for (digest, _), one in orders.pins.items()}
            self._pinned = {digest: self._pinned.get(digest) or _receive(digest, files[digest]) for digest in files}
            self._pins = set(orders.pins)
            self._engine.pin([(self._pinned[digest], precision) for digest, precision in self._pins])
        # Pins travel more slowly than deletions, and the engine keeps what is still pinned when it hears of one.
        for digest in {*orders.forget, *(was_pinned - self._pinned.keys())}:
            cached = self._cached.get(digest)
            if cached:
                cached.adapter = None
            self._engine.forget(digest)

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if self._engine.failure:
            raise RuntimeError(self._engine.failure)


def replica_class(max_adapters: int) -> type[Replica]:
    """`Replica` with model multiplexing, which tells Ray's router which replicas hold which adapters."""
    multiplexed = serve.multiplexed(max_num_models_per_replica=max_adapters)(Replica.cached_adapter)
    return type("Engine", (Replica,), {"cached_adapter": multiplexed})
