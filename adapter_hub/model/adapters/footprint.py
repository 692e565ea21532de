"""What an adapter will take on the device, which can be far from its file's size."""

import math

from adapter_hub.core.adapters import BaseInfo, Manifest
from adapter_hub.folders.experts import parameter_loras, plain_modules


def footprint(manifest: Manifest, base: BaseInfo, lora_itemsize: int, table_itemsize: int) -> int:
    """`lora_itemsize` is for the projections' matrices, and `table_itemsize` for embeddings and experts."""
    size = sum(lora.numbers for lora in parameter_loras(manifest, base).values()) * table_itemsize
    for stem, module in plain_modules(manifest, base).items():
        for role, ref in module.tensors.items():
            if role in ("table", "own_table", "rows"):
                itemsize = table_itemsize * (2 if base.tied and role != "own_table" else 1)
            elif role in ("a", "b") and stem not in (base.embedding, base.head):
                itemsize = lora_itemsize
            else:
                itemsize = 4
            size += math.prod(ref.shape) * itemsize
    return size
