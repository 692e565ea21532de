"""The end of a step: from logits to each chunk's tokens, with one copy to the host and no wait before `collect`."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from adapter_hub.core.jobs import Job, Sampling, Token
from adapter_hub.core.steps import Outcome
from adapter_hub.model.batch import Batch
from adapter_hub.model.device import Download, upload
from adapter_hub.model.sampling.logprobs import Logprobs, show_as_sampled
from adapter_hub.model.sampling.processors import LogitsProcessor, VocabularyLimit, default_processors
from adapter_hub.model.sampling.rows import Rows, wanted_rows
from adapter_hub.model.sampling.sample import (
    TEMPERATURE,
    Sample,
    argmax,
    fixed_settings,
    largest,
    sample,
    step_settings,
)

LOGIT_ROWS = 96  # rows of logits alive at once, so that scoring never takes length times vocabulary


class _SequenceState(NamedTuple):
    """What is worked out once for a sequence."""

    job: Job | None
    settings: bytes
    seed: int | None
    reports: bool  # log-probabilities
    processor_states: tuple[Any, ...]


class SamplingPlan:
    """What is to be done with the logits of some rows."""

    def __init__(self, rows: Rows, sequences: list[_SequenceState], processors: list[LogitsProcessor[Any]]) -> None:
        self.rows = rows
        self._sequences, self._processors = sequences, processors

    def __getitem__(self, part: slice) -> "SamplingPlan":
        return SamplingPlan(self.rows[part], self._sequences[part], self._processors)

    @cached_property
    def settings(self) -> np.ndarray:
        fixed = [sequence.settings for sequence in self._sequences]
        return step_settings(fixed, [sequence.seed for sequence in self._sequences], self.rows.positions)

    @cached_property
    def sampled(self) -> np.ndarray:
        """The rows that are not greedy."""
        return self.settings[:, TEMPERATURE].nonzero()[0]

    @cached_property
    def reports(self) -> bool:
        return any(sequence.reports for sequence in self._sequences)

    @cached_property
    def active(self) -> dict[LogitsProcessor[Any], dict[int, Any]]:
        """The processors that change any row, in order, each with its rows."""
        columns = zip(*[sequence.processor_states for sequence in self._sequences], strict=True)
        found = {one: one.active(self.rows, states) for one, states in zip(self._processors, columns, strict=False)}
        return {processor: rows for processor, rows in found.items() if rows}

    def needs_only(self, *kinds: type[LogitsProcessor[Any]]) -> bool:
        """Whether nothing is reported, and no other processors are active."""
        return not self.reports and all(type(processor) in kinds for processor in self.active)

    @property
    def takes_the_largest(self) -> bool:
        """Whether each row's token is its largest logit below its vocabulary limit, and nothing else is wanted."""
        return self.needs_only(VocabularyLimit) and not len(self.sampled)


class _Part(NamedTuple):
    picked: slice | list[int]  # which of the downloaded rows are wanted
    logprobs: Logprobs | None


class PendingOutcomes:
    """A launched step: its results on their way to the host."""

    def __init__(self, batch: Batch, rows: Rows, parts: list[_Part], results: Tensor, lengths: list[int]) -> None:
        """`results` has, end to end for each part, its rows' largest logits, their tokens and any log-probabilities."""
        self._chunks = len(batch.chunks)
        self._owners = rows.owners
        self._scoring = rows.scoring
        self._parts, self._lengths = parts, lengths
        self._download = Download(results)

    @classmethod
    def of_graph(cls, batch: Batch, rows: Rows, results: Tensor) -> "PendingOutcomes":
        """For results that cover every row of a padded batch."""
        return cls(batch, rows, [_Part(rows.places, None)], results, [batch.padded, batch.padded])

    def _results(self) -> Iterator[np.ndarray]:
        flat = self._download.wait()
        return (flat[first:last] for first, last in pairwise(accumulate(self._lengths, initial=0)))

    def collect(self) -> list[Outcome]:
        results = self._results()
        tokens: list[Token] = []
        finite: list[bool] = []
        for picked, logprobs in self._parts:
            finite += np.isfinite(next(results)[picked]).tolist()
            own = list(map(Token, next(results)[picked].astype(np.int64).tolist()))
            if logprobs:
                logprobs.fill(own, results)
            tokens += own
        outcomes = [Outcome([], []) for _ in range(self._chunks)]
        for owner, token, scoring, is_finite in zip(self._owners, tokens, self._scoring, finite, strict=True):
            if not is_finite:
                outcomes[owner].finite = False
            elif scoring:
                outcomes[owner].scores.append(token)
            else:
                outcomes[owner].tokens.append(token)
        return outcomes


