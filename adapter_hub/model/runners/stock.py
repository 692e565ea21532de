"""The runner for any causal model: its own forward and cache, one sequence at a time."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from adapter_hub.core.adapters import AdapterData, BaseInfo, Manifest
from adapter_hub.core.steps import Capacity, Chunk, Outcome
from adapter_hub.model.adapters.footprint import footprint
from adapter_hub.model.adapters.lora import AdapterWeights, AppliedLora, read_adapter
from adapter_hub.model.adapters.tables import Embedding, Head
from adapter_hub.model.kernels.attention import upload
from adapter_hub.model.sampling.readout import on_device, read_out, wanted_rows
from adapter_hub.model.weights import dense, weight_of

Forward = Callable[[Tensor], Tensor]
Patch = Callable[[Tensor, Forward], Tensor]  # a module's input and its own forward, to its adapted output


@contextmanager
def patched(patches: dict[nn.Module, Patch]) -> Iterator[None]:
    previous = {module: vars(module).get("forward") for module in patches}
    for module, patch in patches.items():
        vars(module)["forward"] = lambda x, patch=patch, forward=module.forward: patch(x, forward)
    try:
        yield
    finally:
        for module, forward in previous.items():
            del vars(module)["forward"]
            if forward:
                vars(module)["forward"] = forward


def _projection_weight(module: nn.Module) -> Tensor:
    weight = dense(weight_of(module))
    return weight.T if hasattr(module, "nf") else weight  # GPT-2's Conv1D is stored transposed


class StockRunner:
    def __init__(self, model: Any, info: BaseInfo, capacity: Capacity) -> None:
        self.info, self.capacity = info, capacity
        self._model = model
        self._table: Tensor = model.get_input_embeddings().weight.data
        arguments = inspect.signature(type(model).forward).parameters
        self._cache_name = "cache_params" if "cache_params" in arguments else "past_key_values"
        self._can_skip_logits = "logits_to_keep" in arguments
        self._patches: dict[str | None, dict[nn.Module, Patch]] = {None: {}}
        self._caches: dict[int, Any] = {}

    def footprint(self, manifest: Manifest) -> int:
        return footprint(manifest, self.info, 4, self._table.dtype.itemsize)

    def stage(self, data: AdapterData) -> AdapterWeights:
        return read_adapter(data, self.info)

    def stage_weights(self, weights: AdapterWeights) -> AdapterWeights:
        return weights

    def install(self, digest: str, staged: AdapterWeights) -> int:
        patches: dict[nn.Module, Patch] = {}
        parts: list[AppliedLora | Embedding | Head] = []
        with on_device():
            for stem, lora in staged.projections.items():
                module = self._model.get_submodule(self.info.modules[stem].path)
                base = None if lora.magnitude is None else _projection_weight(module)
                parts.append(applied := AppliedLora(lora, self._table.device, base))
                patches[module] = _adapt_projection(applied, getattr(module, "bias", None))
            if staged.embedding:
                module = self._model.get_input_embeddings()
                parts.append(embedding := Embedding(staged.embedding, self._table, self._table.dtype))
                scale = getattr(module, "embed_scale", 1)  # Gemma scales what it looks up
                patches[module] = lambda ids, _: embedding(ids, self._table.__getitem__) * _as(scale, self._table)
            if staged.head:
                output = self._model.get_output_embeddings()
                parts.append(head := Head(staged.head, dense(weight_of(output)), self._table.dtype))
                patches[output] = lambda hidden, forward: head(hidden, forward, output.bias)
        self._patches[digest] = patches
        return sum(part.size for part in parts)

    def evict(self, digest: str) -> None:
        self._patches.pop(digest, None)

    def release(self, key: int) -> None:
        self._caches.pop(key, None)

    def step(self, chunks: list[Chunk]) -> list[Outcome]:
        return [outcome for chunk in chunks for outcome in self._step(chunk)]

    def _step(self, chunk: Chunk) -> list[Outcome]:
        rows, places = wanted_rows([chunk])
        keep = chunk.size - places[0] if places else 1
        arguments = {self._cache_name: self._caches.get(chunk.key)}
        if self._can_skip_logits:
            arguments["logits_to_keep"] = keep
        with on_device(), patched(self._patches[chunk.job.digest]):
            output = self._model(input_ids=upload([chunk.tokens], self._table.device), use_cache=True, **arguments)
            self._caches[chunk.key] = output[self._cache_name]
            logits = output.logits[0, -keep:][: len(rows)]
            return read_out([chunk], rows, logits.__getitem__)


def _as(scale: float | Tensor, like: Tensor) -> Tensor:
    return torch.as_tensor(scale).to(like)


def _adapt_projection(lora: AppliedLora, base_bias: Tensor | None) -> Patch:
    return lambda x, forward: lora(forward(x), x, base_bias)
