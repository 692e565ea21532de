"""What `--base` means. Imports nothing heavy, so that a typing mistake is reported at once."""

import difflib
import importlib.util
import os
import runpy
from pathlib import Path

from huggingface_hub import hf_hub_download

from adapter_hub.errors import StartupError
from adapter_hub.folders.gguf.names import is_gguf, is_gguf_file, is_repository, locate


def choose_loader(wanted: str) -> str:
    return wanted if wanted != "auto" else "unsloth" if importlib.util.find_spec("unsloth") else "transformers"


def _unsloth_repositories(quantized: bool) -> dict[str, str]:
    """Bare lower-case names to repositories, from Unsloth's table, read without running its patches."""
    spec = importlib.util.find_spec("unsloth")
    if spec is None or spec.origin is None:
        return {}
    tables = runpy.run_path(str(Path(spec.origin).parent / "models" / "mapper.py"))
    four_bit: dict[str, str] = tables["FLOAT_TO_INT_MAPPER"]
    spelled = {name.lower(): name for name in sorted(tables["INT_TO_FLOAT_MAPPER"], reverse=True)}
    repositories = {name.rpartition("/")[2]: repository for name, repository in spelled.items()}
    for name, repository in four_bit.items():
        if name != name.lower() or name.rpartition("/")[2] not in repositories:
            chosen = spelled.get(repository.lower(), repository) if quantized else name
            repositories[name.rpartition("/")[2].lower()] = chosen
    return repositories


def resolve_base(given: str, quant: str) -> str:
    folder = Path(given).expanduser()
    if folder.is_dir():
        return str(folder.resolve())
    if is_gguf_file(folder):
        return os.path.abspath(folder)  # a link keeps its name, by which a split model's other parts are found
    is_file_name = given.lower().endswith(".gguf")
    if is_repository(given) and not (is_file_name and os.path.isdir(folder.parts[0]) and ":" not in given):
        return given
    if is_file_name:
        raise StartupError(f"There is no file at {given}. For one on Hugging Face, give owner/name:{folder.name}")
    if folder.is_absolute() or given.startswith(".") or given.count("/") > 1:
        raise StartupError(f"There is no folder at {given}. --base takes a model folder, a hub id or a bare name.")
    if "/" in given:
        return given
    known = _unsloth_repositories(quant == "nf4")
    if not known:
        return f"unsloth/{given}" + ("-bnb-4bit" if quant == "nf4" and not given.endswith("4bit") else "")
    if given.lower() in known:
        return known[given.lower()]
    near = difflib.get_close_matches(given.lower(), known, n=3)
    hint = f" Did you mean {', '.join(near)}?" if near else ""
    raise StartupError(f"{given} is not a folder or a model name that Unsloth knows.{hint} A hub id is owner/name.")


def check_base_exists(name: str) -> None:
    folder = Path(name)
    if is_gguf(name):
        locate(name)
        return
    if folder.is_dir():
        if (folder / "adapter_config.json").exists():
            if any(folder.glob("model*.safetensors")):
                raise StartupError(
                    f"{name} holds an adapter beside a whole model, as torchtune saves, and transformers would apply "
                    "it on top. To serve the model, move adapter_config.json out of the folder."
                )
            raise StartupError(f"{name} is an adapter. Give its base as --base, and add: --adapter NAME={name}")
        if not (folder / "config.json").exists():
            if files := sorted(folder.glob("*.gguf")):
                raise StartupError(f"{name} is a folder of GGUF files. Name one, such as: --base {files[0]}")
            raise StartupError(f"{name} has no config.json. --base needs a folder saved by save_pretrained.")
        return
    try:
        hf_hub_download(name, "config.json")
    except Exception as error:
        from adapter_hub.folders.hugging_face import explain_failure  # `doctor` runs without its libraries

        raise StartupError(f"The base could not be fetched. {explain_failure(error, name)}") from error
