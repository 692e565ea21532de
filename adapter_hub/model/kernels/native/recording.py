"""The CPU's counterpart of a CUDA graph: what a forward pass does is recorded once, and replayed without its Python.

While recording, every tensor gets a fixed address. A view then costs nothing to replay. Our kernels and torch's
elementwise operations become lists of C calls, and any other operation is called again from Python.
"""

import ctypes as c
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from adapter_hub.model.kernels.native.elementwise import elementwise_calls

_recording: ContextVar["Recording | None"] = ContextVar("recording", default=None)
_UNINITIALIZED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")


class NotRecordable(Exception):
    """The model's Python looks at a tensor's values, so another step might take another path."""

    def __init__(self, operation: str) -> None:
        super().__init__(f"its forward reads a tensor's values in Python ({operation})")


class Kernel:
    """One of a library's `Kernel` functions. See calls.h."""

    def __init__(self, library: c.CDLL, name: str) -> None:
        self._address = c.cast(getattr(library, name), c.c_void_p).value or 0
        self._run = library.hub_run
        self._run.argtypes = [c.c_void_p, c.c_long, c.c_int]

    def __call__(self, *arguments: int | Tensor) -> None:
        """A recording keeps the tensors alive. So memory that may be freed or replaced is given by its address."""
        words = array("q", self.words(arguments))
        self.run(*words.buffer_info())
        recording = _recording.get()
        if recording:
            recording.add_call(self, arguments)

    def words(self, arguments: Sequence[int | Tensor]) -> list[int]:
        """The C `Call`."""
        return [self._address, len(arguments), *[x.data_ptr() if isinstance(x, Tensor) else x for x in arguments]]

    def run(self, address: int, length: int) -> None:
        """Runs a list of calls, of this kernel or of any others."""
        if not self._run(address, length, torch.get_num_threads()):
            raise MemoryError


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _storage_of(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


class _Pool:
    """A recording's memory. A block is used again once the model has dropped the tensor that was in it."""

    def __init__(self) -> None:
        self._blocks: dict[int, Tensor] = {}  # by address
        self._free: dict[tuple[torch.dtype, int], list[Tensor]] = defaultdict(list)

    def copy_of(self, x: Tensor) -> Tensor:
        if not x.numel():
            return x
        length = x.untyped_storage().nbytes() // x.itemsize
        free = self._free[x.dtype, length]
        block = free.pop() if free else x.new_zeros(length)
        self._blocks[block.data_ptr()] = block
        lease = block.view(torch.uint8).numpy()  # which lives as long as the new tensor, or any view of it
        weakref.finalize(lease, free.append, block)
        return torch.frombuffer(lease, dtype=x.dtype).as_strided(x.shape, x.stride(), x.storage_offset()).copy_(x)

    def alias(self, x: Tensor) -> Tensor:
        """A tensor on the same memory, which does not keep its block from being used again."""
        block = self._blocks.get(_storage_of(x))
        return x if block is None else block.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


class Recording:
    """One forward pass on a fixed number of rows.

    A replay may have fewer. The rest hold leftovers, which matmuls, attention and `run_eagerly` skip.
    """

    def __init__(self, library: c.CDLL, rows: int) -> None:
        self.rows = self._live_rows = rows
        self._elementwise = Kernel(library, "hub_elementwise")
        self._pool = _Pool()
        self._held: list[Tensor] = []
        self._words = array("q")
        self._steps: list[slice | Callable[[], object]] = []  # a slice is of the words
        self._places = self._sources = np.zeros(0, np.int64)

    @contextmanager
    def record(self, addresses: Sequence[int]) -> Iterator[None]:
        """Records the block. `addresses` are the kernels' arguments that each replay gives anew."""
        token = _recording.set(self)
        try:
            # In inference mode, composite operators would arrive whole, and not as the views that many of them are.
            with torch.inference_mode(False), torch.no_grad(), _RefuseReading(), _RecordOperators():
                yield
        finally:
            _recording.reset(token)
        self._places, self._sources = np.nonzero(np.array(self._words)[:, None] == np.array(addresses, np.int64))

    def replay(self, rows: int, addresses: Sequence[int]) -> None:
        self._live_rows = rows
        np.frombuffer(self._words, np.int64)[self._places] = np.array(addresses, np.int64)[self._sources]
        first, _ = self._words.buffer_info()
        for step in self._steps:
            if isinstance(step, slice):
                self._elementwise.run(first + 8 * step.start, step.stop - step.start)
            else:
                step()

    def add_call(self, kernel: Kernel, arguments: Sequence[int | Tensor]) -> None:
        start = len(self._words)
        if self._steps and isinstance(self._steps[-1], slice):
            start = self._steps[-1].start
            self._steps.pop()
        self._words.extend(kernel.words(arguments))
        self._steps.append(slice(start, len(self._words)))
        with _paused():
            self._held += [self._pool.alias(x) for x in arguments if isinstance(x, Tensor)]

    def add_operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs and records one of ATen's operators."""
        name = operator.overloadpacket.__name__
        if _reads_values(operator, args):
            raise NotRecordable(name)
        if name == "lift_fresh":  # a literal, which the model may go on to change
            return self.add_operator(torch.ops.aten.clone.default, args, {})
        result = operator(*args, **kwargs)
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return result
        if not operator._schema.is_mutable:
            given = set(map(_storage_of, _tensors_in((args, kwargs))))
            if given.issuperset(map(_storage_of, _tensors_in(result))):  # a view that is not declared as one
                return result
            result = tree_map_only(Tensor, self._pool.copy_of, result)
        if name in _UNINITIALIZED:
            return result
        calls = elementwise_calls(name, args, kwargs, result)
        if calls is None:
            aliases = tree_map_only(Tensor, self._pool.alias, (args, kwargs, _tensors_in(result)))
            self._steps.append(partial(_call_into, operator, *aliases))
        for arguments in calls or ():
            self.add_call(self._elementwise, arguments)
        return result

    def run_eagerly(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A graph break: calls the function now and in every replay, for code that reads values, as a router does."""
        if not _recording.get():
            return function(*args, **kwargs)
        with _paused():
            result = function(*args, **kwargs)
            result = tree_map_only(Tensor, lambda x: self._pool.copy_of(x.contiguous()), result)
            aliases = tree_map_only(Tensor, self._pool.alias, (args, kwargs, _tensors_in(result)))
        self._steps.append(partial(self._call_on_live_rows, function, *aliases))
        return result

    def _call_on_live_rows(self, function: Callable[..., Any], args: Any, kwargs: Any, outputs: list[Tensor]) -> None:
        def live(x: Tensor) -> Tensor:
            return x.narrow(x.shape.index(self.rows), 0, self._live_rows) if self.rows in x.shape else x

        if self._live_rows < self.rows:
            args, kwargs, outputs = tree_map_only(Tensor, live, (args, kwargs, outputs))
        _call_into(function, args, kwargs, outputs)


def _call_into(function: Callable[..., Any], args: Any, kwargs: Any, outputs: list[Tensor]) -> None:
    result = function(*args, **kwargs)
    for output, value in zip(outputs, [result] if isinstance(result, Tensor) else _tensors_in(result), strict=True):
        output.copy_(value)


def _reads_values(operator: Any, args: tuple[Any, ...]) -> bool:
    """Whether the operator gives a Python number, or a shape, that depends on the values in a tensor."""
    if operator is torch.ops.aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in _tensors_in(args[1]))
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


@contextmanager
def _paused() -> Iterator[None]:
    token = _recording.set(None)
    try:
        yield
    finally:
        _recording.reset(token)


class _RecordOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording = _recording.get()
        if not recording:
            return operator(*args, **kwargs or {})
        with _paused():
            return recording.add_operator(operator, args, kwargs or {})


class _RefuseReading(TorchFunctionMode):
    """For the ways to read a tensor that are not operators."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__) and _recording.get():
            raise NotRecordable(function.__name__)
        return function(*args, **kwargs or {})
