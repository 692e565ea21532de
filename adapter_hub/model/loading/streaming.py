"""How transformers reads a checkpoint, for either loader. Its private names that the hub leans on are all here."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from adapter_hub.progress import Stage

_NARROW = (torch.bfloat16, torch.float16)
_one_load = threading.Lock()  # the replacements are for the whole process


@contextmanager
def _replaced(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """For this thread's calls. The replacement takes the original first."""
    original, thread = getattr(owner, name), threading.get_ident()

    def chosen(*arguments: Any, **options: Any) -> Any:
        if threading.get_ident() != thread:
            return original(*arguments, **options)
        return replacement(original, *arguments, **options)

    setattr(owner, name, chosen)
    try:
        yield
    finally:
        setattr(owner, name, original)


class _Unread:
    """A slice of everything would be read, and then copied."""

    def __init__(self, file: Any, name: str) -> None:
        self._file, self._name, self._slice = file, name, file.get_slice(name)

    def __getitem__(self, index: Any) -> Tensor:
        return self._file.get_tensor(self._name) if index is ... else self._slice[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._slice, name)


class _Unmapped:
    """A safetensors file. Every page of a map that was read would stay resident until the whole load had ended."""

    def __init__(self, safe_open: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        self._file = safe_open(*arguments, **options | {"backend": "pread"})

    def get_slice(self, name: str) -> _Unread:
        return _Unread(self._file, name)

    def __enter__(self) -> Any:
        return self._file.__enter__()

    def __exit__(self, *details: Any) -> None:
        self._file.__exit__(*details)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def _read_as_stored(_: Any, pool: Any, stored: Any, device: Any, dtype: Any, **__: Any) -> Callable[[], Tensor]:
    def read() -> Tensor:
        tensor = stored[...]
        is_exact = tensor.ndim == 2 and tensor.dtype in _NARROW and dtype == torch.float32
        return tensor.to(device=device, dtype=None if is_exact else dtype)

    return read


@contextmanager
def streamed(progress: Stage, unmapped: bool, narrow: bool) -> Iterator[None]:
    """With `narrow`, a float32 model's matrices stay in the 16 bits that they were saved in."""
    from transformers import core_model_loading, modeling_utils

    with _one_load, ExitStack() as stack:
        stack.enter_context(_replaced(core_model_loading, "tqdm", lambda _, items, **__: progress.each(items)))
        if unmapped:
            stack.enter_context(_replaced(modeling_utils, "safe_open", _Unmapped))
        if narrow:
            stack.enter_context(_replaced(core_model_loading, "spawn_materialize", _read_as_stored))
        yield
