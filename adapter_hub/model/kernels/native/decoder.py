"""The packed decoder as one C call for all layers."""

import ctypes
from array import array
from dataclasses import dataclass

import torch
from torch import Tensor

from adapter_hub.core.steps import BLOCK
from adapter_hub.model.adapters.lora import Lora
from adapter_hub.model.architecture import PROJECTIONS, Architecture, DecoderWeights, module_number
from adapter_hub.model.batch import Batch
from adapter_hub.model.kernels.native import kernel as native
from adapter_hub.model.kernels.native.packing import Packer, reserve, unpack
from adapter_hub.model.weights import Quantized

_REGION = 64 << 20


def why_not_native(architecture: Architecture, weights: DecoderWeights) -> str | None:
    if any(size % 16 for size in (architecture.hidden, architecture.inner, architecture.head_dim)):
        return "the model's widths are not multiples of 16"
    matrices = [weights.head, *(weight for layer in weights.layers for weight in layer.weights)]
    if any(isinstance(m, Quantized) and (m.state.blocksize != 64 or m.shape[1] % 64) for m in matrices):
        return "the model's 4-bit blocks are not whole runs of 64 inputs"
    return None


def storage_type(compact: bool) -> torch.dtype:
    return torch.float16 if compact else torch.float32


@dataclass
class _Adapter:
    packer: Packer
    table: "ctypes.Array[native.Lora]"  # [layer][projection]
    rank: int
    doras: dict[int, Lora]


class NativeDecoder:
    """Computes in float32.

    With `compact`, adapters and the KV store are held in float16, and AVX2 multiplies a 4-bit base in integers.
    """

    def __init__(
        self, shape: Architecture, weights: DecoderWeights, instructions: str, compact: bool, tied: bool, blocks: int
    ) -> None:
        self.storage = storage_type(compact)
        four_bit = any(isinstance(weight, Quantized) for layer in weights.layers for weight in layer.weights)
        self.integer = compact and four_bit and instructions == native.INTEGER_PRODUCTS
        self._kernel = native.load_kernel(instructions)
        self._compact = (native.F16,) if compact else ()
        self._shape = shape
        self._adapters: dict[str, _Adapter] = {}
        self._packer = pack = Packer(self._kernel, _REGION)
        exact = (native.BF16,)  # taken only where no bit is lost, as with a checkpoint saved in bfloat16
        self._layers = (native.Layer * shape.layers)()
        for packed, layer in zip(self._layers, weights.layers, strict=True):
            packed.weights[:] = [pack.matrix(weight, exact, integer=self.integer) for weight in layer.weights]
            packed.biases[:] = [pack.vector(bias) for bias in layer.biases]
            for norm in ("attention_norm", "mlp_norm", "q_norm", "k_norm"):
                setattr(packed, norm, pack.vector(getattr(layer, norm)))
        # A head is rounded only where the embedding table keeps its exact values, which adapters may need.
        self._tied_head = None
        if self.integer and tied and isinstance(weights.head, Tensor) and shape.hidden % 64 == 0:
            self._head, self._tied_head = pack.rounded(weights.head), weights.head
        else:
            self._head = pack.matrix(weights.head, exact, integer=self.integer)
        self._kv = reserve(blocks * BLOCK * shape.kv_values * self.storage.itemsize)
        self._model = native.Model(
            layers=ctypes.addressof(self._layers),
            final_norm=pack.vector(weights.norm),
            frequencies=pack.vector(shape.frequencies),
            kv=self._kv.data_ptr(),
            kv_format=native.FORMATS[self.storage],
            layer_count=shape.layers,
            hidden=shape.hidden,
            inner=shape.inner,
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            epsilon=shape.epsilon,
            rope_scale=shape.rope_scale,
        )

    def stage(self, loras: dict[str, Lora]) -> _Adapter:
        pack = Packer(self._kernel, 4 * sum(lora.a.numel() + lora.b.numel() for lora in loras.values()))
        table = (native.Lora * self._shape.modules)()
        doras = {}
        for stem, lora in loras.items():
            index = module_number(stem)
            a, b = pack.matrix(lora.a, self._compact, narrow=True), pack.matrix(lora.b, self._compact)
            table[index] = native.Lora(a, b, pack.vector(lora.scaled_bias), None, lora.scale)
            if lora.magnitude is not None:
                doras[index] = lora
        return _Adapter(pack, table, max((lora.rank for lora in loras.values()), default=0), doras)

    def install(self, digest: str, staged: _Adapter) -> int:
        while staged.doras:
            index, lora = staged.doras.popitem()
            layer, kind = divmod(index, len(PROJECTIONS))
            base = unpack(self._kernel, self._layers[layer].weights[kind])
            staged.table[index].gain = staged.packer.vector(lora.gain(base))
        self._adapters[digest] = staged
        return staged.packer.size

    def evict(self, digest: str) -> None:
        self._adapters.pop(digest, None)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        blocks, offsets = batch.block_tables
        chunks, spans = array("q"), array("q")
        for chunk, row, offset in zip(batch.chunks, batch.first_rows, offsets, strict=True):
            chunks.extend((row, chunk.size, chunk.start, offset))
        for digest, rows in batch.spans:
            if digest:
                adapter = self._adapters[digest]
                spans.extend((rows.start, rows.stop - rows.start, ctypes.addressof(adapter.table), adapter.rank))
        x = x.float().contiguous()
        if not self._kernel.hub_forward(
            self._model,
            x.data_ptr(),
            chunks.buffer_info()[0],
            len(batch.chunks),
            blocks.ctypes.data,
            spans.buffer_info()[0],
            len(spans) // 4,
            torch.get_num_threads(),
        ):
            raise MemoryError
        return x

    def head(self, hidden: Tensor) -> Tensor:
        hidden = hidden.contiguous()
        logits = hidden.new_empty(len(hidden), self._head.outputs)
        if not self._kernel.hub_multiply(
            self._head, hidden.data_ptr(), len(hidden), logits.data_ptr(), torch.get_num_threads()
        ):
            raise MemoryError
        return logits

    def head_weight(self) -> Tensor:
        return unpack(self._kernel, self._head) if self._tied_head is None else self._tied_head