class Sampler:
    """Runs the logits processors and samples, keeping each sequence's state between steps."""

    def __init__(self, sample: Sample = sample) -> None:
        self.sample = sample
        self._processors = default_processors()
        self._sequences: dict[int, _SequenceState] = {}
        unused = (None,) * len(self._processors)
        self._scored = _SequenceState(None, fixed_settings(Sampling()), None, True, unused)

    def release(self, key: int) -> None:
        self._sequences.pop(key, None)

    def _start(self, job: Job) -> _SequenceState:
        settings = fixed_settings(job.sampling, job.vocab_limit)
        reports = job.top_logprobs is not None or bool(job.watch_ids)
        states = tuple(processor.start(job) for processor in self._processors)
        return _SequenceState(job, settings, job.sampling.seed, reports, states)

    def plan(self, batch: Batch) -> SamplingPlan:
        rows = wanted_rows(batch)
        known = self._sequences
        sequences = []
        for chunk, scoring in zip(rows.chunks, rows.scoring, strict=True):
            sequence = known.get(chunk.key)
            if scoring:
                sequence = self._scored
            elif sequence is None or sequence.job is not chunk.job:
                sequence = known[chunk.key] = self._start(chunk.job)
            sequences.append(sequence)
        return SamplingPlan(rows, sequences, self._processors)

    def launch(
        self, batch: Batch, plan: SamplingPlan, logits_of: Callable[[slice, SamplingPlan], Tensor]
    ) -> tuple[PendingOutcomes, list[Tensor]]:
        """Queues a step's sampling. Returns its pending outcomes, and the tokens on the device, in parts.

        `logits_of` takes a slice of rows and its plan.
        """
        results: list[Tensor] = []
        parts, all_ids = [], []
        for first in range(0, len(plan.rows), LOGIT_ROWS):
            rows = slice(first, first + LOGIT_ROWS)
            own = plan if len(plan.rows) <= LOGIT_ROWS else plan[rows]
            logits = logits_of(rows, own).float().contiguous()
            results.append(largest(logits))
            ids, logprobs = self._process(logits, own, batch.input_ids)
            results += [ids, *(logprobs.results if logprobs else ())]
            parts.append(_Part(slice(None), logprobs))
            all_ids.append(ids)
        flat = [result.flatten() for result in results]
        joined = torch.cat(flat) if flat else batch.input_ids[:0]  # token ids are exact in float32
        return PendingOutcomes(batch, plan.rows, parts, joined, [len(result) for result in flat]), all_ids

    def _process(self, logits: Tensor, plan: SamplingPlan, input_ids: Tensor) -> tuple[Tensor, Logprobs | None]:
        raw = logits.log_softmax(1) if plan.reports else None
        for processor, active in plan.active.items():
            processor.apply(logits, plan.rows, active, input_ids)
        ids = self._choose(logits, plan)
        if raw is None:
            return ids, None
        show_as_sampled(raw, logits, ids, plan.rows, plan.settings)
        return ids, Logprobs(raw, ids, plan.rows)

    def _choose(self, logits: Tensor, plan: SamplingPlan) -> Tensor:
        device, rows, sampled = logits.device, plan.rows, plan.sampled
        if len(sampled) == len(rows):
            return self.sample(logits, plan.settings)
        ids = argmax(logits)
        if len(sampled):
            at = upload(sampled, device)
            ids.index_copy_(0, at, self.sample(logits[at], plan.settings[sampled]))
        scored = [index for index, scoring in enumerate(rows.scoring) if scoring]
        if scored:
            known = [rows.chunks[index].history[rows.positions[index] + 1] for index in scored]
            ids.index_copy_(0, upload(scored, device), upload(known, device))
        return ids
