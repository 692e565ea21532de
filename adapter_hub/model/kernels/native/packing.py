"""Packs weights into the CPU kernel's panel layout, which formats.h describes."""

import ctypes
import mmap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from adapter_hub.model.kernels.native import kernel as native
from adapter_hub.model.kernels.native.kernel import BF16, F8, F16, F32, FORMATS, I16, Q4, U4, U4_32, Matrix

PACKED_TYPES = {name: getattr(native, name) for name in ("Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q6_K")}
GROUP = 64  # inputs
_HUGE_PAGE = 2 << 20


class Header(ctypes.Structure):
    _fields_ = (
        ("code", ctypes.c_float * 16),
        ("matrix", Matrix),
        ("sketch_offset", ctypes.c_int64),
        ("order_offset", ctypes.c_int64),
    )


HEADER_BYTES = ctypes.sizeof(Header)  # two cache lines


@dataclass(frozen=True)
class Packed:
    """A matrix as bytes that describe themselves and hold no address, so that a file can keep them.

    They suit only the build of the kernel that packed them.
    """

    data: Tensor  # uint8: a header, the panels, and then a dense head's sketch (see shortlist.h) or an order

    def matrix(self, integer: bool = False) -> Matrix:
        """Valid while `data` lives. `integer` applies to a quantized matrix."""
        start = self.data.data_ptr()
        header = Header.from_address(start)
        matrix = Matrix.from_buffer_copy(header.matrix)
        matrix.code, matrix.data, matrix.integer = start, start + HEADER_BYTES, integer and self.is_grouped
        matrix.order = start + header.order_offset if header.order_offset else None
        return matrix

    @property
    def sketch(self) -> int | None:
        start = self.data.data_ptr()
        offset: int = Header.from_address(start).sketch_offset
        return start + offset if offset else None

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix().outputs, self.matrix().inputs

    @property
    def is_grouped(self) -> bool:
        return Header.from_address(self.data.data_ptr()).matrix.format not in (F32, F16, BF16, F8)

    def why_not_packable(self) -> None:
        return None

    def pack(self, packer: "Packer") -> "Packed":
        return packer.hold(self)

    def pack_head(self, packer: "Packer", rounded: bool) -> "Packed":
        return packer.hold(self)


def _order_of(matrix: Matrix) -> bytes:
    return ctypes.string_at(matrix.order, 4 * matrix.inputs) if matrix.order else b""


def share_input(matrices: Sequence[Matrix]) -> None:
    """The kernel rounds their common input once, in the first one's order. One in another order then takes floats."""
    for matrix in matrices[1:]:
        if _order_of(matrix) != _order_of(matrices[0]):
            matrix.integer = False


