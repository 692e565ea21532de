"""A stored adapter, back as a folder that PEFT loads on this base."""

import json
from pathlib import Path

from adapter_hub.core.adapters import BaseInfo, module_stem
from adapter_hub.folders.manifest import read_manifest, split_key
from adapter_hub.folders.search import CONFIG, WEIGHTS
from adapter_hub.folders.tensor_file import bits_of, read_header, write_tensors

_SUFFIXES = {
    "a": "lora_A.weight",
    "b": "lora_B.weight",
    "bias": "lora_B.bias",
    "magnitude": "lora_magnitude_vector",
    "rows": "token_adapter.trainable_tokens_delta",
}
_EMBEDDING_SUFFIXES = _SUFFIXES | {"a": "lora_embedding_A", "b": "lora_embedding_B"}


def _plain_key(key: str, base: BaseInfo) -> str:
    path, role = split_key(key)
    stem = module_stem(path)
    suffixes = _EMBEDDING_SUFFIXES if stem == base.embedding else _SUFFIXES
    suffix = suffixes.get(role or "", key[len(path) + 1 :])
    if role == "own_table" and suffix != "modules_to_save.weight":
        suffix = "weight"
    return f"base_model.model.{base.modules[stem].path}.{suffix}"


def export(files: dict[str, bytes], base: BaseInfo | None, target: Path) -> None:
    """Files stay byte for byte as they were stored, unless PEFT would skip some of their tensors."""
    for name, content in files.items():
        (target / name).parent.mkdir(exist_ok=True)
        (target / name).write_bytes(content)
    if base is None:
        return
    config, buffer = json.loads(files[CONFIG]), files[WEIGHTS]
    refs = read_header(buffer)
    keys = {_plain_key(ref.key, base): ref for ref in refs}
    if any(key != ref.key for key, ref in keys.items()):
        write_tensors(target / WEIGHTS, [(key, ref.dtype, bits_of(buffer, ref)) for key, ref in keys.items()])

    loras = {base.modules[stem].path: m for stem, m in read_manifest(config, buffer).modules.items() if m.rank}
    targets = config.get("target_modules") or []
    mended: dict[str, object] = {
        option: True
        for option, role in (("use_dora", "magnitude"), ("lora_bias", "bias"))
        if not config.get(option) and any(role in module.tensors for module in loras.values())
    }
    if isinstance(targets, list) and not all(f".{path}".endswith(tuple(f".{t}" for t in targets)) for path in loras):
        mended |= {"target_modules": sorted(loras), "layers_to_transform": None, "layers_pattern": None}
    if mended:
        (target / CONFIG).write_text(json.dumps(config | mended, indent=2))
