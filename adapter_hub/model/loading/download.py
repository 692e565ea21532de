"""Fetches a hub id's weights before the loader would, as a stage with a bar of its own."""

import io
import json
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

from adapter_hub.progress import stage

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def _is_here(name: str, file: str) -> bool:
    return isinstance(try_to_load_from_cache(name, file), str)


def _download(name: str, file: str, label: str) -> None:
    from huggingface_hub.utils.tqdm import old_tqdm

    with stage(label) as progress:

        class Bar(old_tqdm):
            def __init__(self, **options: Any) -> None:
                super().__init__(**options | {"file": io.StringIO()})

            def display(self, *_: Any, **__: Any) -> None:
                if self.total:
                    progress.total, progress.done = self.total, self.n

        hf_hub_download(name, file, tqdm_class=Bar)


def download_weights(name: str) -> None:
    """A checkpoint in any other form, or a hub that is offline, is left to the loader."""
    if Path(name).exists() or _is_here(name, _SINGLE):
        return
    try:
        try:
            files = sorted(set(json.loads(Path(hf_hub_download(name, _INDEX)).read_bytes())["weight_map"].values()))
        except errors.RemoteEntryNotFoundError:
            files = [_SINGLE]
        for number, file in enumerate(files, 1):
            if not _is_here(name, file):
                _download(name, file, "Downloading the base" + f", part {number} of {len(files)}" * (len(files) > 1))
    except errors.EntryNotFoundError:
        return
