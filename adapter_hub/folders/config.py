"""adapter_config.json: the options that we apply, those that we refuse, and those that do not matter."""

import math
from typing import Annotated, Any

import msgspec
import regex

from adapter_hub.errors import AdapterRefused

Rank = Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]
Alpha = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]
TokenIds = list[Annotated[int, msgspec.Meta(ge=0, lt=1 << 20)]]

_MERGE = "Merge it into its base with PEFT, and serve the result as --base."
_REFUSED = {
    "alora_invocation_tokens": "aLoRA",
    "use_qalora": "QALoRA",
    "layer_replication": "layer_replication",
    "target_parameters": "target_parameters (LoRA on raw parameters, such as fused experts)",
    "use_bdlora": "BD-LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "megatron_config": "Megatron's parallel layers",
    "loftq_config": "LoftQ",
}
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
_ALTERING_INITS = {"pissa": "PiSSA", "olora": "OLoRA", "corda": "CorDA", "loftq": "LoftQ", "lora_ga": "LoRA-GA"}
_HARMLESS = {
    *("auto_mapping", "peft_version", "revision", "inference_mode", "lora_dropout", "fan_in_fan_out"),
    *("exclude_modules", "layers_pattern", "megatron_core", "qalora_group_size", "runtime_config"),
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "velora_config", "unsloth_fixed"),
}
_PATTERN_SECONDS = 0.25


class LoraConfig(msgspec.Struct):
    r: Rank
    lora_alpha: Alpha
    peft_type: str = "LORA"
    task_type: str = "CAUSAL_LM"
    base_model_name_or_path: str | None = None
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    bias: str = "none"
    init_lora_weights: bool | str = True
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, Alpha] = {}
    target_modules: list[str] | str = []
    layers_to_transform: list[int] | int | None = None
    modules_to_save: list[str] = []
    trainable_token_indices: TokenIds | dict[str, TokenIds] = []
    ensure_weight_tying: bool = False

    def rank_and_scale(self, paths: tuple[str, ...]) -> tuple[int, float]:
        """`paths` are the spellings of one module's path."""
        rank = _first_match(self.rank_pattern, paths, self.r)
        alpha = _first_match(self.alpha_pattern, paths, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _first_match(patterns: dict[str, Any], paths: tuple[str, ...], default: Any) -> Any:
    for pattern, value in patterns.items():
        try:
            if regex.fullmatch(r"[\w.]+", pattern) and not any(pattern.rpartition(".")[2] in p for p in paths):
                continue  # a plain name that cannot match; some configs list one for every module
            if regex.search(r"\{\s*\d", pattern) and (len(pattern) > 500 or _repeats(pattern) > 10_000):
                raise regex.error("it repeats too often")
            if any(regex.match(rf"(.*\.)?({pattern})$", path, timeout=_PATTERN_SECONDS) for path in paths):
                return value
        except (regex.error, TimeoutError, RecursionError, OverflowError) as error:
            raise AdapterRefused(
                f"The pattern {pattern[:80]!r} in adapter_config.json cannot be used ({error}). "
                "Write the module names out instead."
            ) from error
    return default


def _repeats(pattern: str) -> int:
    """Counted repeats are unrolled when a pattern is compiled, before any timeout applies."""
    return math.prod(max(1, int(count)) for count in regex.findall(r"\{\s*(\d+)", pattern))


def parse_config(raw: dict[str, Any]) -> LoraConfig:
    if (kind := raw.get("peft_type") or "LORA") != "LORA":
        raise AdapterRefused(f"peft_type is {kind!r}, and only 'LORA' can share a base. {_MERGE}")
    try:
        config = msgspec.convert({key: value for key, value in raw.items() if value is not None}, LoraConfig)
    except msgspec.ValidationError as error:
        raise AdapterRefused(f"adapter_config.json is not valid: {error}. Mend that field.") from error
    if config.task_type != "CAUSAL_LM":
        raise AdapterRefused(f"This adapter's task_type is {config.task_type}. Only CAUSAL_LM can be served.")
    for key, feature in _REFUSED.items():
        if raw.get(key):
            raise AdapterRefused(f"This adapter uses {feature}, which plain LoRA would get wrong. {_MERGE}")
    if config.bias != "none":
        raise AdapterRefused(f"This adapter has bias={config.bias!r}, so it trained the base's own biases. {_MERGE}")
    if (init := config.init_lora_weights) not in _PLAIN_INITS:
        name = next((name for key, name in _ALTERING_INITS.items() if str(init).lower().startswith(key)), init)
        raise AdapterRefused(
            f"This adapter was initialised with {name} (init_lora_weights={init!r}), so it may only fit an altered "
            f"base. Convert it with save_pretrained(..., path_initial_model_for_weight_conversion=...). Or: {_MERGE}"
        )
    return config


def unknown_options(raw: dict[str, Any]) -> list[str]:
    known = {*LoraConfig.__struct_fields__, *_HARMLESS}
    return [key for key, value in raw.items() if value and key not in known]
