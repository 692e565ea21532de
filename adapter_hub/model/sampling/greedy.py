"""When a step's tokens depend on nothing but each row's largest logit, a head may leave out the others."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from adapter_hub.model.sampling.draws import GREEDY_BELOW
from adapter_hub.model.sampling.rows import Row


class WithHead(Protocol):
    def head(self, hidden: Tensor, /) -> Tensor: ...


def _takes_the_largest(row: Row) -> bool:
    job, sampling = row.chunk.job, row.chunk.job.sampling
    reported = row.scoring or job.top_logprobs is not None or job.watch_ids
    penalized = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
    held_back = row.position + 1 - len(job.prompt) < job.min_tokens
    steered = penalized or held_back or sampling.logit_bias or row.chunk.allowed is not None
    return sampling.temperature < GREEDY_BELOW and not reported and not steered


def logits_to_sample(decoder: WithHead, hidden: Tensor, rows: Sequence[Row]) -> Tensor:
    """From the decoder's `shortlist`, if it has one and that cannot change an answer."""
    shortlist = getattr(decoder, "shortlist", None)
    if shortlist is None or not all(map(_takes_the_largest, rows)):
        return decoder.head(hidden)
    return shortlist(hidden, min(filter(None, (row.chunk.job.vocab_limit for row in rows)), default=None))
