"""What each trainer records of the precision, the prompt and changes to the base."""

import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from adapter_hub.core.models import ModelSettings
from adapter_hub.errors import AdapterRefused, BadRequest
from adapter_hub.folders.files import CONFIG, EXPORT_RECORD, read_json, read_text
from adapter_hub.folders.inventory import Inventory
from adapter_hub.folders.precision import NF4, UNQUANTIZED, precision_in_config, precision_in_name
from adapter_hub.settings import MIB

Json = dict[str, Any]
_MAX_YAML = 64 << 10
_MAX_ALIASES = 16
_NOT_APPLIED = "Whatever it records of the training is not applied."
_COMPARE = "Compare the hub's prompt (/apply-template) with training's, and if they differ, set chat_template."


@dataclass
class Training:
    precision: str | None = None
    precision_from: str | None = None
    settings: Json = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def note_precision(self, precision: str | None, origin: str) -> None:
        if precision and not self.precision:
            self.precision, self.precision_from = precision, origin

    def note_settings(self, settings: Json) -> None:
        self.settings = {name: value for name, value in settings.items() if value is not None} | self.settings

    def note_base_changes(self, record: Json, origin: str, *options: str) -> None:
        self.warnings += [
            f"{origin} has {option}={reprlib.repr(record[option])}, which altered the base for training. "
            "The answers are only training's if --base is a copy that was saved with the same change."
            for option in options
            if record.get(option)
        ]

    def note_own_prompt(self, trainer: str, record: Json, *options: str) -> None:
        chosen = ", ".join(f"{key}={reprlib.repr(record[key])}" for key in options if record.get(key) is not None)
        detail = f" ({chosen})" if chosen else ""
        self.warnings.append(f"{trainer} built its prompts in a way that it may not have saved{detail}. {_COMPARE}")


def _mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _parse_yaml(text: str, origin: str) -> Json:
    try:
        # Merged aliases can grow exponentially, and the parser is slow.
        if len(text) > _MAX_YAML or sum(isinstance(t, yaml.AliasToken) for t in yaml.scan(text)) > _MAX_ALIASES:
            raise ValueError
        return _mapping(yaml.safe_load(text))
    except Exception as error:  # a wrong value for a tag raises whatever its type does
        raise AdapterRefused(f"{origin} is not valid YAML, or is too large.") from error


def _in_bits(bits: Any, method: Any, four_bit_type: Any) -> str:
    if not bits:
        return UNQUANTIZED
    if method in ("bnb", "bitsandbytes", None):
        return "int8" if bits != 4 else "fp4" if four_bit_type == "fp4" else NF4
    return method[:40] if isinstance(method, str) else "quantized"


def _read_export(path: Path, training: Training, _: Inventory) -> None:
    record = read_json(path, MIB)
    training.note_settings(_mapping(record.get("settings")))
    if isinstance(precision := record.get("trained_precision"), str):
        typed = precision.strip(" .").lower()[:40]  # users write this one by hand too
        is_float = re.fullmatch(r"none|(bf|fp|b?float)(16|32)", typed)
        training.note_precision(UNQUANTIZED if is_float else typed, path.name)


def _read_swift(path: Path, training: Training, _: Inventory) -> None:
    if "template_backend" not in (args := read_json(path, MIB)):
        raise AdapterRefused(f"{path.name} is not ms-swift's.")
    precision = _in_bits(args.get("quant_bits"), args.get("quant_method"), args.get("bnb_4bit_quant_type"))
    training.note_precision(precision, path.name)
    # `swift infer` takes these two from the checkpoint.
    training.note_settings({"system": args.get("system"), "prefill": args.get("response_prefix") or None})
    training.note_base_changes(args, path.name, "rope_scaling")
    if args["template_backend"] != "jinja" or args.get("use_chat_template") is False:
        training.note_own_prompt("ms-swift", args, "template", "use_chat_template", "agent_template")


def _read_llama_factory(path: Path, training: Training, _: Inventory) -> None:
    if "finetuning_type" not in (args := _parse_yaml(read_text(path, MIB), path.name)):
        raise AdapterRefused(f"{path.name} is not LLaMA-Factory's.")
    precision = _in_bits(args.get("quantization_bit"), args.get("quantization_method"), args.get("quantization_type"))
    training.note_precision(precision, path.name)
    training.note_settings({"system": args.get("default_system")})
    earlier = args.get("adapter_name_or_path")  # it merges all of them but one that it goes on training
    merged = ("adapter_name_or_path",) if args.get("create_new_adapter") or "," in reprlib.repr(earlier) else ()
    training.note_base_changes(args, path.name, "rope_scaling", *merged)
    training.note_own_prompt("LLaMA-Factory", args, "template", "enable_thinking", "tool_format")


