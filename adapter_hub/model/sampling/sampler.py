"""From logits to tokens, for all of a step's rows at once."""

import random
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from adapter_hub.core.jobs import Sampling, Token
from adapter_hub.core.steps import Chunk
from adapter_hub.model.kernels.attention import upload

_LIKELY = 256  # on a CPU, the tokens to rank before paying for a sort of the whole vocabulary
_GREEDY_BELOW = 1e-5


@dataclass(slots=True)
class Row:
    """One position whose logits are wanted, either to score the known next token or to choose one."""

    chunk: Chunk
    position: int
    scoring: bool


def _penalize(logits: Tensor, row: Row) -> None:
    chunk, sampling, device = row.chunk, row.chunk.job.sampling, logits.device
    if sampling.logit_bias:
        biases = upload(list(sampling.logit_bias.values()), device, logits.dtype)
        logits.index_add_(0, upload(list(sampling.logit_bias), device), biases)
    if sampling.repetition_penalty == 1 and not (sampling.presence_penalty or sampling.frequency_penalty):
        return
    history = (chunk.history + chunk.draft)[: row.position + 1]
    if sampling.repetition_penalty != 1:
        ids = upload([token for token in set(history) if token < len(logits)], device)
        seen, penalty = logits[ids], sampling.repetition_penalty
        logits[ids] = torch.where(seen < 0, seen * penalty, seen / penalty)
    if counts := Counter(history[len(chunk.job.prompt) :]):
        penalties = [-sampling.presence_penalty - sampling.frequency_penalty * count for count in counts.values()]
        logits.index_add_(0, upload(list(counts), device), upload(penalties, device, logits.dtype))


def _restrict(logits: Tensor, chunk: Chunk) -> None:
    if chunk.job.vocab_limit is not None and chunk.job.vocab_limit < len(logits):
        logits[chunk.job.vocab_limit :] = -torch.inf
    if chunk.allowed is not None:
        bits = np.unpackbits(np.frombuffer(chunk.allowed, np.uint8), count=len(logits), bitorder="little")
        logits.masked_fill_(upload(bits == 0, logits.device, torch.bool), -torch.inf)


def _nucleus_floor(probabilities: Tensor, top_k: Tensor, top_p: Tensor, candidates: int) -> Tensor:
    """The least probability that top-k and then top-p keep.  top_k, top_p: [rows, 1]."""
    vocab = probabilities.shape[1]
    ranked = probabilities.topk(min(candidates, vocab)).values
    running = ranked.cumsum(1)
    mass = torch.where(top_k < vocab, running.gather(1, top_k.clamp(max=ranked.shape[1]) - 1), 1)
    kept = torch.where(top_p < 1, (running < top_p * mass).sum(1, keepdim=True) + 1, vocab).minimum(top_k)
    if candidates < vocab and ((kept > candidates) & (kept < vocab)).any():
        return _nucleus_floor(probabilities, top_k, top_p, vocab)
    return torch.where(kept < vocab, ranked.gather(1, kept.clamp(max=ranked.shape[1]) - 1), 0)


def draw(logits: Tensor, samplings: list[Sampling], positions: list[int]) -> Tensor:
    """The random number depends on the seed and position alone, so neither batching nor speculation moves it."""
    vocab = logits.shape[1]
    top_ks = [s.top_k if 0 < s.top_k < vocab else vocab for s in samplings]
    uniforms = [random.Random(f"{s.seed}/{at}").random() for s, at in zip(samplings, positions, strict=True)]
    columns = [[s.temperature for s in samplings], [s.top_p for s in samplings], [s.min_p for s in samplings]]
    temperature, top_p, min_p, uniform = upload([*columns, uniforms], logits.device, torch.float32)[..., None]
    probabilities = (logits / temperature).softmax(1)
    floor = min_p * probabilities.amax(1, keepdim=True)
    if any(s.top_p < 1 for s in samplings) or min(top_ks) < vocab:
        candidates = vocab if logits.is_cuda else max([_LIKELY, *(k for k in top_ks if k < vocab)])
        top_k = upload(top_ks, logits.device)[:, None]
        floor = floor.maximum(_nucleus_floor(probabilities, top_k, top_p, candidates))
    probabilities.masked_fill_(probabilities < floor, 0)
    running = probabilities.cumsum(1)
    drawn = torch.searchsorted(running, (1 - uniform).clamp(min=1e-9) * running[:, -1:]).clamp(max=vocab - 1)
    # A parallel sum can round a step onto a token that was ruled out.
    return torch.where(probabilities.gather(1, drawn) > 0, drawn, _argmax(probabilities)[:, None])[:, 0]


def _argmax(logits: Tensor) -> Tensor:
    return logits.argmax(1) if logits.is_cuda else torch.from_numpy(logits.numpy().argmax(1))  # vectorised


class Readout:
    """Queues the work for some rows on the device; `collect` is the first call that waits for it."""

    def __init__(self, logits: Tensor, rows: list[Row]) -> None:
        self.rows = rows
        device, jobs = logits.device, [row.chunk.job for row in rows]
        self._finite = logits.amax(1).isfinite()
        wanted = any(row.scoring for row in rows) or any(j.top_logprobs is not None or j.watch_ids for j in jobs)
        logprobs = logits.log_softmax(1) if wanted else None
        for index, row in enumerate(rows):
            if not row.scoring:
                _penalize(logits[index], row)
                _restrict(logits[index], row.chunk)
        self._ids = _argmax(logits)
        random_rows = [
            i for i, row in enumerate(rows) if not row.scoring and jobs[i].sampling.temperature >= _GREEDY_BELOW
        ]
        if random_rows:
            chosen = upload(random_rows, device)
            samplings = [jobs[i].sampling for i in random_rows]
            self._ids[chosen] = draw(logits[chosen], samplings, [rows[i].position for i in random_rows])
        if known := {i: row.chunk.history[row.position + 1] for i, row in enumerate(rows) if row.scoring}:
            self._ids[upload(list(known), device)] = upload(list(known.values()), device)

        self._logprobs = None
        self._top: dict[int, tuple[Tensor, Tensor]] = {}
        self._watched: dict[int, Tensor] = {}
        if logprobs is None:
            return
        self._logprobs = logprobs.gather(1, self._ids[:, None])[:, 0]
        for index, job in enumerate(jobs):
            if job.top_logprobs:
                self._top[index] = logprobs[index].topk(min(job.top_logprobs, logprobs.shape[1]))
            if job.watch_ids and not rows[index].scoring:
                self._watched[index] = logprobs[index, upload(job.watch_ids, device)]

    def collect(self) -> list[Token | None]:
        """None stands for a row whose logits were not finite."""
        tokens = [Token(token) for token in self._ids.tolist()]
        if self._logprobs is not None:
            for token, logprob in zip(tokens, self._logprobs.tolist(), strict=True):
                token.logprob = logprob
        for index, (values, ids) in self._top.items():
            tokens[index].top = list(zip(ids.tolist(), values.tolist(), strict=True))
        for index, watched in self._watched.items():
            tokens[index].watched = watched.tolist()
        return [token if finite else None for token, finite in zip(tokens, self._finite.tolist(), strict=True)]
