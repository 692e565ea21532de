"""What an entry was made from, in a form that changes when any of it does."""

from collections.abc import Callable
from functools import cache
from importlib import metadata
from pathlib import Path

import msgspec
from blake3 import blake3
from huggingface_hub import try_to_load_from_cache

FileStates = dict[str, tuple[int, int, int]]
_LIBRARIES = ("torch", "transformers", "tokenizers", "bitsandbytes", "unsloth", "unsloth_zoo")
_WEIGHTS = (".safetensors", ".bin", ".gguf")


def digest_of(*parts: object) -> str:
    return blake3(msgspec.json.encode(parts, order="sorted")).hexdigest(16)


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


@cache
def software() -> str:
    """The hub's own source, since a version number does not change with every edit, and the libraries' versions."""
    digest = blake3()
    for path in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest_of(digest.hexdigest(), [_version(library) for library in _LIBRARIES])


def _states(base: str, wanted: Callable[[Path], bool], also: Callable[[Path], list[Path]]) -> FileStates:
    """A file's change time moves with any write or rename, even one that puts its modification time back.

    A hub id's files are those downloaded so far, and their paths name the commit.
    """
    place = Path(base)
    if not place.exists():
        try:
            config = try_to_load_from_cache(base, "config.json")
        except ValueError:  # not a hub id either
            return {}
        if not isinstance(config, str):
            return {}
        place = Path(config).parent
    paths = [place] if place.is_file() else [*filter(wanted, place.iterdir()), *also(place)]
    found = {str(path): path.stat() for path in paths if path.is_file()}
    return {name: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in found.items()}


def _shards(folder: Path) -> list[Path]:
    """An index may name files of any kind, in any folder."""
    names: set[str] = set()
    for index in folder.glob("*.index.json"):
        try:
            names.update(map(str, msgspec.json.decode(index.read_bytes())["weight_map"].values()))
        except (ValueError, LookupError, TypeError, AttributeError):
            continue  # the loader will say so, if it needs that index
    return [folder / name for name in names]


def weight_files(base: str) -> FileStates:
    def wanted(path: Path) -> bool:
        is_config = path.name in ("config.json", "generation_config.json") or path.name.endswith(".index.json")
        return is_config or path.suffix in _WEIGHTS

    return _states(base, wanted, _shards)


def tokenizer_files(base: str) -> FileStates:
    return _states(
        base, lambda path: path.suffix not in _WEIGHTS, lambda folder: list(folder.glob("additional_chat_templates/*"))
    )


def only_downloaded(base: str, before: FileStates, after: FileStates) -> bool:
    """Whether what was read between the two looks is what is there now."""
    return before == after if Path(base).exists() else before.items() <= after.items()
