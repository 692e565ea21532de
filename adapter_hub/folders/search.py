"""Finds the adapter, or a training run's checkpoints, in a folder."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, Literal

from adapter_hub.core.files import decode_text, parse_json
from adapter_hub.errors import AdapterRefused
from adapter_hub.folders.tensor_file import open_buffer, read_header

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PICKLED_WEIGHTS = "adapter_model.bin"
MLX_WEIGHTS = "adapters.safetensors"
TRAINER_STATE = "trainer_state.json"
FORMAT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "decision_config.json",
)
NAMED_TEMPLATES = "additional_chat_templates"
WANTED_FILES = (CONFIG, WEIGHTS, PICKLED_WEIGHTS, MLX_WEIGHTS, TRAINER_STATE, *FORMAT_FILES)

MAX_TEXT_BYTES = 128 << 20
_DEPTH = 4
_MAX_FOLDERS = 5000

Checkpoints = Literal["last", "best", "all"]


@dataclass(frozen=True)
class Candidate:
    folder: Path
    step: int | None = None
    run: Path | None = None  # trainers often save the tokenizer here alone


def is_format_file(name: str) -> bool:
    """`name` is relative to the adapter's folder, with forward slashes."""
    return name in FORMAT_FILES or bool(re.fullmatch(rf"{NAMED_TEMPLATES}/[^/]+\.jinja", name))


def is_wanted(path: PurePath) -> bool:
    """Whether the content of a file anywhere in a source may be needed."""
    return path.name in WANTED_FILES or is_format_file(f"{path.parent.name}/{path.name}")


