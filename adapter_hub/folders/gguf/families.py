"""The architectures that the hub exchanges with llama.cpp, and how their tensors differ from transformers'."""

import functools
import re
from dataclasses import dataclass

import gguf


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]  # transformers' names; a GGUF base loads as the first
    pairs_rotary_rows: bool = False  # query and key rows that RoPE turns together lie side by side
    adds_one_to_norms: bool = False


FAMILIES = {
    "llama": Family(("llama", "mistral"), pairs_rotary_rows=True),
    "qwen2": Family(("qwen2",)),
    "qwen3": Family(("qwen3",)),
    "gemma2": Family(("gemma2",), adds_one_to_norms=True),
    "gemma3": Family(("gemma3_text", "gemma3"), adds_one_to_norms=True),
}
SUPPORTED = ", ".join(FAMILIES)
EMBEDDING, HEAD = "token_embd.weight", "output.weight"


def architecture_of(model_type: str) -> str | None:
    return next((name for name, family in FAMILIES.items() if model_type in family.model_types), None)


@functools.cache
def _first_layer_names(architecture: str) -> gguf.TensorNameMap:
    return gguf.get_tensor_name_map(next(k for k, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture), 1)


def tensor_name(architecture: str, path: str) -> str | None:
    """llama.cpp's name for a parameter, such as `model.layers.3.mlp.up_proj.weight`."""
    layer = re.search(r"(?<=layers\.)\d+", path)
    first = path[: layer.start()] + "0" + path[layer.end() :] if layer else path
    name = _first_layer_names(architecture).get_name(first, try_suffixes=(".weight", ".bias"))
    return name.replace("blk.0.", f"blk.{layer[0]}.") if name and layer else name


def has_paired_rows(architecture: str, name: str) -> bool:
    return FAMILIES[architecture].pairs_rotary_rows and (".attn_q." in name or ".attn_k." in name)
