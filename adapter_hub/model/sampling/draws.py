"""Drawing a token at a temperature, after top-k, top-p and min-p."""

import random
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from adapter_hub.core.jobs import Sampling
from adapter_hub.model.device import upload

Draw = Callable[[Tensor, np.ndarray], Tensor]  # logits and `settings_of`, to a token for each row
GREEDY_BELOW = 1e-5
_LIKELY = 256  # on a CPU, the tokens to rank before paying for a sort of the whole vocabulary


def settings_of(samplings: Sequence[Sampling], positions: Sequence[int], vocab: int) -> np.ndarray:
    """[rows, 6]: temperature, the temperature that truncation sees, top-k, top-p, min-p, a share.

    The random share depends on the seed and position alone, so neither batching nor speculation moves it.
    """
    rows = [
        (
            sampling.temperature,
            1 if sampling.temperature_last else sampling.temperature,
            sampling.top_k if 0 < sampling.top_k < vocab else vocab,
            sampling.top_p,
            sampling.min_p,
            max(1 - random.Random(f"{sampling.seed}/{position}").random(), 1e-9),
        )
        for sampling, position in zip(samplings, positions, strict=True)
    ]
    return np.array(rows, np.float32)


def _nucleus_floor(probabilities: Tensor, top_k: Tensor, top_p: Tensor, candidates: int) -> Tensor:
    """The least probability that top-k and then top-p keep.  top_k, top_p: [rows, 1]."""
    vocab = probabilities.shape[1]
    ranked = probabilities.topk(min(candidates, vocab)).values
    running = ranked.cumsum(1)
    last = ranked.gather(1, top_k.clamp(max=ranked.shape[1]) - 1)  # its equals are kept too
    mass = torch.where(top_k < vocab, (probabilities * (probabilities >= last)).sum(1, keepdim=True), 1)
    kept = torch.where(top_p < 1, (running < top_p * mass).sum(1, keepdim=True) + 1, vocab).minimum(top_k)
    if probabilities.is_cpu and candidates < vocab and ((kept > candidates) & (kept < vocab)).any():
        return _nucleus_floor(probabilities, top_k, top_p, vocab)
    return torch.where(kept < vocab, ranked.gather(1, kept.clamp(max=ranked.shape[1]) - 1), 0)


def _truncate(logits: Tensor, settings: np.ndarray, columns: Tensor) -> tuple[Tensor, Tensor]:
    """The probabilities that truncation sees, and which tokens it rules out.  columns: [6, rows, 1]."""
    vocab, (_, heat, top_k, top_p, min_p, _) = logits.shape[1], columns
    probabilities = (logits / heat).softmax(1)
    floor = min_p * probabilities.amax(1, keepdim=True)
    top_ks = settings[(settings[:, 2] < vocab) | (settings[:, 3] < 1), 2]
    if len(top_ks):
        # Only a CPU can look at whether a few candidates were enough without stalling.
        candidates = top_ks[top_ks < vocab].max(initial=_LIKELY) if logits.is_cpu else top_ks.max()
        floor = floor.maximum(_nucleus_floor(probabilities, top_k.long(), top_p, int(candidates)))
    return probabilities, probabilities < floor


def sampled_logprobs(logits: Tensor, settings: np.ndarray, drawn: Tensor) -> Tensor:
    """The distribution that `drawn` came from. A kernel may round the last token in where this would not."""
    columns = upload(settings, logits.device, torch.float32).T[..., None]
    ruled_out = _truncate(logits, settings, columns)[1].scatter_(1, drawn[:, None], False)
    return (logits / columns[0]).masked_fill_(ruled_out, -torch.inf).log_softmax(1)


def draw(logits: Tensor, settings: np.ndarray) -> Tensor:
    vocab, columns = logits.shape[1], upload(settings, logits.device, torch.float32).T[..., None]
    temperature, share = columns[0], columns[5]
    probabilities, ruled_out = _truncate(logits, settings, columns)
    if (settings[:, 0] != settings[:, 1]).any():
        probabilities = (logits / temperature).softmax(1)
    running = probabilities.masked_fill_(ruled_out, 0).cumsum(1)
    drawn = torch.searchsorted(running, share * running[:, -1:]).clamp(max=vocab - 1)
    # A parallel sum can round a step onto a token that was ruled out.
    return torch.where(probabilities.gather(1, drawn) > 0, drawn, argmax(probabilities)[:, None])[:, 0]


def argmax(logits: Tensor) -> Tensor:
    return torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)  # vectorised
