"""Changes to the catalog, and what the engines must hear of them."""

import asyncio
import logging
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from adapter_hub.catalog.database import disk_errors
from adapter_hub.catalog.names import BASE, check_name
from adapter_hub.catalog.store import StoredAdapter, read_verified
from adapter_hub.core.models import ModelSettings
from adapter_hub.errors import BadRequest, Conflict, HubError, ModelNotFound
from adapter_hub.folders.export import export
from adapter_hub.folders.intake import Staged
from adapter_hub.folders.sources import Intake, Source
from adapter_hub.hub.hub import Hub
from adapter_hub.hub.models import Base
from adapter_hub.hub.proof import prove

T = TypeVar("T")
log = logging.getLogger(__name__)


class Admin:
    def __init__(self, hub: Hub) -> None:
        self._hub, self._models = hub, hub.models
        self.catalog, self._records = hub.catalog, hub.catalog.records

    @asynccontextmanager
    async def workspace(self) -> AsyncIterator[Path]:
        with disk_errors(), self.catalog.store.workspace() as folder:
            try:
                yield folder
            finally:
                await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    def check_new_name(self, name: str) -> None:
        check_name(name)
        if self._models.base_called(name):
            raise Conflict(f"{name} is the base's name. Choose another.", "name")

    async def register(
        self, name: str, source: Source, changes: dict[str, Any], workspace: Path, make_current: bool = True
    ) -> dict[str, Any]:
        self.check_new_name(name)
        known = self._records.versions_of(name)
        settings = (known[0].settings if known else ModelSettings()).changed(changes)
        if known and not self._models.home_of(known[-1].layout, known[-1].trained_on):
            raise Conflict(f"{name} is an adapter of {known[-1].trained_on}, in this data folder. Choose another name.")
        staged, warnings = await asyncio.to_thread(Intake(source, self._hub.settings, workspace).stage_all)
        if source.from_operator and staged[-1].digest in {version.digest for version in known}:
            make_current = False  # a restart must not undo a promotion
        try:
            proven = [(one, await prove(self._hub, name, one, settings)) for one in staged]
            for _, report in proven:
                report.warnings += warnings
            register = self.catalog.register
            versions, added = await asyncio.to_thread(register, name, proven, str(source), changes, make_current)
        finally:
            self._settle(staged)
        self.refresh_pins()
        return self.describe(f"{name}@{versions[-1]}") | {"added": added}

    def _settle(self, staged: list[Staged]) -> None:
        for one in staged:
            if self._records.has_content(one.digest):
                self._models.reopen(one.digest)
            else:
                self._models.forget(one.digest)

    async def change(self, operation: Callable[..., T], *arguments: Any) -> T:
        """Runs one of the catalog's changes, which may move what is pinned."""
        result = await asyncio.to_thread(operation, *arguments)
        self.refresh_pins()
        return result

    async def change_settings(self, reference: str, changes: dict[str, Any]) -> dict[str, Any]:
        if base := self._models.base_called(reference):
            name = base.backend.info.name
            await self._models.text_of(base, {}, self._records.base_settings(name).changed(changes))
            await self.change(self.catalog.change_base_settings, name, changes)
            return self.describe(reference)
        newest = self._records.versions_of(self.describe(reference)["name"])[-1]
        settings = newest.settings.changed(changes)
        base = self._models.home_of(newest.layout, newest.trained_on)
        if base and changes.keys() & {"chat_template", "end_tokens"}:
            await self._models.text_of(base, self._blobs(f"{newest.name}@{newest.version}"), settings)
        await self.change(self.catalog.change_settings, reference, changes)
        return self.describe(reference)

    async def set_alias(self, alias: str, target: str) -> None:
        if self._models.base_called(alias):
            raise Conflict(f"{alias} is the base's name. Choose another alias.", "alias")
        base = self._models.base_called(target)
        if base and base is not self._hub.bases[0]:
            raise BadRequest("An alias can point at an adapter, or at the first --base.", "target")
        await self.change(self.catalog.set_alias, alias, None if base else target)

    async def delete(self, reference: str) -> None:
        if self._models.base_called(reference):
            raise BadRequest(f"{reference} is the base, which cannot be deleted.")
        for digest in await self.change(self.catalog.delete, reference):
            self._models.forget(digest)

    async def unload(self, reference: str) -> None:
        digest = self.describe(reference).get("digest")
        await self.change(self.catalog.unload, reference)
        if digest:
            self._models.forget(digest)

    def refresh_pins(self) -> None:
        pins: dict[Base, list[StoredAdapter]] = {base: [] for base in self._hub.bases}
        for version in self._records.pinned_versions():
            try:
                if base := self._models.home_of(version.layout, version.trained_on):
                    pins[base].append(self._models.open(version.digest, self._blobs(version.name)))
            except HubError as error:
                log.warning("%s is pinned, but cannot be loaded. %s", version.name, error)
        for base, adapters in pins.items():
            base.backend.pin(adapters)

    def _blobs(self, reference: str) -> dict[str, str]:
        if not isinstance(found := self._records.resolve(reference), tuple):
            raise ModelNotFound(f"There is no adapter {reference[:200]!r}. GET /admin/adapters lists them.")
        return found[1]

    def describe(self, reference: str) -> dict[str, Any]:
        if base := self._models.base_called(reference):
            settings = msgspec.to_builtins(self._records.base_settings(base.backend.info.name))
            return {"name": BASE, "base": base.name, "settings": settings, "versions": [], "aliases": {}}
        return self._with_live_state(self._records.describe(reference))[0]

    def describe_all(self) -> list[dict[str, Any]]:
        return self._with_live_state(self._records.describe())

    def _with_live_state(self, adapters: list[dict[str, Any]]) -> list[dict[str, Any]]:
        resident = {digest for base in self._hub.bases for digest in base.backend.stats().resident}
        for adapter in adapters:
            for version in adapter["versions"]:
                base = self._models.home_of(version.pop("layout"), version["trained_on"])
                if base and "report" in version and version["report"]["base"] != base.backend.info.name:
                    proved, served = version["report"]["base"], base.backend.info.name
                    version["report"]["warnings"].append(f"It was proved on {proved}, and this hub serves {served}.")
                version |= {"base": base and base.name, "resident": version["digest"] in resident}
            shown = next(
                (v for v in adapter["versions"] if v["version"] == adapter["version"]), adapter["versions"][-1]
            )
            adapter |= {"base": shown["base"], "resident": shown["resident"]}
        return adapters

    def export(self, reference: str, target: Path) -> None:
        """Blocks."""
        record = self.describe(reference)
        blobs = self._blobs(reference)
        files = {name: read_verified(self.catalog.store.path(blob), name, blob) for name, blob in blobs.items()}
        base = self._models.base_called(record["base"] or "")
        export(files, base.backend.info if base else None, target)
