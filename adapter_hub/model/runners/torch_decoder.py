"""The packed decoder in torch: the GPU path, and the reference for the native one."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

from adapter_hub.core.steps import BLOCK, Chunk
from adapter_hub.model.adapters.bank import GROUPS, Bank, StackedAdapter, stack
from adapter_hub.model.adapters.lora import Lora
from adapter_hub.model.architecture import Architecture, DecoderWeights, LayerWeights
from adapter_hub.model.kernels.attention import Reading, attend, plan_readings, slots_of, upload
from adapter_hub.model.runners.static_step import StaticSteps
from adapter_hub.model.weights import Linear, fuse


class _Fused:
    """Projections that read the same input, as one product where their weights are of one kind."""

    def __init__(self, layer: LayerWeights, kinds: range, dtype: torch.dtype) -> None:
        weights = [layer.weights[kind] for kind in kinds]
        fused = fuse(weights, [layer.modules[kind] for kind in kinds])
        self.sizes = [weight.shape[0] for weight in weights]
        self._linears = [Linear(weight, dtype) for weight in (weights if fused is None else [fused])]
        biases = [layer.biases[kind] for kind in kinds]
        self.bias = None
        if any(bias is not None for bias in biases):
            zeros = layer.attention_norm.new_zeros
            parts = [zeros(size) if bias is None else bias for bias, size in zip(biases, self.sizes, strict=True)]
            self.bias = torch.cat(parts).to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        products = [linear(x) for linear in self._linears]
        return products[0] if len(products) == 1 else torch.cat(products, dim=1)

    def dense(self, part: int) -> Tensor:
        return torch.cat([linear.dense() for linear in self._linears]).split(self.sizes)[part]


@dataclass
class _Layer:
    groups: list[_Fused]
    attention_norm: Tensor
    mlp_norm: Tensor
    q_norm: Tensor | None
    k_norm: Tensor | None


class TorchDecoder:
    def __init__(self, shape: Architecture, weights: DecoderWeights, dtype: torch.dtype) -> None:
        self.name = "torch"
        self.storage = dtype
        self.static: StaticSteps | None = None
        self._shape, self._device = shape, weights.norm.device
        self._layers = [
            _Layer(
                [_Fused(layer, kinds, dtype) for kinds in GROUPS],
                *(layer.attention_norm, layer.mlp_norm, layer.q_norm, layer.k_norm),
            )
            for layer in weights.layers
        ]
        self._final_norm = weights.norm
        self._frequencies = shape.frequencies.to(self._device)
        self.head = Linear(weights.head, dtype)
        self._adapters: dict[str, StackedAdapter] = {}
        self._bank = Bank(shape, self._device, dtype)

    def allocate(self, blocks: int) -> None:
        self._spare_slot = blocks * BLOCK  # where a static step's padding rows write
        size = (self._shape.layers, 2, self._spare_slot + 1, self._shape.kv_heads, self._shape.head_dim)
        self._kv = torch.empty(size, device=self._device, dtype=self.storage)
        if self.static:
            self.use_static_steps()

    def use_static_steps(self) -> None:
        self.static = StaticSteps(self._run, self._spare_slot)

    def head_weight(self) -> Tensor:
        return self.head.dense()

    def stage(self, loras: dict[str, Lora]) -> StackedAdapter:
        return stack(loras, self._shape, self.storage)

    def install(self, digest: str, staged: StackedAdapter) -> int:
        for table in staged.tables:
            table.update({kind: tensor.to(self._device) for kind, tensor in table.items()})
        for (layer, kind), lora in staged.doras.items():
            group = next(index for index, kinds in enumerate(GROUPS) if kind in kinds)
            staged.gain[kind][layer] = lora.gain(self._layers[layer].groups[group].dense(kind - GROUPS[group][0]))
        staged.doras.clear()
        self._adapters[digest] = staged
        return sum(tensor.nbytes for table in staged.tables for tensor in table.values())

    def evict(self, digest: str) -> None:
        self._adapters.pop(digest, None)
        if not self._adapters:
            self._bank.clear()

    def forward(self, x: Tensor, chunks: list[Chunk]) -> Tensor:
        bank = self._bank
        bank.hold({digest: self._adapters[digest] for chunk in chunks if (digest := chunk.job.digest)})
        slots = [slots_of(chunk) for chunk in chunks]
        # One column for each row: its position, its slot in the KV store and its slot in the bank.
        rows = np.concatenate(
            [
                [
                    np.arange(chunk.start, len(own)),
                    own[chunk.start :],
                    [bank.slots[chunk.job.digest]] * chunk.size,
                ]
                for chunk, own in zip(chunks, slots, strict=True)
            ],
            axis=1,
        )
        if self.static:
            row_slots = [own for chunk, own in zip(chunks, slots, strict=True) for _ in range(chunk.size)]
            hidden = self.static.run(x, rows, row_slots, bank.generation, bank.is_empty)
            if hidden is not None:
                return hidden
        described = upload(rows, self._device)
        return self._run(x, described, plan_readings(chunks, slots, described[0]))

    def _norm(self, x: Tensor, weight: Tensor | None) -> Tensor:
        if weight is None:
            return x
        return (torch.rms_norm(x.float(), x.shape[-1:], eps=self._shape.epsilon) * weight).to(x.dtype)

    def _run(self, x: Tensor, described: Tensor, readings: list[Reading]) -> Tensor:
        """Reads no tensor's value on the host, so that it can be captured.  x: [rows, hidden]."""
        shape, bank = self._shape, self._bank
        positions, kv_slots, bank_slots = described
        angles = (positions[:, None] * self._frequencies).repeat(1, 2)[:, None]
        cos, sin = ((wave * shape.rope_scale).to(x.dtype) for wave in (angles.cos(), angles.sin()))
        sin[..., : shape.head_dim // 2] *= -1
        foreign = None if bank.is_empty else bank.foreign_ranks(bank_slots)

        def project(index: int, group: int, inputs: Tensor) -> list[Tensor]:
            fused = self._layers[index].groups[group]
            y = fused(inputs)
            parts = list(y.split(fused.sizes, dim=1))
            if foreign is not None:
                bank.add(parts, inputs, index, group, bank_slots, foreign)
            if fused.bias is not None:
                y += fused.bias
            return parts

        def rotate(heads: Tensor) -> Tensor:
            return torch.addcmul(heads * cos, heads.roll(shape.head_dim // 2, -1), sin)

        for index, layer in enumerate(self._layers):
            qkv = project(index, 0, self._norm(x, layer.attention_norm))
            q, k, v = (part.unflatten(1, (-1, shape.head_dim)) for part in qkv)
            keys, values = self._kv[index]
            keys[kv_slots], values[kv_slots] = rotate(self._norm(k, layer.k_norm)), v
            x = x + project(index, 1, attend(rotate(self._norm(q, layer.q_norm)), keys, values, readings))[0]
            gate, up = project(index, 2, self._norm(x, layer.mlp_norm))
            x = x + project(index, 3, silu(gate) * up)[0]
        return self._norm(x, self._final_norm)
