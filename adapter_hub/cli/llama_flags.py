"""llama-server's flags on `serve`, so that a start script changes only the command's name."""

import dataclasses
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from adapter_hub.settings import Settings

_LLAMA_DEFAULTS = {"port": 8080, "unknown_model": "default", "llama_server_replies": True}


def _flag(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="As llama-server spells them", **more)


Model = Annotated[
    str | None, _flag("--base, with llama-server's port 8080, its replies, and any name as `model`.", "--model", "-m")
]
Repository = Annotated[str | None, _flag("The same, for owner/name[:quantization].", "--hf-repo", "-hf")]
File = Annotated[str | None, _flag("A file in that repository.", "--hf-file", "-hff")]
Loras = Annotated[list[str] | None, _flag("Register it by its file's name. Their sum is the default model.", "--lora")]
Unapplied = Annotated[bool, _flag("The base stays the default model.", "--lora-init-without-apply")]
Context = Annotated[int | None, _flag("--max-seq. 0 leaves the default.", "--ctx-size", "-c", min=0)]
Aliases = Annotated[list[str] | None, _flag("Another name for the default model.", "--alias", "-a")]


def _listed(values: list[str] | None) -> list[str]:
    """llama-server takes commas as well as repeats."""
    parts = (part for value in values or [] for part in ([value] if Path(value).exists() else value.split(",")))
    return [part.strip() for part in parts if part.strip()]


def _named(paths: list[str], taken: set[str]) -> list[tuple[str, str]]:
    named = []
    for path in paths:
        plain = re.sub(r"[^A-Za-z0-9._+-]+|\.\.+", "-", re.sub(r"(?i)\.gguf$", "", Path(path).absolute().name))
        name = stem = plain.lstrip("._+-")[:180] or "lora"
        while name.lower() in taken:
            name = f"{stem}-{len(taken)}" if name == stem else f"{name}+"
        taken.add(name.lower())
        named.append((name, path))
    return named


def with_llama_flags(settings: Settings, context: typer.Context) -> Settings:
    """Whatever is also given under the hub's own name wins over what these only imply."""
    flags = context.params

    def is_given(name: str) -> bool:
        return getattr(context.get_parameter_source(name), "name", "DEFAULT") != "DEFAULT"

    if flags["hf_file"] and not flags["hf_repo"]:
        raise typer.BadParameter("--hf-file needs --hf-repo.")
    repo, _, tag = (flags["hf_repo"] or "").partition(":")
    bases = [name for name in (flags["model"], repo and f"{repo}:{flags['hf_file'] or tag or 'latest'}") if name]
    if len(bases) + bool(settings.bases) != 1:
        raise typer.BadParameter("Give the base once: as --base, or as llama-server's -m or -hf.")
    if flags["ctx_size"] and settings.max_seq not in (None, flags["ctx_size"]):
        raise typer.BadParameter("-c and --max-seq are the same option. Give one.")
    aliases = _listed(flags["alias"])
    taken = {name.lower() for name in ("base", *aliases, *dict(settings.adapters))}
    loras = _named(_listed(flags["lora"]), taken)
    implied: dict[str, Any] = dict(_LLAMA_DEFAULTS) if bases else {}
    if loras and not flags["lora_init_without_apply"]:
        implied["default_model"] = "+".join(dict(loras))[:200]
        if len(loras) > 1 and not is_given("default_model"):  # llama-server applies them all at once
            implied["default_blend"] = tuple(dict(loras))
    return dataclasses.replace(
        settings,
        **{name: value for name, value in implied.items() if not is_given(name)},
        bases=tuple(bases) or settings.bases,
        adapters=(*loras, *settings.adapters),
        aliases=tuple(aliases),
        max_seq=flags["ctx_size"] or settings.max_seq,
    )
