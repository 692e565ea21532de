"""Adapters of experts as each trainer saves them, made from what PEFT saves today."""

import functools
import json
import shutil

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
