"""The stages of start-up. Any thread reports them, and they are silent unless the process shows them."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

from adapter_hub.settings import LogFormat

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(eq=False)
class Stage:
    name: str
    total: float | None = None
    done: float = 0

    def advance(self, amount: float = 1) -> None:
        self.done += amount

    def each(self, items: Iterable[T]) -> Iterator[T]:
        if isinstance(items, Sized):
            self.total, self.done = len(items), 0
        for item in items:
            yield item
            self.advance()


Display = Callable[[Stage], AbstractContextManager[None]]
_running: list[Stage] = []
_displays: list[Display] = []


@contextmanager
def stage(name: str, total: float | None = None) -> Iterator[Stage]:
    begun = Stage(name, total)
    _running.append(begun)
    try:
        with _displays[-1](begun) if _displays else nullcontext():
            yield begun
    finally:
        _running.remove(begun)


def current_stage() -> str:
    return next((one.name for one in _running[-1:]), "Starting")


@contextmanager
def _as_line(begun: Stage) -> Iterator[None]:
    log.info("%s", begun.name)
    yield


@contextmanager
def shown_by(display: Display) -> Iterator[None]:
    _displays.append(display)
    try:
        yield
    finally:
        _displays.remove(display)


@contextmanager
def shown(log_format: LogFormat) -> Iterator[None]:
    """On standard error: a bar on a terminal, and otherwise a line of the log as each stage begins."""
    is_watched = log_format == "text" and sys.stderr.isatty()
    with _bars() if is_watched else nullcontext(_as_line) as display, shown_by(display):
        yield


@contextmanager
def _bars() -> Iterator[Display]:
    from huggingface_hub.utils import disable_progress_bars
    from rich.console import Console, RenderableType
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    disable_progress_bars()
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    started: dict[Stage, float] = {}

    def row(one: Stage, since: float, is_done: bool = False) -> Table:
        grid = Table.grid(padding=(0, 1))
        grid.add_column(width=38, no_wrap=True)
        bar = ProgressBar(1, 1, width=24) if is_done else ProgressBar(one.total, one.done, width=24)
        grid.add_row(one.name, bar, f"{time.monotonic() - since:5.1f} s")
        return grid

    def latest() -> RenderableType:
        return next((row(*pair) for pair in list(started.items())[-1:]), "")

    @contextmanager
    def as_bar(begun: Stage) -> Iterator[None]:
        started[begun] = since = time.monotonic()
        try:
            yield
        finally:
            del started[begun]
        console.print(row(begun, since, is_done=True))

    with Live(console=console, get_renderable=latest, transient=True, redirect_stdout=False):
        yield as_bar
