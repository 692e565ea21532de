"""The end of a step: from logits to each chunk's tokens, waiting for the device just once."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from adapter_hub.core.jobs import Token
from adapter_hub.core.steps import Chunk, Outcome
from adapter_hub.model.device import upload
from adapter_hub.model.sampling.draws import GREEDY_BELOW, Draw, argmax, draw, settings_of
from adapter_hub.model.sampling.logprobs import Logprobs, show_as_sampled
from adapter_hub.model.sampling.penalties import Penalties
from adapter_hub.model.sampling.restrictions import add_biases, apply_grammars, limit_vocabulary
from adapter_hub.model.sampling.rows import Row

LOGIT_ROWS = 96  # rows of logits alive at once, so that scoring never takes length times vocabulary


def _download(tensors: list[Tensor]) -> Iterator[np.ndarray]:
    """In one copy. Token ids are exact in float32."""
    flat = torch.cat([tensor.flatten() for tensor in tensors]).cpu().numpy()
    first = 0
    for tensor in tensors:
        yield flat[first : (first := first + tensor.numel())]


class Sampler:
    def __init__(self, draw: Draw = draw) -> None:
        self.draw = draw
        self._penalties = Penalties()

    def release(self, key: int) -> None:
        self._penalties.release(key)

    def outcomes(self, chunks: list[Chunk], rows: list[Row], logits_of: Callable[[slice], Tensor]) -> list[Outcome]:
        """One for each chunk. `logits_of` gives the logits of a slice of `rows`."""
        queued: list[Tensor] = []
        parts = []
        for first in range(0, len(rows), LOGIT_ROWS):
            part = slice(first, first + LOGIT_ROWS)
            parts.append((rows[part], self._queue(logits_of(part).float().contiguous(), rows[part], queued)))
        results = _download(queued)
        outcomes = {chunk.key: Outcome() for chunk in chunks}
        for own_rows, logprobs in parts:
            finite = np.isfinite(next(results)).tolist()
            tokens = [Token(int(token)) for token in next(results).tolist()]
            if logprobs:
                logprobs.fill(tokens, results)
            for row, token, is_finite in zip(own_rows, tokens, finite, strict=True):
                outcome = outcomes[row.chunk.key]
                outcome.finite &= is_finite
                if is_finite:
                    (outcome.scores if row.scoring else outcome.tokens).append(token)
        return list(outcomes.values())

    def _queue(self, logits: Tensor, rows: list[Row], queued: list[Tensor]) -> Logprobs | None:
        """Adds to `queued` each row's largest logit, its token, and any log-probabilities."""
        queued.append(logits.amax(1))
        wanted = any(row.scoring or row.chunk.job.top_logprobs is not None or row.chunk.job.watch_ids for row in rows)
        own = logits.log_softmax(1) if wanted else None
        add_biases(logits, rows)
        self._penalties.apply(logits, rows)
        limit_vocabulary(logits, rows)
        apply_grammars(logits, rows)
        queued.append(ids := self._choose(logits, rows))
        if own is None:
            return None
        show_as_sampled(own, logits, ids, rows)
        logprobs = Logprobs(own, ids, rows)
        queued += logprobs.results
        return logprobs

    def _choose(self, logits: Tensor, rows: list[Row]) -> Tensor:
        device, vocab = logits.device, logits.shape[1]
        drawn = {
            index: row
            for index, row in enumerate(rows)
            if not row.scoring and row.chunk.job.sampling.temperature >= GREEDY_BELOW
        }
        if not drawn:
            ids = argmax(logits)
        else:
            samplings = [row.chunk.job.sampling for row in drawn.values()]
            settings = settings_of(samplings, [row.position for row in drawn.values()], vocab)
            if len(drawn) == len(rows):
                return self.draw(logits, settings)
            indices = upload(list(drawn), device)
            ids = argmax(logits).index_copy_(0, indices, self.draw(logits[indices], settings))
        if known := {index: row.chunk.history[row.position + 1] for index, row in enumerate(rows) if row.scoring}:
            ids.index_copy_(0, upload(list(known), device), upload(list(known.values()), device))
        return ids
