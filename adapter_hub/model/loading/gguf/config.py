"""A GGUF file's metadata as a transformers config: transformers' own mapping, and what that leaves out."""

from typing import Any

import numpy as np
from transformers import AutoConfig
from transformers.integrations.ggml import GGUF_CONFIG_MAPPING
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from adapter_hub.errors import StartupError
from adapter_hub.folders.gguf.families import EMBEDDING, FAMILIES, HEAD, SUPPORTED
from adapter_hub.folders.gguf.file import GgufFile
from adapter_hub.folders.gguf.tokenizer import check_tokenizer, end_ids

ROPE_DIVISORS = "rope_freqs.weight"
INSTEAD = "Serve the transformers checkpoint instead."
_YARN_KEYS = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}  # no key holds their attention's scale; llama.cpp goes by this too


def check_base(file: GgufFile) -> None:
    name = file.path.name
    if file.text("general.type") == "adapter":
        raise StartupError(f"{name} is an adapter. Give its base as --base, and add: --adapter NAME={file.path}")
    if file.architecture not in FAMILIES or file.about_model("expert_count"):
        kind = (file.architecture or "nameless") + " mixture of experts" * bool(file.about_model("expert_count"))
        raise StartupError(f"{name} holds a {kind} model, and from GGUF the hub reads {SUPPORTED}. {INSTEAD}")
    if EMBEDDING not in file.tensors:
        raise StartupError(f"{name} has no {EMBEDDING}. If it is one part of a split model, give it its name back.")
    check_tokenizer(file)


def _rope(file: GgufFile) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": file.about_model("rope.freq_base", 10000.0)}
    prefix = f"{file.architecture}.rope.scaling."
    scaling = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
    kind, factor = scaling.pop("type", "linear"), scaling.pop("factor", file.about_model("rope.scale_linear"))
    if kind == "none" or not factor or factor == 1:
        return rope
    if kind not in ("linear", "yarn") or scaling.keys() - {*_YARN_KEYS, "finetuned"}:
        raise StartupError(f"{file.path.name} scales RoPE as the hub cannot: {kind}, with {scaling}. {INSTEAD}")
    own = {name: scaling[key] for key, name in _YARN_KEYS.items() if key in scaling and kind == "yarn"}
    return rope | {"rope_type": kind, "factor": factor} | own


def _set_llama3_rope(file: GgufFile, config: Any) -> None:
    """The file holds what each frequency is divided by, and transformers wants the numbers that gave those."""
    divisors, plain = file.values_of(ROPE_DIVISORS), config.rope_parameters
    wanted = plain["rope_theta"] ** (-np.arange(len(divisors)) / len(divisors)) / divisors
    llama3 = {"rope_type": "llama3", "factor": float(divisors.max()), "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    for context in (8192, *(2**power for power in range(4, 21))) if plain["rope_type"] == "default" else ():
        config.rope_parameters = plain | llama3 | {"original_max_position_embeddings": context}
        if np.allclose(ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")[0], wanted, rtol=1e-5, atol=0):
            return
    raise StartupError(f"The RoPE frequencies in {file.path.name} are not scaled as Llama 3's are. {INSTEAD}")


def _gemma_options(file: GgufFile, options: dict[str, Any]) -> dict[str, Any]:
    is_27b = options["num_hidden_layers"] == _GEMMA_27B_LAYERS[file.architecture]
    scalar = options["hidden_size"] // options["num_attention_heads"] if is_27b else options["head_dim"]
    own = {"query_pre_attn_scalar": scalar}
    if file.architecture == "gemma2":
        defaults = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
        return own | {key: file.about_model(key, default) for key, default in defaults.items()}
    layers, pattern = range(options["num_hidden_layers"]), file.about_model("attention.sliding_window_pattern", 6)
    slides = pattern if isinstance(pattern, np.ndarray) else [pattern == 0 or (at + 1) % pattern for at in layers]
    windowed = bool(options.get("sliding_window"))
    near = {"rope_type": "default", "rope_theta": file.about_model("rope.freq_base_swa", 10000.0)}
    return own | {
        "final_logit_softcapping": file.about_model("final_logit_softcapping") or None,
        "layer_types": ["sliding_attention" if windowed and slide else "full_attention" for slide in slides],
        "rope_parameters": {"full_attention": options["rope_parameters"], "sliding_attention": near},
    }


def read_config(file: GgufFile) -> Any:
    check_base(file)
    mapping = GGUF_CONFIG_MAPPING[file.architecture]
    options = {name: value for key, name in mapping.items() if name and (value := file.about_model(key)) is not None}
    needed = ("context_length", "block_count", "embedding_length", "feed_forward_length", "attention.head_count")
    for key in (*needed, "attention.layer_norm_rms_epsilon"):
        if not isinstance(file.about_model(key), int | float):
            raise StartupError(f"{file.path.name} has no single number for {file.architecture}.{key}. {INSTEAD}")
    head_dim = file.about_model("attention.key_length", options["hidden_size"] // options["num_attention_heads"])
    if file.about_model("rope.dimension_count", head_dim) != head_dim:
        raise StartupError(f"{file.path.name} rotates only a part of each head. {INSTEAD}")
    options.pop("rope_theta", None)
    options.setdefault("num_key_value_heads", options["num_attention_heads"])
    options |= {
        "head_dim": head_dim,
        "rope_parameters": _rope(file),
        "vocab_size": file.shape_of(EMBEDDING)[0],
        "tie_word_embeddings": HEAD not in file.tensors,
        "eos_token_id": end_ids(file) or None,
        "bos_token_id": file.metadata.get("tokenizer.ggml.bos_token_id"),
        "pad_token_id": None,
    }
    if file.architecture in _GEMMA_27B_LAYERS:
        options |= _gemma_options(file, options)
    elif file.architecture != "qwen2":  # which always has them
        options["attention_bias"] = "blk.0.attn_q.bias" in file.tensors
    if file.architecture == "llama":
        options["mlp_bias"] = "blk.0.ffn_up.bias" in file.tensors
    config = AutoConfig.for_model(FAMILIES[file.architecture].model_types[0], **options)
    if ROPE_DIVISORS in file.tensors:
        _set_llama3_rope(file, config)
    return config
