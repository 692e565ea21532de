"""Says what a source holds when it holds no adapter that we can read."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from adapter_hub.folders.files import CONFIG

_FOLDERS_SEARCHED = 200
_SIGNS = {
    r"\.gguf$": "a GGUF file. Add that file by itself.",
    r"^model_world_size_\d+_rank": (
        "FSDP shards from verl. Run `python -m verl.model_merger merge` on them, and add the lora_adapter "
        "folder that it writes."
    ),
    r"adapter_model-\d+|\.distcp|zero_pp_rank|mp_rank_|pytorch_model_fsdp|global_step\d": (
        "a sharded save from DeepSpeed or FSDP. Gather the weights, and save them with save_pretrained."
    ),
    r"^adapter_model\.(safetensors|bin)$|^(\d+_)?adapters\.safetensors$": (
        f"adapter weights without their {CONFIG}. Add the folder that holds both."
    ),
    r"^adapter_model\.pt$": (
        "an adapter in torchtune's own format, with no PEFT copy. Serve torchtune's merged weights with --base."
    ),
    r"^model(-\d+-of-\d+)?\.safetensors$|^pytorch_model.*\.bin$": (
        "full or merged model weights. Serve those with --base, or save the adapter without merging it."
    ),
}


def explain_names(names: Iterable[str]) -> str | None:
    """What files of these names are, and what to do about it."""
    lines = "\n".join(names)
    return next((what for sign, what in _SIGNS.items() if re.search(sign, lines, re.I | re.M)), None)


def explain_absence(root: Path) -> str:
    below = (path for pattern in ("*/", "*/*/", "*/*/*/") for path in sorted(root.glob(pattern)))
    for folder in (root, *islice(below, _FOLDERS_SEARCHED)):
        with suppress(OSError):
            if what := explain_names(os.listdir(folder)):
                return f"{'This' if folder == root else folder.relative_to(root)} holds {what}"
    names = sorted(name for name in os.listdir(root) if not name.startswith("."))
    held = f"only {', '.join(names[:8])}{', ...' * (len(names) > 8)}" if names else "no files"
    packed = any(re.search(r"\.(zip|tar|tgz|gz|bz2|xz)$", name, re.I) for name in names)
    cure = "Add one archive at a time, by itself." if packed else "Add the folder that the trainer saved."
    return f"There is no {CONFIG} here or below: it holds {held}. {cure}"
