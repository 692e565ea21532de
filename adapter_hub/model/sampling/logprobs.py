"""The log-probabilities that rows asked for: the model's own, or those that a token was sampled with."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from adapter_hub.core.jobs import Token
from adapter_hub.model.device import upload
from adapter_hub.model.sampling.draws import GREEDY_BELOW, sampled_logprobs, settings_of
from adapter_hub.model.sampling.rows import Row


def _wants_as_sampled(row: Row) -> bool:
    """A prompt's tokens were not sampled, and watched ones are compared between models."""
    job = row.chunk.job
    is_asked = job.sampling.logprobs_mode == "processed_logprobs" and job.top_logprobs is not None
    return is_asked and not row.scoring and not job.watch_ids


def show_as_sampled(logprobs: Tensor, logits: Tensor, ids: Tensor, rows: list[Row]) -> None:
    """Overwrites the rows of `logprobs` that ask for it. `logits` are after biases, penalties and grammars."""
    wanted = {index: row for index, row in enumerate(rows) if _wants_as_sampled(row)}
    drawn = {index: row for index, row in wanted.items() if row.chunk.job.sampling.temperature >= GREEDY_BELOW}
    if drawn:
        samplings, at = [row.chunk.job.sampling for row in drawn.values()], upload(list(drawn), logits.device)
        settings = settings_of(samplings, [row.position for row in drawn.values()], logits.shape[1])
        logprobs.index_copy_(0, at, sampled_logprobs(logits[at], settings, ids[at]))
    if greedy := [index for index in wanted if index not in drawn]:  # their token was certain
        at = upload(greedy, logits.device)
        logprobs.index_copy_(
            0, at, logits.new_full((len(at), logits.shape[1]), -torch.inf).scatter_(1, ids[at, None], 0)
        )


class Logprobs:
    """What rows asked to be told of their distributions, still on the device."""

    def __init__(self, logprobs: Tensor, ids: Tensor, rows: list[Row]) -> None:
        device, vocab = logprobs.device, logprobs.shape[1]
        self._top: dict[int, list[int]] = defaultdict(list)  # rows, by how many alternatives
        self._watched: dict[int, np.ndarray] = {}
        for index, row in enumerate(rows):
            job = row.chunk.job
            if job.top_logprobs:
                self._top[min(job.top_logprobs, vocab)].append(index)
            if job.watch_ids and not row.scoring:
                self._watched[index] = index * vocab + np.array(job.watch_ids)
        self.results = [logprobs.gather(1, ids[:, None])]
        self._ranked = [
            index for index, row in enumerate(rows) if row.scoring and row.chunk.job.top_logprobs is not None
        ]
        if self._ranked:
            self.results.append((logprobs > self.results[0]).sum(1, dtype=torch.float32))
        for count, indices in self._top.items():
            self.results += (logprobs if len(indices) == len(rows) else logprobs[upload(indices, device)]).topk(count)
        if self._watched:
            self.results.append(logprobs.view(-1)[upload(np.concatenate(list(self._watched.values())), device)])

    def fill(self, tokens: list[Token], results: Iterator[np.ndarray]) -> None:
        for token, logprob in zip(tokens, next(results).tolist(), strict=True):
            token.logprob = logprob
        likelier = next(results).tolist() if self._ranked else []
        for index in self._ranked:
            tokens[index].rank = int(likelier[index]) + 1
        for count, indices in self._top.items():
            values, ids = next(results).reshape(-1, count), next(results).reshape(-1, count).astype(np.int64)
            for index, own_ids, own_values in zip(indices, ids.tolist(), values.tolist(), strict=True):
                tokens[index].top = list(zip(own_ids, own_values, strict=True))
        watched = iter(next(results).tolist() if self._watched else ())
        for index, places in self._watched.items():
            tokens[index].watched = list(islice(watched, len(places)))