def unpack(kernel: ctypes.CDLL, matrix: Matrix) -> Tensor:
    """[outputs, inputs] in float32."""
    panels = torch.empty(-(-matrix.outputs // matrix.width), matrix.inputs, matrix.width, dtype=torch.float32)
    kernel.hub_unpack(matrix, panels.data_ptr())
    values = panels.transpose(1, 2).flatten(0, 1)[: matrix.outputs]
    if matrix.order:
        return values[:, torch.frombuffer(bytearray(_order_of(matrix)), dtype=torch.int32).argsort()]
    return values


def look_up(kernel: ctypes.CDLL, matrix: Matrix, ids: Tensor) -> Tensor:
    """[ids, inputs] in float32."""
    places = ids.long().contiguous().numpy()
    if len(places) and not 0 <= places.min() <= places.max() < matrix.outputs:
        raise IndexError(f"The table has {matrix.outputs} rows.")
    rows = torch.empty(len(places), matrix.inputs, dtype=torch.float32)
    kernel.hub_look_up(matrix, places.ctypes.data, len(places), rows.data_ptr())
    return rows


class Packable(Protocol):
    """A weight in any format (see `quant.base.Weight`), or one that is `Packed` already."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def is_grouped(self) -> bool: ...

    def why_not_packable(self) -> str | None: ...

    def pack(self, packer: "Packer") -> Packed: ...

    def pack_head(self, packer: "Packer", rounded: bool) -> Packed: ...


def reserve(size: int) -> Tensor:
    """Bytes that cost nothing until they are written, and go back to the system when dropped."""
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    with suppress(OSError, AttributeError):  # a system without huge pages, such as macOS, is only slower
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def _plain(weight: Tensor) -> Tensor:
    return (weight if weight.dtype in FORMATS else weight.float()).contiguous()


class Packer:
    """Packs matrices one after another into memory that lives as long as the packer."""

    def __init__(self, kernel: ctypes.CDLL, region: int) -> None:
        self._kernel = kernel
        self._lanes, self._panel = kernel.hub_lanes(), kernel.hub_panel()
        self._region_size, self._region = region, torch.empty(0, dtype=torch.uint8)
        self._held: list[Tensor] = []
        self._next = self._end = 0
        self.size = 0

    def _take(self, size: int) -> int:
        size = -(-size // 64) * 64
        if self._next + size > self._end:
            self._region = region = reserve(max(size, self._region_size) + _HUGE_PAGE)
            self._held.append(region)
            self._next = -(-region.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
            self._end = region.data_ptr() + len(region)
        self._next += size
        self.size += size
        return self._next - size

    def _give_back(self, start: int) -> None:
        self.size -= self._next - start
        self._next = start

    def vector(self, values: Tensor | None) -> int | None:
        if values is None:
            return None
        self._held.append(torch.nn.functional.pad(values.detach().float(), (0, self._lanes)))  # read by whole vectors
        self.size += self._held[-1].nbytes
        return self._held[-1].data_ptr()

    def dense(self, weight: Tensor, compact: Sequence[int] = (), narrow: bool = False) -> Matrix:
        """An adapter's matrix, in the first `compact` format that can hold it, or else in float32."""
        (outputs, inputs), source = weight.shape, _plain(weight)
        width = self._lanes if narrow and outputs % self._panel else self._panel
        for number_format in (*compact, F32):
            matrix = Matrix(None, None, number_format, inputs, outputs, width)
            matrix.data = start = self._take(self._kernel.hub_bytes(matrix))
            if self._kernel.hub_pack_dense(matrix, source.data_ptr(), FORMATS[source.dtype]):
                break
            self._give_back(start)
        return matrix

    def _empty(
        self, number_format: int, shape: Sequence[int], sketched: bool = False, order: Tensor | None = None
    ) -> Packed:
        header = Header(matrix=Matrix(None, None, number_format, shape[1], shape[0], self._panel))
        size = HEADER_BYTES + self._kernel.hub_bytes(header.matrix)
        if sketched:
            header.sketch_offset, size = size, size + self._kernel.hub_sketch_bytes(header.matrix)
        if order is not None:
            header.order_offset, size = size, size + order.nbytes
        start = self._take(size)
        ctypes.memmove(start, ctypes.byref(header), HEADER_BYTES)
        if order is not None:
            ctypes.memmove(start + header.order_offset, order.data_ptr(), order.nbytes)
        return Packed(self._region.narrow(0, start - self._region.data_ptr(), size))

    def pack_four_bit(self, codes: Tensor, scales: Tensor, levels: Tensor, shape: tuple[int, int]) -> Packed:
        """For any format in which a weight is one of 16 `levels`, from -1 to 1, times a scale for 64 inputs.

        codes: uint8, the earlier input in the high four bits.  scales: float32.  Both are contiguous, row after row.
        """
        packed = self._empty(Q4, shape)
        Header.from_address(packed.data.data_ptr()).code[:] = levels.tolist()
        self._kernel.hub_pack_q4(packed.matrix(), codes.data_ptr(), scales.data_ptr())
        return packed

    def pack_int4(self, codes: Tensor, scales: Tensor, order: Tensor | None) -> Packed:
        """For integer codes, laid out as `pack_four_bit` takes them.

        scales: float32, for 64 or 32 inputs each, whose lowest four bits are the zero point.  order: int32.
        """
        outputs, inputs = len(codes), 2 * codes.shape[1]
        packed = self._empty(U4 if scales.shape[1] * GROUP == inputs else U4_32, (outputs, inputs), order=order)
        self._kernel.hub_pack_q4(packed.matrix(), codes.data_ptr(), scales.data_ptr())
        return packed

    def pack_fp8(self, values: Tensor, scales: Tensor) -> Packed:
        """values: E4M3.  scales: float32, for 64 inputs each.  Both are contiguous, row after row."""
        packed = self._empty(F8, values.shape)
        self._kernel.hub_pack_f8(packed.matrix(), values.data_ptr(), scales.data_ptr())
        return packed

    def pack_blocks(self, kind: str, rows: Tensor, shape: tuple[int, int]) -> Packed:
        """For one of ggml's PACKED_TYPES.  rows: [outputs, bytes] uint8."""
        packed, rows = self._empty(PACKED_TYPES[kind], shape), rows.contiguous()
        self._kernel.hub_pack_blocks(packed.matrix(), rows.data_ptr(), rows.shape[1], torch.get_num_threads())
        return packed

    def pack_floats(self, weight: Tensor, sketched: bool = False) -> Packed:
        """In 16 bits where that loses nothing."""
        source = _plain(weight)
        for number_format in (F16 if source.dtype == torch.float16 else BF16, F32):
            packed = self._empty(number_format, source.shape, sketched)
            if self._kernel.hub_pack_dense(packed.matrix(), source.data_ptr(), FORMATS[source.dtype]):
                break
            self._give_back(packed.data.data_ptr())
        return packed

    def pack_sketched(self, weight: Tensor, rounded: bool) -> Packed:
        """A head of floats, with the sketch that greedy decoding reads. `rounded` takes it to 16-bit integers."""
        source = _plain(weight)
        arguments = source.data_ptr(), FORMATS[source.dtype]
        if rounded:
            packed = self._empty(I16, source.shape, sketched=True)
            self._kernel.hub_pack_i16(packed.matrix(), *arguments)
        else:
            packed = self.pack_floats(source, sketched=True)
        self._kernel.hub_pack_sketch(packed.matrix(), packed.sketch, *arguments, torch.get_num_threads())
        return packed

    def hold(self, packed: Packed) -> Packed:
        """Keeps alive, and counts, a matrix that was packed elsewhere."""
        self._held.append(packed.data)
        self.size += packed.data.nbytes
        return packed


def pack(instructions: str, weight: Packable) -> Packed:
    """In memory of its own."""
    return weight.pack(Packer(native.load_kernel(instructions), 0))


def pack_head(instructions: str, weight: Packable, rounded: bool) -> Packed:
    return weight.pack_head(Packer(native.load_kernel(instructions), 0), rounded)
