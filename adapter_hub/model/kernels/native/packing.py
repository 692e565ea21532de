"""Weights in the kernel's panel layout."""

import ctypes
import mmap
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from adapter_hub.model.kernels.native.kernel import F32, FORMATS, I16, Q4, Matrix
from adapter_hub.model.weights import Quantized, Weight

_HUGE_PAGE = 2 << 20


def reserve(size: int) -> Tensor:
    """Bytes that cost nothing until they are written, and go back to the system when dropped."""
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without huge pages is only slower
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class Packer:
    """Packs matrices one after another into memory that lives as long as the packer."""

    def __init__(self, kernel: ctypes.CDLL, region: int) -> None:
        self._kernel = kernel
        self._lanes, self._panel = kernel.hub_lanes(), kernel.hub_panel()
        self._region = region
        self._held: list[Tensor] = []
        self._next = self._end = 0
        self.size = 0

    def _take(self, size: int) -> int:
        if self._next + size > self._end:
            region = reserve(max(size, self._region) + _HUGE_PAGE)
            self._held.append(region)
            self._next = -(-region.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
            self._end = region.data_ptr() + len(region)
        self._next += size
        self.size += size
        return self._next - size

    def vector(self, values: Tensor | None) -> int | None:
        if values is None:
            return None
        self._held.append(torch.nn.functional.pad(values.detach().float(), (0, self._lanes)))  # read by whole vectors
        self.size += self._held[-1].nbytes
        return self._held[-1].data_ptr()

    def matrix(
        self, weight: Weight, compact: Sequence[int] = (), narrow: bool = False, integer: bool = False
    ) -> Matrix:
        """A dense weight takes the first `compact` format that can hold it, or else float32.

        `integer` applies to a 4-bit weight.
        """
        outputs, inputs = weight.shape
        width = self._lanes if narrow and outputs % self._panel else self._panel
        cells = -(-outputs // width) * width * inputs
        if isinstance(weight, Quantized):
            state = weight.expanded_state(torch.float32)
            packed = Matrix(self._take(cells * 9 // 16), self.vector(state.code), Q4, inputs, outputs, width, integer)
            self._kernel.hub_pack_q4(packed, weight.codes.data_ptr(), state.absmax.data_ptr())
            return packed
        source = (weight if weight.dtype in FORMATS else weight.float()).contiguous()
        for number_format in (*compact, F32):
            size = -(-cells * (4 if number_format == F32 else 2) // 64) * 64
            packed = Matrix(self._take(size), None, number_format, inputs, outputs, width)
            if self._kernel.hub_pack_dense(packed, source.data_ptr(), FORMATS[source.dtype]):
                break
            self._next -= size
            self.size -= size
        return packed

    def rounded(self, weight: Tensor) -> Matrix:
        """A dense weight for the integer products. It cannot be unpacked."""
        (outputs, inputs), source = weight.shape, weight.float().contiguous()
        size = -(-outputs // self._panel) * self._panel * inputs * 33 // 16
        packed = Matrix(self._take(size), None, I16, inputs, outputs, self._panel, True)
        self._kernel.hub_pack_i16(packed, source.data_ptr())
        return packed


def unpack(kernel: ctypes.CDLL, matrix: Matrix) -> Tensor:
    """[outputs, inputs] in float32."""
    panels = torch.empty(-(-matrix.outputs // matrix.width), matrix.inputs, matrix.width, dtype=torch.float32)
    kernel.hub_unpack(matrix, panels.data_ptr())
    return panels.transpose(1, 2).flatten(0, 1)[: matrix.outputs]
