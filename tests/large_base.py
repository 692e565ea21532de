"""Writes a random bfloat16 checkpoint of Qwen2.5-7B's shape (15 GB): python -m tests.large_base FOLDER"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

from adapter_hub.doctor.random_base import QWEN_7B
from tests.support.tiny import SMOL


def random_like(name, parameter):
    values = torch.empty(parameter.shape, dtype=torch.bfloat16)
    if parameter.ndim == 1:
        return values.normal_(float(name.endswith("weight")), 0.2)
    return values.normal_(0, 1 if "embed" in name else parameter.shape[1] ** -0.5)


def write(folder):
    """Every layer has the same tensors, which saves drawing six billion numbers."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    config = Qwen2Config(
        **QWEN_7B, max_position_embeddings=32768, rope_parameters={"rope_theta": 1e6}, eos_token_id=2, dtype="bfloat16"
    )
    tokenizer.save_pretrained(folder)
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    index = {}

    def save(file, tensors):
        save_file(tensors, folder / f"{file}.safetensors", {"format": "pt"})
        index.update(dict.fromkeys(tensors, f"{file}.safetensors"))

    layer = {name: random_like(name, one) for name, one in model.model.layers[0].named_parameters()}
    for number in range(config.num_hidden_layers):
        save(f"layer-{number}", {f"model.layers.{number}.{name}": one for name, one in layer.items()})
    for name, parameter in model.named_parameters():
        if ".layers." not in name:
            values = random_like(name, parameter)
            if name == "lm_head.weight":
                values[len(tokenizer) :] *= 0.1  # so that it answers in tokens that have a text
            save(name, {name: values})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
