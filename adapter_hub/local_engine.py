"""An engine on a thread of this process: loading its base, and later the unquantized weights beside that."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING

from adapter_hub.core.adapters import UNQUANTIZED, BaseInfo
from adapter_hub.core.steps import Runner
from adapter_hub.engine.engine import Engine
from adapter_hub.errors import Unavailable
from adapter_hub.model.loading.base_files import find_unquantized
from adapter_hub.model.loading.base_name import check_base_exists, resolve_base
from adapter_hub.progress import stage
from adapter_hub.settings import Settings

if TYPE_CHECKING:
    from adapter_hub.model.second_runner import SecondRunner

log = logging.getLogger(__name__)


def start_engine(settings: Settings, base: str, on_step_end: Callable[[Engine], None] | None = None) -> Engine:
    def open_runner() -> Runner:
        name = resolve_base(base, settings.quant)
        if name != base:
            log.info("Base %s is %s", base, name)
        with nullcontext() if os.path.exists(name) else stage("Finding the base"):
            check_base_exists(name, settings.revision)
        with stage("Importing torch"):
            from adapter_hub.model import startup

        return startup.open_runner(settings, name, base)

    return Engine(open_runner, settings.adapter_memory, settings.max_adapters, on_step_end)


class EngineLoader:
    """Loads the unquantized weights into an engine, and takes them out again."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine, self._settings = engine, settings
        self._lock = threading.Lock()  # held for the whole of a load or a release
        self._loads = 0  # that have not been released
        self._loaded: tuple[SecondRunner, BaseInfo] | None = None

    def load_unquantized(self) -> BaseInfo:
        with self._lock:
            if self._loaded is None:
                self._loaded = self._load()
            self._loads += 1
            return self._loaded[1]

    def release_unquantized(self) -> None:
        threading.Thread(target=self._release, name="release-weights", daemon=True).start()

    def _load(self) -> tuple["SecondRunner", BaseInfo]:
        from adapter_hub.model.second_runner import SecondRunner  # imports torch

        engine = self._engine
        name, folder = find_unquantized(engine.info, self._settings)
        with engine.kept_awake():
            second = SecondRunner(engine.runner, self._settings, engine.between_steps)
            runner = second.load(name, folder)
            engine.attach(UNQUANTIZED, runner)
        log.info("Loaded the unquantized weights of %s beside the 4-bit ones", name)
        return second, runner.info

    def _release(self) -> None:
        with self._lock, suppress(Unavailable):  # the engine has stopped
            self._loads -= 1
            if self._loads or self._loaded is None:
                return
            second, info = self._loaded
            self._loaded = None
            self._engine.detach(UNQUANTIZED).result()
            with self._engine.kept_awake():
                second.give_room_back()
            log.info("Released the unquantized weights of %s, which no version needs", info.name)
