"""The runner that batches all sequences' new tokens, across adapters, in one pass."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, Protocol

import torch
from torch import Tensor

from adapter_hub.core.adapters import AdapterData, BaseInfo, Manifest
from adapter_hub.core.steps import Capacity, Chunk, Outcome
from adapter_hub.model.adapters.footprint import footprint
from adapter_hub.model.adapters.lora import AdapterWeights, Lora, TableEdits, read_adapter
from adapter_hub.model.adapters.tables import Embedding, Head
from adapter_hub.model.kernels.attention import upload
from adapter_hub.model.sampling.readout import on_device, read_out, wanted_rows


class Decoder(Protocol):
    """The layers, their KV store and the projections' LoRA."""

    name: str
    storage: torch.dtype

    def allocate(self, blocks: int) -> None: ...

    def stage(self, loras: dict[str, Lora]) -> Any: ...

    def install(self, digest: str, staged: Any) -> int: ...

    def evict(self, digest: str) -> None: ...

    def forward(self, x: Tensor, chunks: list[Chunk]) -> Tensor:
        """Embeddings to final hidden states, both [rows, hidden]. Chunks of one adapter lie together."""

    def head(self, hidden: Tensor, /) -> Tensor: ...

    def head_weight(self) -> Tensor: ...


def _runs(digests: list[str | None]) -> Iterator[tuple[str | None, slice]]:
    first = 0
    for digest, run in groupby(digests):
        rows = slice(first, first + len(list(run)))
        first = rows.stop
        yield digest, rows


class PackedRunner:
    def __init__(self, decoder: Decoder, table: Tensor, info: BaseInfo, capacity: Capacity) -> None:
        self.decoder, self.info, self.capacity = decoder, info, capacity
        self._table = table
        self._embeddings: dict[str | None, Embedding] = {}
        self._heads: dict[str | None, Head] = {}

    def footprint(self, manifest: Manifest) -> int:
        return footprint(manifest, self.info, self.decoder.storage.itemsize, self._table.dtype.itemsize)

    def stage(self, data: AdapterData) -> tuple[Any, TableEdits, TableEdits]:
        return self.stage_weights(read_adapter(data, self.info))

    def stage_weights(self, weights: AdapterWeights) -> tuple[Any, TableEdits, TableEdits]:
        with on_device():
            return self.decoder.stage(weights.projections), weights.embedding, weights.head

    def install(self, digest: str, staged: tuple[Any, TableEdits, TableEdits]) -> int:
        projections, embedding, head = staged
        with on_device():
            size = self.decoder.install(digest, projections)
            if embedding:
                self._embeddings[digest] = Embedding(embedding, self._table, self._table.dtype)
                size += self._embeddings[digest].size
            if head:
                self._heads[digest] = Head(head, self.decoder.head_weight(), self._table.dtype)
                size += self._heads[digest].size
            return size

    def evict(self, digest: str) -> None:
        self.decoder.evict(digest)
        self._embeddings.pop(digest, None)
        self._heads.pop(digest, None)

    def release(self, key: int) -> None:
        """A sequence has nothing here but its blocks."""

    def step(self, chunks: list[Chunk]) -> list[Outcome]:
        grouped = sorted(chunks, key=lambda chunk: chunk.job.digest or "")
        rows, places = wanted_rows(grouped)
        with on_device():
            hidden = self.decoder.forward(self._embed(grouped), grouped)
            if len(places) < len(hidden):
                hidden = hidden[upload(places, hidden.device)]
            digests = [row.chunk.job.digest for row in rows]
            return read_out(chunks, rows, lambda part: self._logits(hidden[part], digests[part]))

    def _embed(self, chunks: list[Chunk]) -> Tensor:
        ids = upload([token for chunk in chunks for token in chunk.tokens], self._table.device)
        if not self._embeddings:
            return self._table.index_select(0, ids)
        plain = self._table.__getitem__
        digests = [chunk.job.digest for chunk in chunks for _ in range(chunk.size)]
        parts = [
            self._embeddings[digest](ids[rows], plain) if digest in self._embeddings else plain(ids[rows])
            for digest, rows in _runs(digests)
        ]
        return torch.cat(parts)

    def _logits(self, hidden: Tensor, digests: list[str | None]) -> Tensor:
        shared = self.decoder.head(hidden)
        if self._heads.keys().isdisjoint(digests):
            return shared
        own = [(rows, self._heads.get(digest)) for digest, rows in _runs(digests)]
        vocab = max(head.vocab if head else shared.shape[1] for _, head in own)
        logits = shared.new_full((len(hidden), vocab), -torch.inf)  # no row can choose another's added tokens
        for rows, head in own:
            part = head(hidden[rows], lambda _: shared[rows]) if head else shared[rows]  # noqa: B023
            logits[rows, : part.shape[1]] = part
        return logits
