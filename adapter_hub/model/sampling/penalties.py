"""Repetition, presence and frequency penalties, in a few operations for all rows."""

from array import array
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from adapter_hub.core.jobs import Sampling
from adapter_hub.model.device import upload
from adapter_hub.model.sampling.rows import Row


class _Seen:
    """A sequence's distinct tokens, and how often its reply has each. It grows a token at a time."""

    def __init__(self) -> None:
        self.length = 0
        self._places: dict[int, int] = {}
        self._ids, self._counts = array("q"), array("q")

    def extend(self, tokens: Iterable[int], prompt_length: int) -> None:
        for token in tokens:
            place = self._places.setdefault(token, len(self._ids))
            if place == len(self._ids):
                self._ids.append(token)
                self._counts.append(0)
            self._counts[place] += self.length >= prompt_length
            self.length += 1

    def with_guesses(self, guesses: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The ids and the counts, as if the reply went on with `guesses`."""
        new = [token for token in dict.fromkeys(guesses) if token not in self._places]
        ids, counts = np.array(self._ids + array("q", new)), np.array(self._counts + array("q", [0] * len(new)))
        for token in guesses:
            counts[self._places[token] if token in self._places else len(self._ids) + new.index(token)] += 1
        return ids, counts


def _has_penalties(sampling: Sampling) -> bool:
    return sampling.repetition_penalty != 1 or bool(sampling.presence_penalty or sampling.frequency_penalty)


class Penalties:
    def __init__(self) -> None:
        self._seen: dict[int, _Seen] = {}

    def release(self, key: int) -> None:
        self._seen.pop(key, None)

    def apply(self, logits: Tensor, rows: list[Row]) -> None:
        vocab = logits.shape[1]
        places, terms = [], []
        for index, row in enumerate(rows):
            chunk, sampling = row.chunk, row.chunk.job.sampling
            if row.scoring or not _has_penalties(sampling):
                continue
            seen = self._seen.setdefault(chunk.key, _Seen())
            seen.extend(chunk.history[seen.length :], len(chunk.job.prompt))
            ids, counts = seen.with_guesses(chunk.draft[: row.position + 1 - chunk.end])
            writable = ids < vocab  # a model can read added tokens that it cannot write
            ids, counts = ids[writable], counts[writable]
            subtracted = sampling.presence_penalty * (counts > 0) + sampling.frequency_penalty * counts
            places.append(index * vocab + ids)
            terms.append(np.stack([np.full(len(ids), sampling.repetition_penalty), subtracted], dtype=np.float32))
        if not places:
            return
        flat, at = logits.view(-1), upload(np.concatenate(places), logits.device)
        repetition, subtract = upload(np.concatenate(terms, axis=1), logits.device, torch.float32)
        own = flat[at]
        flat.index_copy_(0, at, torch.where(own < 0, own * repetition, own / repetition) - subtract)
