import ctypes
from array import array
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from adapter_hub.core.steps import BLOCK, Chunk, blocks_for
from adapter_hub.model.adapters.lora import Lora
from adapter_hub.model.architecture import PROJECTIONS, Architecture, DecoderWeights, projection_index
from adapter_hub.model.kernels.native import kernel as native
from adapter_hub.model.kernels.native.packing import Packer, reserve, unpack
from adapter_hub.model.weights import Quantized

_REGION = 64 << 20


def why_not_native(architecture: Architecture, weights: DecoderWeights) -> str | None:
    if any(size % 16 for size in (architecture.hidden, architecture.inner, architecture.head_dim)):
        return "the model's widths are not multiples of 16"
    matrices = [weights.head, *(weight for layer in weights.layers for weight in layer.weights)]
    if any(isinstance(m, Quantized) and (m.block != 64 or m.shape[1] % 64) for m in matrices):
        return "the model's 4-bit blocks are not whole runs of 64 inputs"
    return None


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
        self, shape: Architecture, weights: DecoderWeights, instructions: str, compact: bool, tied: bool
    ) -> None:
        self.name = f"{instructions} kernel"
        self.storage = torch.float16 if compact else torch.float32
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
        self._model = native.Model(
            *(ctypes.addressof(self._layers), pack.vector(weights.norm), pack.vector(shape.frequencies), None),
            *(native.FORMATS[self.storage], shape.layers, shape.hidden, shape.inner),
            *(shape.heads, shape.kv_heads, shape.head_dim, shape.epsilon, shape.rope_scale),
        )

    def allocate(self, blocks: int) -> None:
        self._kv = reserve(blocks * BLOCK * self._shape.kv_values * self.storage.itemsize)
        self._model.kv = self._kv.data_ptr()

    def stage(self, loras: dict[str, Lora]) -> _Adapter:
        pack = Packer(self._kernel, 4 * sum(lora.a.numel() + lora.b.numel() for lora in loras.values()))
        table = (native.Lora * (self._shape.layers * len(PROJECTIONS)))()
        doras = {}
        for stem, lora in loras.items():
            layer, kind = projection_index(stem)
            index = layer * len(PROJECTIONS) + kind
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

    def forward(self, x: Tensor, chunks: list[Chunk]) -> Tensor:
        described, blocks, spans, row = array("q"), array("q"), array("q"), 0
        for digest, group in groupby(chunks, lambda chunk: chunk.job.digest):
            first = row
            for chunk in group:
                described.extend((row, chunk.size, chunk.start, len(blocks)))
                blocks.extend(chunk.blocks[: blocks_for(chunk.start + chunk.size)])
                row += chunk.size
            if digest:
                adapter = self._adapters[digest]
                spans.extend((first, row - first, ctypes.addressof(adapter.table), adapter.rank))
        x = x.float().contiguous()
        if not self._kernel.hub_forward(
            *(self._model, x.data_ptr()),
            *(described.buffer_info()[0], len(chunks), blocks.buffer_info()[0]),
            *(spans.buffer_info()[0], len(spans) // 4, torch.get_num_threads()),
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
