"""Progress bars. tqdm's, since they share a screen or a notebook's cell with a trainer's."""

import sys
from typing import Any


def is_watched() -> bool:
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


def progress_bar(shown: bool | None, description: str, unit: str, total: int | None = None, done: int = 0) -> Any:
    """With None, it is shown on a terminal and in a notebook. Work that ends in a second shows none."""
    from tqdm.auto import tqdm

    hidden = not (is_watched() if shown is None else shown)
    return tqdm(desc=description, unit=unit, total=total, initial=done, disable=hidden, delay=0 if shown else 1)
