"""Adapter sources: an unknown model is fetched at its first request, followed as it changes, and dropped when unused.

The catalog is the cache. A fetch is an ordinary registration, which also records the listing that it came from.
"""

import asyncio
import contextvars
import logging
import math
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from blake3 import blake3
from cachetools import TTLCache

from adapter_hub.catalog.fetched import Cached, Fetched, Stamp
from adapter_hub.core.callers import current_scope
from adapter_hub.errors import AdapterRefused, BadRequest, Conflict, HubError, Stale, TooLarge, Unavailable
from adapter_hub.folders.files import CONFIG, WEIGHT_FILES
from adapter_hub.folders.find.checkpoints import is_checkpoint_name
from adapter_hub.folders.find.object_storage import Files, Folder, StillChanging, open_source
from adapter_hub.folders.find.sources import Source
from adapter_hub.hub.admin import Admin
from adapter_hub.hub.hub import HubServer

log = logging.getLogger(__name__)
T = TypeVar("T")

_LISTING_THREADS = 16  # of their own, so that a store that hangs holds none that requests need
_BACKGROUND_CHECKS = 8
_DOWNLOADS = 8
_MISSES = 8  # look-ups that may find nothing in a refresh period, before names are checked against an index
_ACTIVE_SECONDS = 600  # a name that was used this recently is checked in the background
_PATIENCE_SECONDS = 2  # how long a request for a known name waits to hear whether it has changed
_FIRST_QUIET_SECONDS = 2  # a request is waiting, and there is no version to protect
_QUIET_TRIES = 5
_LATE_CONFIG_SECONDS = 600
_WARNING_SECONDS = 60
_RETRY_SECONDS = 1  # requests for a name that has just failed get that error, with no look-up
_REMEMBERED = 10_000  # names or folders, in each cache of look-ups
_REFUSAL_SECONDS = 600  # files that were refused are not downloaded again for this long