def format_files_in(folder: Path) -> dict[str, Path]:
    paths = [folder / name for name in FORMAT_FILES] + sorted((folder / NAMED_TEMPLATES).glob("[!.]*.jinja"))
    return {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise AdapterRefused(f"{path.name} is over the limit of {MAX_TEXT_BYTES >> 20} MiB for a text file.")
    refuse_lfs_pointer(path)
    try:
        return decode_text(path.read_bytes())
    except UnicodeDecodeError as error:
        raise AdapterRefused(f"{path.name} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = parse_json(read_text(path))
    except ValueError as error:
        raise AdapterRefused(f"{path.name} is not valid JSON: {error}. Mend it, or copy it again.") from error
    if not isinstance(value, dict):
        raise AdapterRefused(f"{path.name} must hold one JSON object.")
    return value


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise AdapterRefused(f"{path.name} is a Git LFS pointer, not the file itself. Run: git lfs pull")


def weights_in(folder: Path) -> Path:
    for name in (WEIGHTS, PICKLED_WEIGHTS, MLX_WEIGHTS):
        if (folder / name).is_file():
            refuse_lfs_pointer(folder / name)
            return folder / name
    raise AdapterRefused(_explain_absence(folder) or f"{folder.name} has {CONFIG}, but no {WEIGHTS} beside it.")


def _explain_absence(folder: Path) -> str | None:
    names = " ".join(sorted(os.listdir(folder)))
    signs = {
        r"\.gguf\b": "a GGUF file. Register the PEFT folder that it was converted from.",
        r"adapter_model-\d+|\.distcp|zero_pp_rank|mp_rank_|pytorch_model_fsdp|global_step\d": (
            "a sharded save from DeepSpeed or FSDP. Gather the weights, and save them with save_pretrained."
        ),
        r"adapter_model\.|adapters\.safetensors": f"adapter weights without their {CONFIG}. Copy that beside them.",
        r"\bmodel(-\d+-of-\d+)?\.safetensors|pytorch_model.*\.bin": (
            "full or merged model weights. Serve those with --base, or save the adapter without merging it."
        ),
    }
    return next((f"{folder.name} holds {what}" for sign, what in signs.items() if re.search(sign, names)), None)


def _adapter_folders(root: Path) -> list[Path]:
    found, level = [], [root]
    for _ in range(_DEPTH + 1):
        found += [folder for folder in level if (folder / CONFIG).is_file()]
        below: list[Path] = []
        for folder in level:
            with suppress(PermissionError):
                below += [p for p in sorted(folder.iterdir()) if not p.name.startswith((".", "__")) and p.is_dir()]
        level = below[:_MAX_FOLDERS]
    return found


def _trainer_state(folder: Path) -> dict[str, Any]:
    with suppress(AdapterRefused, OSError):
        if (folder / TRAINER_STATE).is_file():
            return read_json(folder / TRAINER_STATE)
    return {}


def step_of(folder: Path) -> int | None:
    step = _trainer_state(folder).get("global_step")
    if type(step) is int and 0 <= step < 2**53:
        return step
    named = re.fullmatch(r"(?:checkpoint|ckpt|step)[-_](\d{1,15})", folder.name)
    return int(named[1]) if named else None


def _why_unfinished(folder: Path, expect_state: bool) -> str | None:
    try:
        read_json(folder / CONFIG)
        if (weights := weights_in(folder)).name != PICKLED_WEIGHTS:
            read_header(open_buffer(weights))
    except (AdapterRefused, OSError) as error:
        return str(error)
    # The trainer writes its state last.
    return f"it has no {TRAINER_STATE} yet." if expect_state and not _trainer_state(folder) else None


def checkpoints_of(run: Path) -> tuple[list[Candidate], list[str]]:
    """A run's finished checkpoints in order of step, and a warning for each unfinished one."""
    steps = {folder: step for folder in run.iterdir() if folder.is_dir() and (step := step_of(folder)) is not None}
    expect_state = any((folder / TRAINER_STATE).exists() for folder in steps)
    finished, warnings = [], []
    for folder in sorted(steps, key=lambda folder: (steps[folder], folder.name)):
        if reason := _why_unfinished(folder, expect_state and steps[folder] == max(steps.values())):
            warnings.append(f"Skipped {folder.name}, which looks half written: {reason}")
        else:
            finished.append(Candidate(folder, steps[folder], run))
    return finished, warnings


def _best(checkpoints: list[Candidate]) -> Candidate:
    state = _trainer_state(checkpoints[-1].run or Path()) or _trainer_state(checkpoints[-1].folder)
    named = re.search(r"(\d{1,15})[/\\]*$", str(state.get("best_model_checkpoint")))
    step = state.get("best_global_step") or (int(named[1]) if named else None)
    if step is None:
        history = state.get("log_history")
        entries = [entry for entry in history if isinstance(entry, dict)] if isinstance(history, list) else []
        losses = [
            (entry["eval_loss"], checkpoint.step)
            for entry in entries
            for checkpoint in checkpoints
            if entry.get("step") == checkpoint.step and isinstance(entry.get("eval_loss"), int | float)
        ]
        step = min((pair for pair in losses if pair[0] == pair[0]), default=(0, None))[1]
    if best := [checkpoint for checkpoint in checkpoints if checkpoint.step == step]:
        return best[0]
    what = "records no best checkpoint or eval_loss" if step is None else f"names step {step}, which is gone"
    raise AdapterRefused(f"{TRAINER_STATE} {what}. Add all checkpoints and compare them with: adapter-hub eval")


def find_adapters(root: Path, which: Checkpoints | None = None) -> tuple[list[Candidate], list[str]]:
    """Without `which`, a run's final save is taken if it has one, and its last checkpoint if not."""
    folders = _adapter_folders(root)
    if not folders:
        inside = [root, *(path for path in sorted(root.iterdir())[:100] if path.is_dir())]
        reason = next(filter(None, map(_explain_absence, inside)), None)
        raise AdapterRefused(reason or f"There is no {CONFIG} in {root.name} or below. Name the adapter's folder.")
    runs = {f if f == root or step_of(f) is None or _has_checkpoints(f) else f.parent for f in folders}
    if root in runs:
        runs = {root}
    runs = {run for run in runs if runs.isdisjoint(run.parents)}
    if len(runs) > 1:
        names = ", ".join(sorted(str(run.relative_to(root)) for run in runs)[:20])
        raise AdapterRefused(f"There are several adapters here: {names}. Name one with `subfolder`.")
    (run,) = runs
    final = [Candidate(run, step_of(run))] if run in folders else []
    if final and which is None:
        return final, []
    checkpoints, warnings = checkpoints_of(run)
    if not checkpoints:
        if not final:
            raise AdapterRefused(" ".join(["No checkpoint is complete.", *warnings]))
        return final, warnings
    if which == "all":
        return checkpoints + final, warnings
    return [_best(checkpoints) if which == "best" else checkpoints[-1]], warnings


def _has_checkpoints(folder: Path) -> bool:
    return any(path.is_dir() and step_of(path) is not None for path in folder.iterdir())
