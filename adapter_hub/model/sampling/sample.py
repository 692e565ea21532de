"""Sampling a token at a temperature, after top-k, top-p and min-p."""

import random
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from adapter_hub.core.jobs import Sampling
from adapter_hub.model.device import upload

# A row of settings, in float32. A greedy row's temperature is 0, and a row whose limit is 0 is padding.
TEMPERATURE, TRUNCATION_TEMPERATURE, TOP_K, TOP_P, MIN_P, UNIFORM, VOCAB_LIMIT = range(7)
SETTINGS = 7
GREEDY_BELOW = 1e-5
_UNLIMITED = 1 << 30
_LIKELY = 256  # on a CPU, the tokens to rank before paying for a sort of the whole vocabulary
_unseeded = np.random.default_rng()

Sample = Callable[[Tensor, np.ndarray], Tensor]  # logits and settings, to a token for each row


class SamplingKernels(Protocol):
    """Sampling whose inputs are all on the device, so that a graph can hold it."""

    def penalize(self, logits: Tensor, input_ids: Tensor, entries: Tensor, table: Tensor, strengths: Tensor) -> None:
        """As `Penalties.apply`. `table` has each row's first entry, its entries, and whether its token is awaited."""

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        """A token for each row. Unlike the function `sample`, it handles greedy rows and vocabulary limits."""


def fixed_settings(sampling: Sampling, vocab_limit: int | None = None) -> bytes:
    """A sequence's row of settings, without the random number."""
    temperature = sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0
    truncation_temperature = 1 if sampling.temperature_last else temperature
    top_k = sampling.top_k if 0 < sampling.top_k < _UNLIMITED else _UNLIMITED
    row = [temperature, truncation_temperature, top_k, sampling.top_p, sampling.min_p, 1, vocab_limit or _UNLIMITED]
    return np.array(row, np.float32).tobytes()


def step_settings(fixed: Sequence[bytes], seeds: Sequence[int | None], positions: Sequence[int]) -> np.ndarray:
    """[rows, SETTINGS], with a random number in (0, 1] for each row that is not greedy.

    With a seed it depends on that and the position alone, so neither batching nor speculation moves it.
    """
    settings = np.frombuffer(bytearray().join(fixed), np.float32).reshape(-1, SETTINGS)
    sampled = settings[:, TEMPERATURE].nonzero()[0].tolist()
    if not sampled:
        return settings
    uniform = _unseeded.random(len(settings))
    for index in sampled:
        if seeds[index] is not None:
            uniform[index] = random.Random(f"{seeds[index]}/{positions[index]}").random()
    settings[:, UNIFORM] = np.maximum(1 - uniform, 1e-9)
    return settings


def settings_of(samplings: Sequence[Sampling], positions: Sequence[int]) -> np.ndarray:
    fixed = [fixed_settings(sampling) for sampling in samplings]
    return step_settings(fixed, [sampling.seed for sampling in samplings], positions)


def _nucleus_floor(probabilities: Tensor, top_k: Tensor, top_p: Tensor, candidates: int) -> Tensor:
    """The least probability that top-k and then top-p keep.  top_k, top_p: [rows, 1]."""
    vocab = probabilities.shape[1]
    ranked = probabilities.topk(min(candidates, vocab)).values
    cumulative = ranked.cumsum(1)
    last = ranked.gather(1, top_k.clamp(max=ranked.shape[1]) - 1)  # its equals are kept too
    mass = torch.where(top_k < vocab, (probabilities * (probabilities >= last)).sum(1, keepdim=True), 1)
    kept = torch.where(top_p < 1, (cumulative < top_p * mass).sum(1, keepdim=True) + 1, vocab).minimum(top_k)
    if probabilities.is_cpu and candidates < vocab and ((kept > candidates) & (kept < vocab)).any():
        return _nucleus_floor(probabilities, top_k, top_p, vocab)
    return torch.where(kept < vocab, ranked.gather(1, kept.clamp(max=ranked.shape[1]) - 1), 0)


def _truncate(logits: Tensor, settings: np.ndarray, columns: Tensor) -> tuple[Tensor, Tensor]:
    """The probabilities that truncation sees, and which tokens it rules out.  columns: [SETTINGS, rows, 1]."""
    vocab = logits.shape[1]
    probabilities = (logits / columns[TRUNCATION_TEMPERATURE]).softmax(1)
    floor = columns[MIN_P] * probabilities.amax(1, keepdim=True)
    top_ks = settings[(settings[:, TOP_K] < vocab) | (settings[:, TOP_P] < 1), TOP_K]
    if len(top_ks):
        # Only a CPU can look at whether a few candidates were enough without stalling.
        candidates = top_ks[top_ks < vocab].max(initial=_LIKELY) if logits.is_cpu else top_ks.max()
        floor = floor.maximum(_nucleus_floor(probabilities, columns[TOP_K].long(), columns[TOP_P], int(candidates)))
    return probabilities, probabilities < floor


def sampled_logprobs(logits: Tensor, settings: np.ndarray, sampled: Tensor) -> Tensor:
    """The distribution that `sampled` came from. A kernel may round the last token in where this would not."""
    columns = upload(settings, logits.device, torch.float32).T[..., None]
    ruled_out = _truncate(logits, settings, columns)[1].scatter_(1, sampled[:, None], False)
    return (logits / columns[TEMPERATURE]).masked_fill_(ruled_out, -torch.inf).log_softmax(1)


def sample(logits: Tensor, settings: np.ndarray) -> Tensor:
    """Samples a token for each row. No row may be greedy, and the vocabulary must be limited already."""
    vocab = logits.shape[1]
    columns = upload(settings, logits.device, torch.float32).T[..., None]
    probabilities, ruled_out = _truncate(logits, settings, columns)
    if (settings[:, TEMPERATURE] != settings[:, TRUNCATION_TEMPERATURE]).any():
        probabilities = (logits / columns[TEMPERATURE]).softmax(1)
    cumulative = probabilities.masked_fill_(ruled_out, 0).cumsum(1)
    sampled = torch.searchsorted(cumulative, columns[UNIFORM] * cumulative[:, -1:]).clamp(max=vocab - 1)
    # A parallel sum can round a step onto a token that was ruled out.
    return torch.where(probabilities.gather(1, sampled) > 0, sampled, argmax(probabilities)[:, None])[:, 0]


def argmax(logits: Tensor) -> Tensor:
    return torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)  # vectorised


def largest(logits: Tensor) -> Tensor:
    """Each row's largest logit, which is NaN if any is."""
    return torch.from_numpy(logits.numpy().max(1)) if logits.is_cpu else logits.amax(1)  # torch's wakes every thread