def _start(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task that is the hub's own. It outlives the request that began it, and has none of its key or queue share."""
    task = asyncio.create_task(work, context=contextvars.Context())
    task.add_done_callback(lambda done: done.cancelled() or done.exception())  # all who waited may have left
    return task


def stamp_of(files: Files) -> Stamp:
    def hashed(*endings: str) -> str:
        chosen = sorted((name, *file) for name, file in files.items() if name.endswith(endings))
        return blake3(repr(chosen).encode()).hexdigest(16)

    return Stamp(files=hashed(""), configs=hashed(CONFIG), weights=hashed(*WEIGHT_FILES))


def _last_written(files: Files) -> float:
    return max((file.modified for file in files.values()), default=0)


def _next_fetch(folder: Folder, files: Files, before: Fetched) -> Fetched:
    """The record of a changed folder. Refuses a config that has arrived ahead of its weights.

    The small files of an upload arrive first, and a new config may well fit the old weights.
    """
    stamp = stamp_of(files)
    has_new_config = stamp.configs != before.stamp.configs
    has_new_weights = stamp.weights != before.stamp.weights
    if has_new_config and not has_new_weights and _last_written(files) > before.config_due:
        raise AdapterRefused(
            f"{folder} has a new {CONFIG} beside the old weights, as in an upload that has not ended. "
            "If only that file was meant to change, upload the weights again too."
        )
    config_due = before.config_due
    if has_new_config:
        config_due = 0
    elif has_new_weights:
        config_due = _last_written(files) + _LATE_CONFIG_SECONDS
    return Fetched(str(folder), stamp, before.settings, config_due)


def _holds_an_adapter(files: Files) -> bool:
    """Whether a folder is an adapter or a training run. A folder of adapters is not: each has a name of its own."""
    entries = {name.partition("/")[0] for name in files}
    return any(
        entry in (CONFIG, *WEIGHT_FILES) or entry.endswith(".gguf") or is_checkpoint_name(entry) for entry in entries
    )


class _Finder:
    """Looks names up in the sources, at a cost to the stores that does not grow with the number of unknown names.

    A name is listed directly, so that a large source costs nothing. After a few misses, names are first checked
    against an index of the source's folders, which is read once in a refresh period.
    """

    def __init__(self, sources: list[Folder], refresh: float) -> None:
        self.sources = sources
        self._threads = ThreadPoolExecutor(_LISTING_THREADS, "source")
        self._misses: TTLCache[object, str] = TTLCache(_MISSES, refresh)
        self._index: TTLCache[Folder, asyncio.Task[set[str]]] = TTLCache(_REMEMBERED, refresh)
        self._not_adapters: TTLCache[Folder, bool] = TTLCache(_REMEMBERED, refresh)

    async def _in_thread(self, read: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, read)

    async def files(self, folder: Folder) -> Files:
        return await self._in_thread(folder.files)

    async def find(self, name: str) -> tuple[Folder, Files] | None:
        """The first source that has it. One that is down is not skipped, since a later one may hold another adapter."""
        attempt = object()
        is_direct = len(self._misses) < _MISSES
        if is_direct:
            self._misses[attempt] = name  # until it is found, so that a burst is counted as it arrives
        for source in self.sources:
            folder = source.child(name)
            if not is_direct and (folder in self._not_adapters or not await self._is_indexed(source, name)):
                continue
            files = {}
            with suppress(TooLarge):  # a folder of very many adapters
                files = await self.files(folder)
            if _holds_an_adapter(files):
                self._misses.pop(attempt, None)
                return folder, files
            self._not_adapters[folder] = True
        return None

    async def _is_indexed(self, folder: Folder, name: str) -> bool:
        for part in name.split("/"):
            listing = self._index.get(folder)
            if listing is None:
                listing = self._index[folder] = _start(self._in_thread(folder.subfolders))
            await asyncio.wait([listing])
            if listing.exception():
                raise Unavailable(str(listing.exception()))
            if part not in listing.result():
                return False
            folder = folder.child(part)
        return True

    async def settled(self, folder: Folder, files: Files, quiet: float) -> Files:
        """The folder's files, once none has been written for `quiet` seconds. No store says when an upload ends."""
        for _ in range(_QUIET_TRIES):
            newest = _last_written(files) + 1  # stores round down to a second
            wait = min(quiet, newest + quiet - time.time())
            if wait <= 0:
                return files
            await asyncio.sleep(wait)
            before, files = files, await self.files(folder)
            if files == before:
                return files
        raise StillChanging.of(folder)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


@dataclass
class _Followed:
    """What this process knows of a fetched name. Times are monotonic."""

    used_at: float = -math.inf
    checked_at: float = -math.inf
    check: asyncio.Task[None] | None = None
    is_listed: asyncio.Event = field(default_factory=asyncio.Event)  # the store has answered that check


class _Refusal(NamedTuple):
    stamp: Stamp
    error: HubError


def _for_client(name: str, error: HubError) -> HubError:
    """The error for a client, who may not be meant to know where adapters are kept."""
    if isinstance(error, StillChanging):
        return Unavailable(f"{name} is still being uploaded to its source. Try again shortly.", "model")
    if type(error) is Unavailable:
        return Unavailable(f"{name} is not on this hub, and its source cannot be read. See the hub's log.", "model")
    return type(error)(f"{name} is in an adapter source, but cannot be served. {error.message}", "model")


class AdapterSources:
    """Serves the adapters in --adapter-source. `Models` calls `fetch` and `keep_fresh` as it resolves a name."""

    def __init__(self, hub: HubServer, admin: Admin) -> None:
        settings = hub.settings
        self._settings = settings
        self._models = hub.models
        self._catalog = hub.catalog
        self._admin = admin
        self._records = hub.catalog.fetched
        sources = [open_source(url, settings.adapter_roots) for url in settings.adapter_sources]
        self._finder = _Finder(sources, settings.source_refresh)
        # A third of the period to notice a change, a third to see that its upload has ended, and a third to fetch it.
        self._interval = settings.source_refresh / 3
        self._followed: dict[str, _Followed] = {}
        self._fetches: dict[str, asyncio.Task[bool]] = {}
        self._failures: TTLCache[str, HubError] = TTLCache(_REMEMBERED, min(_RETRY_SECONDS, self._interval))
        self._refusals: TTLCache[str, _Refusal] = TTLCache(_REMEMBERED, _REFUSAL_SECONDS)
        self._warned: TTLCache[str, bool] = TTLCache(_REMEMBERED, _WARNING_SECONDS)
        self._downloading = asyncio.Semaphore(_DOWNLOADS)
        self._in_background = asyncio.Semaphore(_BACKGROUND_CHECKS)
        self._trimming = asyncio.Lock()
        self._may_be_over = True  # whether the cache needs measuring
        self._follower: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Reads no source, so that start-up does not depend on its size, or on its being up."""
        self._followed = {name: _Followed() for name in await asyncio.to_thread(self._records.names)}
        self._follower = _start(self._follow())

    async def close(self) -> None:
        tasks = [self._follower, *self._fetches.values(), *(one.check for one in self._followed.values())]
        running = [task for task in tasks if task]
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        self._finder.close()

    # A name's first request.

    async def fetch(self, name: str) -> bool:
        """Registers a name that the catalog lacks. False if no source has it. All who ask share one download."""
        if not current_scope().has(name):
            return False
        try:
            self._admin.check_new_name(name)  # so it has no `..`, and cannot leave its source
        except (BadRequest, Conflict):
            return False
        failure = self._failures.get(name)
        if failure:
            raise failure.copy()
        if name not in self._fetches:
            self._fetches[name] = _start(self._fetch(name))
        return await asyncio.shield(self._fetches[name])

    async def _fetch(self, name: str) -> bool:
        try:
            if await asyncio.to_thread(self._catalog.records.is_taken, name):
                return True  # since the caller looked
            found = await self._finder.find(name)
            if found is None:
                return False
            folder, files = found
            files = await self._finder.settled(folder, files, min(_FIRST_QUIET_SECONDS, self._interval))
            listed_at = time.monotonic()
            await self._register(name, folder, files, Fetched(str(folder), stamp_of(files)))
            followed = self._followed.setdefault(name, _Followed())
            followed.used_at = time.monotonic()
            followed.checked_at = listed_at
            await self._trim()
            return True
        except Stale:  # it was registered by hand meanwhile
            return True
        except HubError as error:
            self._warn_once(f"{name} was not fetched.", error)
            self._failures[name] = _for_client(name, error)
            raise _for_client(name, error) from None
        finally:
            del self._fetches[name]

    def _warn_once(self, outcome: str, error: HubError) -> None:
        """A store that is down fails every check of every name, and is logged once in a while."""
        cause = "unreadable" if type(error) is Unavailable else outcome + error.message
        if cause not in self._warned:
            self._warned[cause] = True
            log.warning("%s %s", outcome, error)

    async def _register(self, name: str, folder: Folder, files: Files, fetched: Fetched) -> None:
        refusal = self._refusals.get(name)
        if refusal and refusal.stamp == fetched.stamp:
            raise refusal.error.copy()
        try:
            async with self._downloading, self._admin.workspace() as workspace:
                record = await self._admin.register(
                    name,
                    Source(str(folder), listed=(folder, files)),
                    {},
                    workspace,
                    accept_mismatch=self._settings.accept_mismatch,
                    fetched=fetched,
                )
        except (AdapterRefused, BadRequest, TooLarge) as error:
            self._refusals[name] = _Refusal(fetched.stamp, error.copy())
            raise
        self._may_be_over = True
        log.info("Fetched %s@%s from %s", name, record.version, folder)

    # Following changes.

    async def keep_fresh(self, name: str) -> None:
        """Notes that a name is in use. If it has been idle, and so unchecked, waits for any change to be fetched."""
        followed = self._followed.get(name)
        if followed is None or not current_scope().has(name):
            return
        now = time.monotonic()
        was_idle = now - followed.used_at > _ACTIVE_SECONDS
        if was_idle and now - followed.checked_at > self._settings.source_refresh:
            check = self._begin_check(name, followed, nullcontext())
            with suppress(TimeoutError):
                await asyncio.wait_for(followed.is_listed.wait(), _PATIENCE_SECONDS)
                await asyncio.wait([check])
        followed.used_at = now

    async def _follow(self) -> None:
        while True:
            try:
                await self._check_active()
                await self._trim()
            except Exception:
                log.exception("The adapter sources were not checked. That is tried again shortly.")
            await asyncio.sleep(self._interval)

    async def _check_active(self) -> None:
        """Begins a check of each name that is in use. A request through an alias does not say which that is."""
        for name in await asyncio.to_thread(self._records.names):  # another hub may share the data folder
            if name not in self._followed:
                self._followed[name] = _Followed()
        aliased = await asyncio.to_thread(self._records.aliased)
        now = time.monotonic()
        for name, followed in self._followed.items():
            if name in aliased or now - followed.used_at <= _ACTIVE_SECONDS:
                self._begin_check(name, followed, self._in_background)

    def _begin_check(
        self, name: str, followed: _Followed, turn: AbstractAsyncContextManager[Any]
    ) -> asyncio.Task[None]:
        if followed.check is None:
            followed.is_listed.clear()
            followed.check = _start(self._check(name, followed, turn))
        return followed.check

    async def _check(self, name: str, followed: _Followed, turn: AbstractAsyncContextManager[Any]) -> None:
        """Whatever goes wrong, the version that is serving goes on serving."""
        try:
            await self._update(name, followed, turn)
        except HubError as error:
            self._warn_once(f"{name} was not updated from its source, and is served as it was.", error)
        except Exception:
            log.exception("%s was not updated from its source, and is served as it was.", name)
        finally:
            followed.checked_at = time.monotonic()
            followed.check = None
            followed.is_listed.set()

    async def _update(self, name: str, followed: _Followed, turn: AbstractAsyncContextManager[Any]) -> None:
        async with turn:
            before = await asyncio.to_thread(self._records.last_fetch, name)
            if before is None:  # deleted, or registered by hand
                if name not in self._fetches:
                    self._followed.pop(name, None)
                return
            folder, files = await self._list_again(name, before)
        followed.is_listed.set()
        if stamp_of(files) == before.stamp or await asyncio.to_thread(self._records.is_unloaded, name):
            return
        files = await self._finder.settled(folder, files, self._interval)
        await self._register(name, folder, files, _next_fetch(folder, files, before))

    async def _list_again(self, name: str, before: Fetched) -> tuple[Folder, Files]:
        """A name stays with its source for as long as the hub is given that source."""
        folders = [source.child(name) for source in self._finder.sources]
        own = [folder for folder in folders if str(folder) == before.url]
        for folder in own or folders:
            files = await self._finder.files(folder)
            if _holds_an_adapter(files):
                return folder, files
        raise AdapterRefused(f"It is no longer at {before.url}. To stop serving it, run: adapter-hub remove {name}")

    # The limit on the cache.

    async def _trim(self) -> None:
        """Drops superseded versions, and then whole names, the least recently used first."""
        async with self._trimming:
            if not self._may_be_over:
                return
            self._may_be_over = False
            try:
                if not await self._drop_until_within_limit():
                    self._may_be_over = True  # the rest is in use, and may not be at the next try
            except HubError as error:
                self._may_be_over = True
                log.warning("Fetched adapters past --source-cache were not dropped. %s", error)

    async def _drop_until_within_limit(self) -> bool:
        async def is_within() -> bool:
            return await asyncio.to_thread(self._records.size) <= self._settings.source_cache

        def last_use(one: Cached) -> tuple[float, float]:
            followed = self._followed.get(one.name)
            return followed.used_at if followed else -math.inf, one.fetched_at

        if await is_within():
            return True
        cached = sorted(await asyncio.to_thread(self._records.cached), key=last_use)
        superseded = [(one.name, False) for one in cached if one.version_count > 1]
        # The last to be used stays, or one that is larger than the cache would be fetched for every request.
        whole = [(one.name, True) for one in cached[:-1]]
        for name, is_whole in superseded + whole:
            if name not in self._fetches and await self._admin.drop_fetched(name, is_whole):
                if is_whole:
                    self._forget(name)
                if await is_within():
                    return True
        return False

    def _forget(self, name: str) -> None:
        followed = self._followed.get(name)
        if followed and followed.check is None and name not in self._fetches:
            del self._followed[name]
