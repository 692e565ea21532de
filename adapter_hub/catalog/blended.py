"""Stored adapters, mixed when they are read. To an engine this is one ordinary adapter."""

from collections.abc import Sequence

import numpy as np
from blake3 import blake3

from adapter_hub.catalog.store import StoredAdapter
from adapter_hub.core.adapters import AdapterData
from adapter_hub.folders.blend import Recipe


def blend_digest(parts: Sequence[tuple[str, float]]) -> str:
    """Of each source's digest and exact weight, so blends share cached prefixes only if they are the same."""
    return blake3("".join(f"blend {digest} {weight.hex()}\n" for digest, weight in parts).encode()).hexdigest()


class BlendedAdapter:
    """Holds its sources open, and no memory of its own."""

    def __init__(self, digest: str, recipe: Recipe, sources: Sequence[StoredAdapter], weights: Sequence[float]) -> None:
        self.digest, self.size, self.manifest, self.config = digest, recipe.size, recipe.manifest, recipe.config
        self._recipe, self._sources, self._weights = recipe, sources, weights

    def read_weights(self) -> np.ndarray:
        return self._recipe.mix([source.read_weights() for source in self._sources], self._weights)

    def read(self) -> AdapterData:
        return AdapterData(self.manifest, self.read_weights())
