"""Tiny models and adapters as GGUF files, laid out as llama.cpp's converters do, without the hub's own code."""

import json

import gguf
import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

_ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}


def _architecture(config):
    return _ARCHITECTURES.get(config.model_type, config.model_type)


def _head_dim(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _named(config, path, values):
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == _architecture(config))
    name = gguf.get_tensor_name_map(architecture, config.num_hidden_layers).get_name(path, (".weight", ".bias"))
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}.get(name.split(".")[-2])
    if heads and _architecture(config) == "llama" and values is not None:
        values = (
            values.reshape(heads, 2, len(values) // heads // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        )
    return name, values


def _finish(writer, metadata):
    for key, value in metadata.items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer, base, size):
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokens, added = tokenizer.convert_ids_to_tokens(range(len(tokenizer))), tokenizer.added_tokens_decoder
    kinds = [1 if index not in added else 3 if added[index].special else 4 for index in range(len(tokens))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens + [f"[PAD{index}]" for index in range(len(tokens), size)])
    writer.add_token_types(kinds + [5] * (size - len(tokens)))
    writer.add_token_merges([" ".join(m) for m in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)


def _add_config(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_dim(config))
    writer.add_value_length(_head_dim(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    elif rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -torch.arange(0, 1, 2 / _head_dim(config))
        writer.add_tensor("rope_freqs.weight", (plain / ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")[0]).numpy())
    if config.model_type.startswith("gemma"):
        writer.add_sliding_window(config.sliding_window)
    if config.model_type == "gemma3_text":
        writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in config.layer_types])


def write_base(base, path, kind="Q4_0", metadata=None, tensors=None, **options):
    """Returns transformers' model with the file's values. `metadata` and `tensors` replace, or with None remove."""
    config, kind = AutoConfig.from_pretrained(base), gguf.GGMLQuantizationType[kind]
    if config.model_type.startswith("gemma"):
        config.query_pre_attn_scalar = config.head_dim  # as in the real ones; a file has no key for it
    model = AutoModelForCausalLM.from_pretrained(base, config=config, dtype=torch.float32)
    writer, written = gguf.GGUFWriter(path, _architecture(config), **options), {}
    _add_config(writer, config)
    _add_tokenizer(writer, base, config.vocab_size)
    for key, parameter in model.named_parameters():
        name, values = _named(config, key, parameter.data.numpy())
        if values.ndim == 1:
            written[name] = values + np.float32(config.model_type.startswith("gemma")), None
        else:
            written[name] = gguf.quantize(values, kind), kind
            parameter.data = torch.from_numpy(gguf.dequantize(gguf.quantize(parameter.data.numpy(), kind), kind))
    for name, tensor in (written | (tensors or {})).items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    _finish(writer, metadata or {})
    return model


def write_adapter(base, folder, path, metadata=None, tensors=None):
    config, written = AutoConfig.from_pretrained(base), {}
    writer = gguf.GGUFWriter(path, _architecture(config))
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", json.loads((folder / "adapter_config.json").read_text())["lora_alpha"])
    for key, tensor in load_file(folder / "adapter_model.safetensors").items():
        module, found, side = key.removeprefix("base_model.model.").removesuffix(".weight").rpartition(".lora_")
        if found:
            name, moved = _named(config, f"{module}.weight", tensor.numpy() if side[-1] == "B" else None)
            values = tensor.numpy().T if side == "embedding_A" else tensor.numpy() if moved is None else moved
            written[f"{name}.lora_{side[-1].lower()}"] = np.ascontiguousarray(values)
    for name, values in (written | (tensors or {})).items():
        if values is not None:
            writer.add_tensor(name, values)
    _finish(writer, metadata or {})
    return path
