"""Every kind of adapter that a packed runner serves, and how far a result is from PEFT's."""

import random

import torch

from adapter_hub.core.jobs import Job
from tests.support import tiny
from tests.support.engines import FolderAdapter, run_all

TABLES = ["embed_tokens", "lm_head"]
GROWN = tiny.VOCAB + 3
VARIANTS = {
    "plain": {},
    "rslora": {"r": 16, "lora_alpha": 16, "use_rslora": True},
    "patterns": {"rank_pattern": {"q_proj": 2, r"1\.mlp\.up_proj": 7}, "alpha_pattern": {"^model.layers.0.*": 3}},
    "odd_rank": {"r": 67, "strength": 0.03},
    "one_layer": {"layers_to_transform": [1], "target_modules": ["k_proj", "down_proj"]},
    "lora_bias": {"lora_bias": True},
    "dora": {"use_dora": True},
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head", "q_proj"]},
    "dora_tables": {"target_modules": [*TABLES, "v_proj"], "use_dora": True},
    "tied_lora": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "own_embedding": {"modules_to_save": ["embed_tokens"]},
    "own_head": {"modules_to_save": ["lm_head"]},
    "tied_copies": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "added_tokens": {"modules_to_save": TABLES, "resize": GROWN},
    "added_half_trained": {"modules_to_save": ["embed_tokens"], "resize": GROWN},
    "resized_only": {"resize": GROWN},
    "shrunk": {"modules_to_save": TABLES, "resize": 410},
    "rows": {"trainable_token_indices": [21, 30]},
    "added_rows": {"trainable_token_indices": [GROWN - 1, 21], "resize": GROWN},
}


def prompt_of(length, seed=0, vocab=400):
    return random.Random(seed).choices(range(20, vocab), k=length)


def job_for(folder, prompt, tokens=6):
    return Job(prompt, tokens, folder and FolderAdapter(folder), top_logprobs=1, score_from=1)


def largest_error(model, job, result):
    assert result.ends[0].error is None
    wanted = torch.tensor(tiny.chosen_logprobs(model, job.prompt + result.ids))
    return (torch.tensor(result.logprobs) - wanted).abs().max().item()


def errors_of_every_variant(engine, base, folders):
    """All in one batch, beside the base."""
    folders, info = folders | {"base": None}, engine.info
    sizes = {name: VARIANTS.get(name, {}).get("resize") for name in folders}
    tokens = 2 if "interpreted" in info.runner else 6
    jobs = {name: job_for(f, [*prompt_of(9), 21, 30, (sizes[name] or 400) - 1], tokens) for name, f in folders.items()}
    results = dict(zip(jobs, run_all(engine, list(jobs.values())), strict=True))
    return {
        name: largest_error(
            tiny.reference(base, folder, info.quant, sizes[name], info.device), jobs[name], results[name]
        )
        for name, folder in folders.items()
    }