def _read_torchtune(path: Path, training: Training, _: Inventory) -> None:
    config = _parse_yaml(read_text(path, MIB), path.name)
    model, tokenizer = _mapping(config.get("model")), _mapping(config.get("tokenizer"))
    if isinstance(builder := model.get("_component_"), str):
        training.note_precision(NF4 if "qlora" in builder or model.get("quantize_base") else UNQUANTIZED, path.name)
    if tokenizer.get("prompt_template"):
        training.note_own_prompt("torchtune", tokenizer, "prompt_template")


def _read_model_card(path: Path, training: Training, _: Inventory) -> None:
    card = read_text(path, MIB).replace("\r\n", "\n")
    # Older releases of PEFT list the bitsandbytes settings.
    listed = dict(re.findall(r"^- (load_in_[48]bit|bnb_4bit_quant_type): (True|nf4)$", card, re.M))
    training.note_precision(precision_in_config(listed), path.name)
    if not (rest := card.partition("<summary>See axolotl config</summary>")[2]):
        return
    config = _parse_yaml(rest.partition("```yaml")[2].partition("\n```")[0], f"axolotl's config in {path.name}")
    bits = 4 if config.get("load_in_4bit") else 8 if config.get("load_in_8bit") else None
    four_bit_type = _mapping(config.get("bnb_config_kwargs")).get("bnb_4bit_quant_type")
    training.note_precision(_in_bits(bits, "bnb", four_bit_type), path.name)
    changes = ("rope_scaling", "overrides_of_model_config", "fix_untrained_tokens", "relora", "relora_steps")
    training.note_base_changes(config, f"axolotl's config in {path.name}", *changes)
    datasets = config["datasets"] if isinstance(config.get("datasets"), list) else []
    kinds = [_mapping(dataset).get("type") for dataset in datasets]
    uses_template = not kinds or any(isinstance(kind, str) and kind.startswith("chat_template") for kind in kinds)
    if not uses_template or config.get("chat_template_kwargs"):
        training.note_own_prompt(
            "axolotl", config | {"type": kinds[0] if kinds else None}, "type", "chat_template_kwargs"
        )


def _read_base_config(path: Path, training: Training, inventory: Inventory) -> None:
    config = read_json(path, MIB)
    training.note_precision(precision_in_config(config.get("quantization_config")), path.name)
    names = _mapping(config.get("id2label"))
    labels = [names.get(str(index)) for index in range(len(names))]
    if not all(label == f"LABEL_{index}" for index, label in enumerate(labels)):
        training.note_settings({"labels": [str(label) for label in labels]})
    training.note_settings({"problem_type": config.get("problem_type")})
    if inventory.has("fsdp_config.json"):  # verl saves the model's own config; others copy the one on disk
        training.note_precision(UNQUANTIZED, path.name)


_READERS: dict[str, Callable[[Path, Training, Inventory], None]] = {
    EXPORT_RECORD: _read_export,
    "config.json": _read_base_config,
    "args.json": _read_swift,
    "training_args.yaml": _read_llama_factory,
    "torchtune_config.yaml": _read_torchtune,
    "README.md": _read_model_card,
}


def read_training(config: Json, trained_on: str | None, inventory: Inventory) -> Training:
    """`config` is adapter_config.json as the trainer wrote it. The surest record of the precision comes first."""
    training = Training()
    training.note_precision(precision_in_name(trained_on), "its base's name")
    if type(bits := _mapping(config.get("base_quantization_config")).get("bits")) is int:  # Unsloth on MLX
        training.note_precision(f"{bits}bit", CONFIG)
    for name, read in _READERS.items():
        for path in (path for path in inventory.records if path.name == name):
            try:
                read(path, training, inventory)
            except PermissionError:
                training.warnings.append(f"{name} may not be read. {_NOT_APPLIED}")
            except AdapterRefused as error:
                if name == EXPORT_RECORD:
                    raise
                training.warnings.append(f"{error.message} {_NOT_APPLIED}")
    if inventory.has("trainer_log.jsonl") and all(path.name != "training_args.yaml" for path in inventory.records):
        training.note_own_prompt("LLaMA-Factory", {})
    try:
        ModelSettings().changed(training.settings)
    except BadRequest as error:
        raise AdapterRefused(f"The settings saved with this adapter cannot be used. {error.message}") from error
    training.warnings = list(dict.fromkeys(training.warnings))  # a checkpoint repeats its run's records
    return training
