"""Finds a prepared base in the cache, or else prepares it and keeps it there."""

import gc
from contextlib import closing

from adapter_hub.cache.draft import Draft
from adapter_hub.cache.stamps import FileStates, digest_of, only_downloaded, software, weight_files
from adapter_hub.cache.store import Cache, cache_for
from adapter_hub.model.architecture import longest_context, why_not_family
from adapter_hub.model.kernels.native.building import build_id
from adapter_hub.model.loading.loader import LoadPlan, read_config
from adapter_hub.model.prepared.first_start import prepare
from adapter_hub.model.prepared.record import Record, runner_of
from adapter_hub.model.runners.native import is_compact
from adapter_hub.model.runners.packed import PackedRunner
from adapter_hub.progress import stage
from adapter_hub.settings import Settings

Found = tuple[Record, list[memoryview]]
_WAIT = 30 * 60  # seconds, for another hub's first start


class _Entry:
    """The key says which entry, and the stamp whether it is still true. A stale one is replaced."""

    def __init__(self, cache: Cache, plan: LoadPlan, settings: Settings, instructions: str) -> None:
        self._cache, self._plan, self._settings, self._instructions = cache, plan, settings, instructions
        self._key = digest_of("weights", plan.name, plan.loader, plan.quant, is_compact(settings), instructions)
        self._made_by = software(), build_id(instructions)

    def _stamp(self, files: FileStates) -> str:
        return digest_of(self._key, self._made_by, files)

    def read(self) -> Found | None:
        if not self._cache.has(self._key) or not (files := weight_files(self._plan.name)):
            return None
        with stage("Checking the cached weights", 1) as progress:
            return self._cache.read(self._key, self._stamp(files), Record, progress.advance)

    def make(self) -> Found | None:
        name = self._plan.name
        with self._cache.draft(self._key, _WAIT) as draft:
            if found := self.read():  # another hub has made it meanwhile
                return found
            before = weight_files(name)
            if not (prepared := prepare(self._plan, self._settings, self._instructions, draft)):
                return None
            record, buffers, verdict = prepared
            if (after := weight_files(name)) and only_downloaded(name, before, after):
                flags = f"--loader {record.info.loader} --quant {record.info.quant} --dtype {self._settings.dtype}"
                checked = f"self-check {verdict.distance:.1g}, limit {verdict.limit:.1g}"
                holds = f"{self._instructions} weights for {flags} ({checked})"
                self._cache.publish(draft, self._key, self._stamp(after), record, name, holds)
            return record, buffers


def _is_worth_loading(plan: LoadPlan) -> bool:
    config = read_config(plan)
    saved = getattr(config, "quantization_config", None)
    trained = getattr(config, "max_position_embeddings", None)
    if not trained or (saved and not saved.get("load_in_4bit")) or why_not_family(config, plan.max_seq or trained):
        return False
    return (plan.max_seq or 0) <= longest_context(config)


def _uncached(plan: LoadPlan, settings: Settings, instructions: str) -> Found | None:
    with closing(Draft()) as draft:
        prepared = prepare(plan, settings, instructions, draft)
    return (prepared.record, prepared.buffers) if prepared else None


def open_prepared(plan: LoadPlan, settings: Settings, requested: str, instructions: str) -> PackedRunner | None:
    """None for a base or a context that the packed runner does not serve on this kernel."""
    cache = cache_for(settings)
    entry = cache and _Entry(cache, plan, settings, instructions)
    found = entry.read() if entry else None
    if not found and _is_worth_loading(plan):
        found = entry.make() if entry else _uncached(plan, settings, instructions)
        if not found:
            gc.collect()  # the model is about to be loaded again
    if not found or (plan.max_seq or found[0].info.context) > found[0].longest_context:
        return None
    return runner_of(*found, requested, settings, instructions)
