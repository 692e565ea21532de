"""Tiny random models with a real tokenizer, PEFT adapters for them, and PEFT's own log-probabilities."""

import importlib.util
import json
import warnings
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from adapter_hub.model.loading.loader import LoadPlan, load_with_transformers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 448  # a little over the tokenizer's size, as with Qwen
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
HARMONY = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": None,
    "eos_token_id": 0,
    "pad_token_id": None,
    "initializer_range": 0.1,
}
_WINDOW_THEN_FULL = {"head_dim": 16, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_DELTA_NET = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
ARCHITECTURES = {
    "llama": {
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, **_LLAMA3},
    },
    "mistral": {"model_type": "mistral", "sliding_window": None, "head_dim": 64, "num_key_value_heads": 1},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True, "rope_parameters": _YARN},
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    "wide": {"model_type": "qwen3", "head_dim": 32, "hidden_size": 128},
    "ragged": {"model_type": "qwen3", "head_dim": 32, "intermediate_size": 208},  # not whole blocks of 64
    "windowed": {"model_type": "mistral", "sliding_window": 8},
    "gemma2": {"model_type": "gemma2", "head_dim": 16, "sliding_window": 8},
    "phi": {"model_type": "phi"},
    "phi3": {"model_type": "phi3"},
    "gpt2": {"model_type": "gpt2"},
    "gpt_oss": {
        "model_type": "gpt_oss",
        "head_dim": 16,
        "sliding_window": 8,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
    "qwen3_5": {"model_type": "qwen3_5_text", **_DELTA_NET},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 64, **_DELTA_NET, **_EXPERTS},
    "qwen3_moe": {"model_type": "qwen3_moe", **_EXPERTS},
    "lfm2": {"model_type": "lfm2", "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "granite": {"model_type": "granite", "logits_scaling": 0.5, "embedding_multiplier": 3.0},
    "gemma3": {"model_type": "gemma3_text", **_WINDOW_THEN_FULL},
    "gemma4": {
        **_WINDOW_THEN_FULL,
        "model_type": "gemma4_text",
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": VOCAB,
        "hidden_size_per_layer_input": 64,
        "final_logit_softcapping": 3.0,
    },
    "granite_hybrid": {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 128,
        "mamba_n_heads": 8,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
    },
    "nemotron_h": {
        "model_type": "nemotron_h",
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", "attention", "mlp"],
        "head_dim": 16,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 16,
    },
    "bitnet": {"model_type": "bitnet"},
}
ARCHITECTURES["gemma3n"] = {
    **{name: value for name, value in ARCHITECTURES["gemma4"].items() if name != "global_head_dim"},
    "model_type": "gemma3n_text",
    "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
    "initializer_range": 0.05,
}
ARCHITECTURES["gemma4_moe"] = ARCHITECTURES["gemma4"] | {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
}


def template(name):
    """A real model's template, from TRL's copy."""
    return (Path(importlib.util.find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def make_tokenizer(chat_template=CHATML, words=""):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=384,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|python_tag|>", *HARMONY],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = (
        "the assistant and the user and the system talk about functions, tools, names, arguments, cricket, pitches, "
        "bowlers, weather, cities, questions, options and evidence; hello world, within these quick brown foxes jump "
    )
    tokenizer.train_from_iterator([text, words], trainer)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>", chat_template=chat_template)


def make_base(folder, architecture, chat_template=CHATML):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**_SIZES | ARCHITECTURES[architecture]))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # fresh biases and norms would hide a runner that skips them
            parameter.data += torch.randn_like(parameter) * 0.2
    if architecture == "bitnet":
        for name, parameter in model.named_parameters():
            if name.endswith("proj.weight"):
                parameter.data = (parameter / 0.1).round().clamp(-1, 1) * 0.1
        quantization = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"}
        model.config.quantization_config = quantization
    model.save_pretrained(folder)
    make_tokenizer(chat_template).save_pretrained(folder)
    return str(folder)


def make_adapter(base, folder, seed=1, resize=None, tokenizer=None, strength=0.1, **options):
    """Everything trainable is moved, since a fresh adapter equals the base."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if resize:
        model.resize_token_embeddings(resize, mean_resizing=False)
    config = LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8, "target_modules": PROJECTIONS} | options)
    with warnings.catch_warnings(action="ignore"):
        adapted = get_peft_model(model, config)
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.data += torch.randn_like(parameter) * strength
        adapted.save_pretrained(folder)
    if tokenizer:
        tokenizer.save_pretrained(folder)
    return Path(folder)


def reference(base, adapter=None, quant="none", resize=None, device="cpu", dtype=torch.float32):
    model = load_with_transformers(LoadPlan(base, "transformers", torch.device(device), dtype, quant), quant == "nf4")
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    if resize:
        model.resize_token_embeddings(resize, mean_resizing=False)
    return with_adapter(model, adapter)


def with_adapter(model, adapter):
    with warnings.catch_warnings(action="ignore"):
        return (PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


@torch.no_grad()
def logprobs(model, ids):
    """[positions, vocab]"""
    return model(input_ids=torch.tensor([ids], device=model.device)).logits[0].float().log_softmax(-1).cpu()


def chosen_logprobs(model, ids):
    """Of each token after the first."""
    return logprobs(model, ids)[:-1].gather(1, torch.tensor(ids[1:])[:, None])[:, 0].tolist()


def edit_config(folder, **changes):
    path = Path(folder, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    path = Path(folder, "adapter_model.safetensors")
    save_file({key: tensor.clone().contiguous() for key, tensor in change(load_file(path)).items()}, path)
