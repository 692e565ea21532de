"""One engine, as a Ray Serve replica."""

import asyncio
import dataclasses
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from blake3 import blake3
from ray import serve
from ray.exceptions import RayError

from adapter_hub.catalog.store import StoredAdapter
from adapter_hub.cluster.board import REPORT_SECONDS, Orders, Parcel
from adapter_hub.core.adapters import BaseInfo
from adapter_hub.core.jobs import Job, Progress
from adapter_hub.folders.search import CONFIG, WEIGHTS
from adapter_hub.logs import configure_logs, quiet_libraries
from adapter_hub.serve import start_engine
from adapter_hub.settings import Settings, is_loopback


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


def _stay_on_loopback() -> None:
    """Serve gives each replica a port on every interface, which takes pickles from anyone. It has no setting."""
    from ray.serve._private import replica

    bind = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: bind(server, "127.0.0.1:0")


class Replica:
    def __init__(self, settings: Settings, base: str, board: Any) -> None:
        if is_loopback(ray.util.get_node_ip_address()):
            _stay_on_loopback()
        quiet_libraries()
        configure_logs(settings.log_format)
        self._engine = start_engine(settings, base)
        self._engine.ready.result()
        self._shelves: weakref.WeakValueDictionary[str, _Shelf] = weakref.WeakValueDictionary()
        self._pinned: dict[str, StoredAdapter] = {}
        threading.Thread(target=self._report, args=(board,), daemon=True).start()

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

    async def info(self) -> BaseInfo:
        return self._engine.info

    def _report(self, board: Any) -> None:
        name = uuid.uuid4().hex
        while not self._engine.failure:
            with suppress(RayError):  # Ray restarts the board
                self._obey(ray.get(board.report.remote(name, self._engine.stats(), set(self._pinned))))
            time.sleep(REPORT_SECONDS)

    def _obey(self, orders: Orders) -> None:
        was_pinned = set(self._pinned)
        if orders.pins is not None:
            self._pinned = {d: self._pinned.get(d) or _receive(d, parcel) for d, parcel in orders.pins.items()}
            self._engine.pin(list(self._pinned.values()))
        # Pins travel more slowly than deletions, and the engine keeps what is still pinned when it hears of one.
        for digest in {*orders.forget, *(was_pinned - self._pinned.keys())}:
            if shelf := self._shelves.get(digest):
                shelf.adapter = None
            self._engine.forget(digest)

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if self._engine.failure:
            raise RuntimeError(self._engine.failure)


def replica_class(max_adapters: int) -> type[Replica]:
    """Multiplexing is what tells Ray's router which replicas hold which adapters."""
    shelf = serve.multiplexed(max_num_models_per_replica=max_adapters)(Replica.shelf)
    return type("Engine", (Replica,), {"shelf": shelf})
