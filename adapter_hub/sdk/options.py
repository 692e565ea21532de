"""`serve`'s flags as keywords."""

import dataclasses
import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_type_hints

import msgspec

from adapter_hub.core.sizes import parse_size
from adapter_hub.errors import StartupError
from adapter_hub.settings import Settings, default_data_dir

_FIELD_OF_FLAG = {"adapter": "adapters", "alias": "aliases"}
_FOR_A_PORT = "host port api_key admin_key adapter_root cors_origin allow_host drain_seconds log_format".split()
_FOR_A_PORT += ["config", "otlp_endpoint", "engine_process"]
_NOT_FLAGS = "bases adapters aliases adapter_roots cors_origins allowed_hosts".split()
_LEAST = {"max_seq": 2, "max_queue": 2, "max_batch": 1, "step_tokens": 1, "max_adapters": 1}


def _adapters(given: Any) -> list[tuple[str, str]]:
    """A mapping, or the flag's own NAME=PATH."""
    if isinstance(given, Mapping):
        return [(name, os.fspath(path)) for name, path in given.items()]
    pairs = [str(pair).partition("=") for pair in ([given] if isinstance(given, str) else given)]
    if not all(name and path for name, _, path in pairs):
        raise ValueError('Give it as {"NAME": "PATH"}')
    return [(name, path) for name, _, path in pairs]


def _value(flag: str, given: Any, kind: Any) -> Any:
    if flag == "adapter":
        given = _adapters(given)
    elif flag == "alias" and isinstance(given, str):
        given = [given]
    elif flag.endswith(("_memory", "_size")) or flag in ("max_body", "max_upload"):
        given = parse_size(given)
    elif flag == "dtype":
        given = str(given).removeprefix("torch.")
    elif flag == "device":
        given = str(given)
    value = msgspec.convert(given, kind, strict=False, dec_hook=lambda _, path: Path(path).expanduser().absolute())
    least = _LEAST.get(flag, 0)
    if isinstance(value, int | float) and value < least:
        raise ValueError(f"The least is {least}")
    return value


def settings_from(base: str | os.PathLike[str], options: Mapping[str, Any]) -> Settings:
    """A value may also be text, as on the command line. None is the default."""
    kinds = get_type_hints(Settings)
    chosen: dict[str, Any] = {}
    fields = [field.name for field in dataclasses.fields(Settings)]
    flags = [name for name in (*_FIELD_OF_FLAG, *fields) if name not in (*_NOT_FLAGS, *_FOR_A_PORT)]
    data_dir = options.get("data_dir") or os.environ.get("ADAPTER_HUB_DATA_DIR") or default_data_dir()
    for flag, given in {**options, "data_dir": os.fspath(data_dir)}.items():
        if flag in _FOR_A_PORT:
            raise StartupError(f"{flag} is for a server, and this hub opens no port. Run `adapter-hub serve` for one.")
        if flag not in flags:
            near = difflib.get_close_matches(flag, flags, n=1)
            cure = f"Did you mean {near[0]}?" if near else "The options are the flags of `adapter-hub serve`."
            raise StartupError(f"{flag} is not an option. {cure}")
        field = _FIELD_OF_FLAG.get(flag, flag)
        try:
            if given is not None:
                chosen[field] = _value(flag, given, kinds[field])
        except (ValueError, TypeError) as error:
            raise StartupError(f"{flag}={given!r} is not valid. {str(error).rstrip('.')}.") from None
    if chosen.get("ray_address") and not chosen.get("replicas"):
        raise StartupError("ray_address needs replicas.")
    return Settings((os.fspath(base),), **chosen)
