"""Adapters of experts as each trainer saves them, made from what PEFT saves today."""

import functools
import json
import shutil

from tests.folders.edits import as_mlx
from tests.support import tiny

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
EXPERTS = 4


def on_experts(base, folder, seed=1, **options):
    defaults = {"target_modules": ["q_proj", "o_proj"], "target_parameters": STACKS, "strength": 0.05}
    return tiny.make_adapter(base, folder, seed, **defaults | options)


def config_of(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def _pairs(tensors):
    """Takes out each stack's (key, A [experts, rank, in], B [experts, out, rank])."""
    for path in [key.removesuffix(".lora_A.weight") for key in tensors if "experts." in key and "lora_A" in key]:
        a, b = (tensors.pop(f"{path}.lora_{letter}.weight") for letter in "AB")
        yield path, a.unflatten(0, (EXPERTS, -1)), b.unflatten(1, (-1, EXPERTS)).permute(2, 0, 1)


def _resaved(change, source, target, **options):
    def edit(tensors):
        for path, a, b in list(_pairs(tensors)):
            for key, (own_a, own_b) in change(path, a, b).items():
                tensors |= {f"{key}.lora_A.weight": own_a, f"{key}.lora_B.weight": own_b}
        return tensors

    tiny.edit_tensors(shutil.copytree(source, target), edit)
    tiny.edit_config(target, **options)
    return target


def _by_expert(path, a, b):
    return {path: (a.flatten(0, 1), b.permute(1, 0, 2).flatten(1))}


def _reversed(path, a, b):
    return {path: (b.mT.flatten(0, 1), a.permute(2, 1, 0).flatten(1))}


def _for_each_expert(path, a, b, names):
    """Gate and up get the same A, each with its half of B."""
    owner, own = path.removesuffix(".base_layer"), names[:-1] if path.endswith("base_layer") else names[-1:]
    return {
        f"{owner}.{name.format(expert)}": (a[expert], part)
        for expert in range(EXPERTS)
        for name, part in zip(own, b[expert].chunk(len(own)), strict=True)
    }


grouped_by_expert = functools.partial(_resaved, _by_expert)
inputs_for_outputs = functools.partial(_resaved, _reversed)


def one_pair_each(source, target, names=("{}.gate_proj", "{}.up_proj", "{}.down_proj")):
    modules = ["q_proj", "o_proj", *(name.format(expert) for name in names for expert in range(EXPERTS))]
    change = functools.partial(_for_each_expert, names=names)
    return _resaved(change, source, target, target_parameters=None, target_modules=modules)


def _stacked(path, a, b, owner, names, interleaved):
    own = names[:2] if path.endswith("base_layer") else names[2:]
    parts = (b[:, ::2], b[:, 1::2]) if interleaved and len(own) == 2 else b.chunk(len(own), 1)
    start = path.removesuffix(".base_layer").removesuffix("experts")
    return {f"{start}{owner}.{name}": (a, part) for name, part in zip(own, parts, strict=True)}


def as_tinker_stacks(source, target, interleaved=False):
    change = functools.partial(_stacked, owner="experts", names=("w1", "w3", "w2"), interleaved=interleaved)
    return _resaved(change, source, target, target_parameters=None, target_modules="all-linear")


def as_mlx_stacks(source, target, owner="switch_mlp", interleaved=False):
    names = ("gate_proj", "up_proj", "down_proj")
    as_mlx(_resaved(functools.partial(_stacked, owner=owner, names=names, interleaved=interleaved), source, target))
    return target
