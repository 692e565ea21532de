"""Progress bars. tqdm's, since they share a screen or a notebook's cell with a trainer's."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def _bar(shown: bool | None, **options: Any) -> Any:
    """With None, it is shown on a terminal and in a notebook, once the work has taken a second."""
    with warnings.catch_warnings(action="ignore"):  # that a notebook has no widgets, and gets text
        from tqdm.auto import tqdm

    is_watched = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    return tqdm(disable=not (is_watched if shown is None else shown), delay=0 if shown else 1, **options)


def progress_bar(shown: bool | None, description: str, unit: str, total: int | None = None, done: int = 0) -> Any:
    """Under a trainer's bar, it leaves no line behind."""
    return _bar(shown, desc=description, unit=unit, total=total, initial=done, leave=None)


@contextmanager
def status_line(shown: bool | None) -> Iterator[Callable[[str], None]]:
    with _bar(shown, bar_format="{desc} [{elapsed}]", leave=False) as bar:

        def show(text: str) -> None:
            bar.set_description_str(text, refresh=False)
            bar.update()

        yield show
