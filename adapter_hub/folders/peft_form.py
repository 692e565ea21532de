"""LoRA that the hub has rearranged, spelled so that today's PEFT reads it the same way."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from adapter_hub.core.adapters import BaseInfo, Manifest
from adapter_hub.folders.expert_keys import LAYOUT_OPTIONS, RANK_MAJOR, STACKS
from adapter_hub.folders.experts import parameter_loras, plain_modules
from adapter_hub.folders.tensor_file import Buffer, bits_of, values_of

Json = dict[str, Any]
NamedTensor = tuple[str, str, np.ndarray]  # as write_tensors takes it
PREFIX = "base_model.model."
_RELEASE = "0.22.0"  # the PEFT whose reading of experts this follows
# PEFT takes these for one expert's modules, and then changes the ranks that a config gives.
_RENAMED_BY_PEFT = {"gate", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"}


def packed(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From [experts, rank, in] and [experts, out, rank], to [experts * rank, in] and [out, rank * experts]."""
    return a.reshape(-1, a.shape[2]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)


def wrapper_path(parameter: str, targeted: Collection[str]) -> str:
    """Where PEFT keeps a parameter's LoRA: each later parameter of its module wraps it once more."""
    owner, _, name = parameter.rpartition(".")
    later = STACKS[STACKS.index(name) + 1 :] if name in STACKS else ()
    return owner + ".base_layer" * sum(f"{owner}.{other}" in targeted for other in later)


def exact_options(modules: Mapping[str, tuple[int, float]], parameters: Mapping[str, tuple[int, float]]) -> Json:
    """Options that name each module and parameter by its whole path, with its rank and scale."""
    everything = {**modules, **parameters}
    (rank, scale), _ = Counter(everything.values()).most_common(1)[0]
    options: Json = {
        "r": rank,
        "lora_alpha": scale * rank,
        "use_rslora": False,
        "target_modules": sorted(modules),
        "rank_pattern": {path: own for path, (own, _) in everything.items() if own != rank},
        "alpha_pattern": {path: r * s for path, (r, s) in everything.items() if r * s != scale * rank},
    }
    if parameters:
        options |= {"target_parameters": sorted(parameters), "lora_B_layout": RANK_MAJOR, "peft_version": _RELEASE}
    return options


def export_parameters(
    config: Json, manifest: Manifest, buffer: Buffer, base: BaseInfo
) -> tuple[Json, list[NamedTensor]]:
    """The config, and the tensors for the base's experts and routers, as PEFT saves them today."""
    loras = parameter_loras(manifest, base)
    paths = {lora.target.path for lora in loras.values()}
    tensors: list[NamedTensor] = []
    sizes, is_as_saved = {}, True
    for lora in loras.values():
        key = PREFIX + wrapper_path(lora.target.path, paths)
        if whole := lora.whole:
            a, b = packed(*lora.unpacked(lambda ref: bits_of(buffer, ref)))
            dtypes = [whole.tensors["a"].dtype, whole.tensors["b"].dtype]
            dtypes = dtypes[::-1] if lora.is_reversed and whole.experts else dtypes
        else:
            (a, b), dtypes = packed(*lora.scaled(lambda ref: values_of(buffer, ref))), ["F32", "F32"]
        tensors += [(f"{key}.lora_A.weight", dtypes[0], a), (f"{key}.lora_B.weight", dtypes[1], b)]
        sizes[lora.target.path] = (lora.rank, whole.scale if whole else 1.0)
        is_as_saved &= bool(whole and whole.is_parameter and not whole.by_expert and not lora.is_reversed)
        is_as_saved &= bool(whole and whole.tensors["a"].key == f"{key}.lora_A.weight")
    targets = config.get("target_modules") or []
    if not loras or (is_as_saved and isinstance(targets, list) and _RENAMED_BY_PEFT.isdisjoint(targets)):
        return config, tensors
    modules = {
        base.all_modules[stem].path: (module.rank, module.scale)
        for stem, module in plain_modules(manifest, base).items()
        if module.rank
    }
    idle = ("auto_mapping", "exclude_modules", "layers_to_transform", "layers_pattern", *LAYOUT_OPTIONS)
    kept = {option: value for option, value in config.items() if option not in idle}
    return kept | exact_options(modules, sizes) | {"lora_dropout": 0.0}, tensors
