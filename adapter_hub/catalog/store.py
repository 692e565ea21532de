"""The content-addressed file store, and the adapters and blends that are read from it."""

import json
import mmap
import os
import shutil
import uuid
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from blake3 import blake3
from filelock import Timeout

from adapter_hub.catalog.disk import FOLDER_MODE, make_private, private_lock
from adapter_hub.core.adapters import AdapterData, Manifest
from adapter_hub.errors import AdapterDamaged, AdapterRefused
from adapter_hub.folders.check.manifest import read_manifest
from adapter_hub.folders.files import CONFIG, WEIGHTS
from adapter_hub.folders.intake import hash_file
from adapter_hub.folders.tensor_file import Buffer
from adapter_hub.folders.write.blend import Recipe


def sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _damaged(name: str, blob: str, what: str) -> AdapterDamaged:
    return AdapterDamaged(
        f"This adapter's stored {name} ({blob[:12]}) {what}. Register the same files again to repair it."
    )


def read_verified(path: Path, name: str, blob: str) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise _damaged(name, blob, f"cannot be read ({error.strerror})") from error
    if blake3(content).hexdigest() != blob:
        raise _damaged(name, blob, "no longer matches its digest")
    return content


@dataclass(frozen=True)
class _Header:
    """A weights file as a cache key: it equals any other with the same safetensors header."""

    encoded: bytes
    weights: list[Buffer] = field(compare=False)  # emptied once read, so that the cache keeps no file mapped


@lru_cache(maxsize=32)
def _manifest_of(config: bytes, header: _Header) -> Manifest:
    return read_manifest(json.loads(config), header.weights.pop())


def parse_adapter(config: bytes, weights: Buffer) -> AdapterData:
    """An adapter from its two files. A run's checkpoints share their config and header, and so their manifest."""
    header_end = 8 + int.from_bytes(bytes(weights[:8]), "little")
    header = _Header(bytes(weights[:header_end]), [weights])
    return AdapterData(_manifest_of(config, header), weights)


class StoredAdapter:
    """An adapter in the store. It holds its weights open, so they outlast a deletion until requests end."""

    def __init__(self, digest: str, blobs: dict[str, str], paths: dict[str, Path]) -> None:
        self.digest = digest
        self.blob = blobs[WEIGHTS]
        self.config = read_verified(paths[CONFIG], CONFIG, blobs[CONFIG])
        try:
            self._file = paths[WEIGHTS].open("rb")
        except OSError as error:
            raise _damaged(WEIGHTS, self.blob, f"cannot be read ({error.strerror})") from error
        weakref.finalize(self, self._file.close)
        self.size = os.fstat(self._file.fileno()).st_size

    def __getstate__(self) -> dict[str, Any]:
        """For the engine's process. Without the cached properties, which another thread may be adding."""
        return {name: getattr(self, name) for name in ("digest", "blob", "config", "_file", "size")}

    def _map(self) -> mmap.mmap:
        """Maps the weights: filling fresh memory with a copy can take longer than the rest of a load."""
        try:
            return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)  # torch wants it writable
        except ValueError:
            raise _damaged(WEIGHTS, self.blob, "is empty") from None

    @cached_property
    def manifest(self) -> Manifest:
        """Its manifest, from the config and the weights' header alone, so it costs no pass over the weights."""
        try:
            return parse_adapter(self.config, np.frombuffer(self._map(), np.uint8)).manifest
        except AdapterRefused as error:
            raise _damaged(WEIGHTS, self.blob, "no longer has a valid header") from error

    @cached_property
    def invocation(self) -> tuple[int, ...]:
        """The manifest's, from the config alone: every request asks, and most need no manifest."""
        return tuple(json.loads(self.config).get("alora_invocation_tokens") or ())

    def read_weights(self) -> np.ndarray:
        mapped = self._map()
        if blake3(mapped).hexdigest() != self.blob:
            raise _damaged(WEIGHTS, self.blob, "no longer matches its digest")
        return np.frombuffer(mapped, np.uint8)

    def read(self) -> AdapterData:
        return parse_adapter(self.config, self.read_weights())


class Store:
    """The files of a data folder. `add` and `remove` need the lock on changes, which keeps two hubs apart."""

    def __init__(self, data_dir: Path) -> None:
        self._blobs = data_dir / "blobs"
        self._scratch = data_dir / "tmp"

    def create(self) -> None:
        self._blobs.mkdir(FOLDER_MODE, exist_ok=True)
        self._scratch.mkdir(FOLDER_MODE, exist_ok=True)

    def path(self, blob: str) -> Path:
        return self._blobs / blob

    def blobs(self) -> set[str]:
        return {path.name for path in self._blobs.glob("[0-9a-f]" * 64)}

    def add(self, files: dict[Path, str]) -> None:
        """Moves files in, durably. One that is there already is replaced, which repairs any damage."""
        self.create()
        for path, blob in files.items():
            make_private(path)
            sync(path)
            path.replace(self.path(blob))
        sync(self._blobs)

    def is_whole(self, blob: str) -> bool:
        with suppress(OSError):
            return hash_file(self.path(blob)) == blob
        return False

    def remove(self, blob: str) -> bool:
        with suppress(OSError):  # Windows keeps an open file; the next sweep takes it
            self.path(blob).unlink(missing_ok=True)
            return True
        return False

    @contextmanager
    def workspace(self) -> Iterator[Path]:
        """A folder on the store's own disk, whose lock tells other processes that it is not a leftover."""
        self._scratch.mkdir(FOLDER_MODE, exist_ok=True)
        folder = self._scratch / uuid.uuid4().hex
        try:
            with private_lock(f"{folder}.lock", thread_local=False):
                folder.mkdir(FOLDER_MODE)
                yield folder
        finally:
            self._remove_workspace(folder)

    def sweep_workspaces(self) -> None:
        for folder in {path.with_suffix("") for path in self._scratch.iterdir()}:
            with suppress(Timeout, OSError), private_lock(f"{folder}.lock", timeout=0):
                self._remove_workspace(folder)

    def _remove_workspace(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            Path(f"{folder}.lock").unlink()


def blend_digest(parts: Sequence[tuple[str, float]]) -> str:
    """A digest of each source and its exact weight, so that only equal blends share cached prefixes."""
    return blake3("".join(f"blend {digest} {weight.hex()}\n" for digest, weight in parts).encode()).hexdigest()


class BlendedAdapter:
    """Stored adapters that are mixed when they are read. To an engine it is one ordinary adapter."""

    def __init__(self, digest: str, recipe: Recipe, sources: Sequence[StoredAdapter], weights: Sequence[float]) -> None:
        self.digest = digest
        self.size = recipe.size
        self.manifest = recipe.manifest
        self.invocation = recipe.manifest.invocation
        self.config = recipe.config
        self._recipe = recipe
        self._sources = sources
        self._weights = weights

    def read_weights(self) -> np.ndarray:
        return self._recipe.mix([source.read_weights() for source in self._sources], self._weights)

    def read(self) -> AdapterData:
        return AdapterData(self.manifest, self.read_weights())
