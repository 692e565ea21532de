"""The runner that batches all sequences' new tokens, across adapters, in one pass."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from adapter_hub.core.adapters import AdapterData, BaseInfo, Manifest
from adapter_hub.core.steps import Capacity, Chunk, Outcome
from adapter_hub.errors import OutOfMemory
from adapter_hub.model.adapters.footprint import footprint
from adapter_hub.model.adapters.lora import AdapterWeights, Lora, TableEdits, read_adapter
from adapter_hub.model.adapters.tables import Embedding, Head
from adapter_hub.model.batch import Batch, spans_of
from adapter_hub.model.device import free_memory, on_device, upload
from adapter_hub.model.sampling.greedy import logits_to_sample
from adapter_hub.model.sampling.rows import Row, wanted_rows
from adapter_hub.model.sampling.sampler import Sampler


class Decoder(Protocol):
    """The layers, their KV store and the projections' LoRA."""

    storage: torch.dtype  # of adapters and the KV store

    def stage(self, loras: dict[str, Lora]) -> Any: ...

    def install(self, digest: str, staged: Any) -> int: ...

    def evict(self, digest: str) -> None: ...

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        """Embeddings to final hidden states, both [rows, hidden]. It may overwrite x.

        It may leave out the rows that are neither scored nor sampled.
        """

    def head(self, hidden: Tensor, /) -> Tensor: ...

    def head_weight(self) -> Tensor: ...

    def sleep(self) -> None:
        """Drops the KV store's memory. It may be called twice."""

    def wake(self) -> None: ...


class Staged(NamedTuple):
    projections: Any
    embedding: TableEdits
    head: TableEdits


class PackedRunner:
    def __init__(self, decoder: Decoder, sampler: Sampler, table: Tensor, info: BaseInfo, capacity: Capacity) -> None:
        self.decoder, self.sampler, self.info, self.capacity = decoder, sampler, info, capacity
        self._table, self._device = table, table.device
        # The table may be narrower than the arithmetic, where that loses nothing. Adapters' tables are not.
        self._like = table.new_empty((), dtype=getattr(torch, info.dtype)).expand(table.shape)
        self._embeddings: dict[str | None, Embedding] = {}
        self._heads: dict[str | None, Head] = {}

    def footprint(self, manifest: Manifest) -> int:
        return footprint(manifest, self.info, self.decoder.storage.itemsize, self._like.dtype.itemsize)

    def stage(self, data: AdapterData) -> Staged:
        return self.stage_weights(read_adapter(data, self.info))

    def stage_weights(self, weights: AdapterWeights) -> Staged:
        with on_device(torch.device("cpu")):
            loras = weights.projections | weights.parameters
            return Staged(self.decoder.stage(loras), weights.embedding, weights.head)

    def install(self, digest: str, staged: Staged) -> int:
        with on_device(self._device):
            size = self.decoder.install(digest, staged.projections)
            if staged.embedding:
                self._embeddings[digest] = Embedding(staged.embedding, self._like, lambda: self._table)
                size += self._embeddings[digest].size
            if staged.head:
                self._heads[digest] = Head(staged.head, self._like, self.decoder.head_weight)
                size += self._heads[digest].size
            return size

    def evict(self, digest: str) -> None:
        self.decoder.evict(digest)
        self._embeddings.pop(digest, None)
        self._heads.pop(digest, None)

    def release(self, key: int) -> None:
        self.sampler.release(key)

    def sleep(self) -> None:
        with on_device(self._device):
            self.decoder.sleep()
            free_memory(self._device)  # out of torch's cache, where another process could not use it

    def wake(self) -> None:
        try:
            with on_device(self._device):
                self.decoder.wake()
        except OutOfMemory:
            self.sleep()
            raise

    def step(self, chunks: list[Chunk]) -> list[Outcome]:
        batch = Batch(chunks)
        rows, places = wanted_rows(batch.chunks)
        with on_device(self._device):
            hidden = self.decoder.forward(self._embed(batch), batch)
            if len(places) < len(hidden):
                hidden = hidden[upload(places, self._device)]
            return self.sampler.outcomes(chunks, rows, lambda part: self._logits(hidden[part], rows[part]))

    def _look_up(self, ids: Tensor) -> Tensor:
        return self._table.index_select(0, ids).to(self._like.dtype)

    def _embed(self, batch: Batch) -> Tensor:
        ids = upload(batch.tokens, self._device)
        if self._embeddings.keys().isdisjoint(span.digest for span in batch.spans):
            return self._look_up(ids)
        plain = self._look_up
        parts = [
            self._embeddings[digest](ids[rows], plain) if digest in self._embeddings else plain(ids[rows])
            for digest, rows in batch.spans
        ]
        return torch.cat(parts)

    def _logits(self, hidden: Tensor, wanted: list[Row]) -> Tensor:
        digests = [row.chunk.job.digest for row in wanted]
        if self._heads.keys().isdisjoint(digests):
            return self._finish(logits_to_sample(self.decoder, hidden, wanted))
        shared = self.decoder.head(hidden)
        own = [(rows, self._heads.get(digest)) for digest, rows in spans_of((digest, 1) for digest in digests)]
        vocab = max(head.vocab if head else shared.shape[1] for _, head in own)
        logits = shared.new_full((len(hidden), vocab), -torch.inf)  # no row can choose another's added tokens
        for rows, head in own:
            part = head(hidden[rows], lambda _: shared[rows]) if head else shared[rows]  # noqa: B023
            logits[rows, : part.shape[1]] = part if head and head.classifies else self._finish(part)
        return logits

    def _finish(self, logits: Tensor) -> Tensor:
        """What the model does to its head's output."""
        return logits
