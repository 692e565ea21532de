"""Copies stored files that have lost their names into folders, which `add` can register again."""

import json
import shutil
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from adapter_hub.catalog.store import Store
from adapter_hub.errors import AdapterRefused
from adapter_hub.folders.files import CONFIG, WEIGHTS
from adapter_hub.folders.manifest import read_manifest
from adapter_hub.folders.tensor_file import open_buffer, read_header
from adapter_hub.settings import MIB


def recover(store: Store, unknown: list[str], nameless: dict[str, dict[str, str]], target: Path) -> list[str]:
    """`nameless` are adapters whose list of files is known. Returns a line about each folder."""
    notes = []
    for digest, blobs in nameless.items():
        _copy(store, blobs, folder := target / digest[:12])
        notes.append(f"{folder} is an adapter with all its files. Register it with: adapter-hub add NAME FOLDER")
    placed = {blob for blobs in nameless.values() for blob in blobs.values()}
    weights = [blob for blob in unknown if blob not in placed and _is_weights(store.path(blob))]
    configs = {blob: config for blob in store.blobs() if (config := _as_config(store.path(blob)))} if weights else {}
    rest = {blob[:12]: blob for blob in set(unknown) - {*placed, *weights, *configs}}
    for blob in weights:
        folder = target / f"weights-{blob[:12]}"
        fitting = list(islice((name for name, config in configs.items() if _fits(config, store.path(blob))), 2))
        if len(fitting) == 1:
            _copy(store, {WEIGHTS: blob, CONFIG: fitting[0]}, folder)
            notes.append(
                f"{folder} has weights and the only config that fits them. Add their tokenizer or template if they "
                "had one, and register it with: adapter-hub add NAME FOLDER"
            )
        else:  # configs that differ in alpha alone fit equally, and give different answers
            _copy(store, {WEIGHTS: blob}, folder)
            rest |= {f"{name[:12]}-{CONFIG}": name for name in configs}
            notes.append(f"{folder} has weights whose {CONFIG} is not known. Put theirs beside them.")
    if rest:
        _copy(store, rest, target / "other")
        notes.append(f"{target / 'other'} has configs, templates and other files whose adapter is not known.")
    return notes


def _copy(store: Store, blobs: dict[str, str], folder: Path) -> None:
    for name, blob in blobs.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # `add` names what the folder lacks
            shutil.copyfile(store.path(blob), folder / name)


def _is_weights(path: Path) -> bool:
    with suppress(AdapterRefused):
        return bool(read_header(open_buffer(path)))
    return False


def _as_config(path: Path) -> dict[str, Any] | None:
    with suppress(ValueError):
        value = json.loads(path.read_bytes()) if path.stat().st_size < MIB else None
        return value if isinstance(value, dict) and value.keys() & {"peft_type", "lora_alpha"} else None
    return None


def _fits(config: dict[str, Any], weights: Path) -> bool:
    with suppress(AdapterRefused):
        return bool(read_manifest(config, open_buffer(weights)))
    return False
