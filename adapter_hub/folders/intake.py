"""Copies what serving needs out of a folder, in one canonical form, and checks the copy."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blake3 import blake3

from adapter_hub.core.models import WeightFacts
from adapter_hub.folders import search
from adapter_hub.folders.convert import convert_mlx, convert_pickle
from adapter_hub.folders.fit import Layout, layout_of
from adapter_hub.folders.manifest import examine, read_manifest
from adapter_hub.folders.search import CONFIG, WEIGHTS, Candidate
from adapter_hub.folders.tensor_file import open_buffer

_COPIED_AS_IS = ("tokenizer.model",)
_LARGE_TEXT = ("tokenizer.json", "vocab.json", "merges.txt")  # not worth parsing only to write them out again


def hash_file(path: Path) -> str:
    return blake3().update_mmap(path).hexdigest()


@dataclass(frozen=True)
class Staged:
    folder: Path
    digest: str
    blobs: dict[str, str]  # file name to that file's digest
    layout: Layout
    facts: WeightFacts
    step: int | None


def _write_json(path: Path, value: dict[str, Any], sort: bool = False) -> None:
    # Only top-level keys are ever sorted: the first matching rank_pattern wins.
    ordered = dict(sorted(value.items())) if sort else value
    path.write_bytes(json.dumps(ordered, indent=2, ensure_ascii=False).encode() + b"\n")


def _copy_format_files(candidate: Candidate, target: Path, permit: Callable[[Path], object]) -> None:
    files = search.format_files_in(candidate.folder)
    inherited = search.format_files_in(candidate.run) if candidate.run else {}
    if files.keys() & {"tokenizer_config.json", "tokenizer.json"}:
        inherited = {name: path for name, path in inherited.items() if name == "decision_config.json"}
    for name, path in (inherited | files).items():
        (target / name).parent.mkdir(exist_ok=True)
        permit(path)
        if name in _COPIED_AS_IS:
            search.refuse_lfs_pointer(path)
            shutil.copyfile(path, target / name)
        elif name.endswith(".json") and name not in _LARGE_TEXT:
            _write_json(target / name, search.read_json(path))
        else:
            (target / name).write_bytes(search.read_text(path).replace("\r\n", "\n").encode())


def stage(candidate: Candidate, target: Path, permit: Callable[[Path], object] = lambda _: None) -> Staged:
    """`permit` sees every file before it is read, and raises for one that must not be."""
    target.mkdir()
    permit(candidate.folder / CONFIG)
    config, weights = search.read_json(candidate.folder / CONFIG), search.weights_in(candidate.folder)
    permit(weights)
    if weights.name == search.MLX_WEIGHTS:
        config = convert_mlx(config, weights, target / WEIGHTS)
    elif weights.name == search.PICKLED_WEIGHTS:
        convert_pickle(weights, target / WEIGHTS)
    else:
        shutil.copyfile(weights, target / WEIGHTS)
    buffer = open_buffer(target / WEIGHTS)
    manifest = read_manifest(config, buffer)
    facts = examine(config, manifest, buffer)
    if isinstance(config.get("target_modules"), list):
        config["target_modules"].sort()  # PEFT writes a set, in a different order each time
    _write_json(target / CONFIG, config, sort=True)
    _copy_format_files(candidate, target, permit)
    names = sorted([CONFIG, WEIGHTS, *search.format_files_in(target)])
    blobs = {name: hash_file(target / name) for name in names}
    digest = blake3("".join(f"{blob}  {name}\n" for name, blob in blobs.items()).encode()).hexdigest()
    return Staged(target, digest, blobs, layout_of(manifest), facts, candidate.step)
