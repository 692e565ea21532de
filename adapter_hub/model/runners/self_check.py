"""A runner proves itself against the model's own uncached forward before it serves.

The truth is that forward in float32. What the served precision costs the same forward sets the
limit, because it differs tenfold between models: Qwen2.5's large key biases magnify rounding.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from adapter_hub.core.adapters import BaseInfo
from adapter_hub.core.jobs import Sampling
from adapter_hub.core.steps import Chunk, LaunchedStep, StateSlots, blocks_for
from adapter_hub.errors import DeviceLost
from adapter_hub.model.device import check_alive, on_device
from adapter_hub.model.lora.patches import adapter_patches, patched
from adapter_hub.model.lora.weights import AdapterWeights
from adapter_hub.model.runners.float32 import in_float32
from adapter_hub.model.runners.packed import Decoder, PackedRunner
from adapter_hub.model.runners.probes import installed, probe_job, probe_tokens, probe_weights
from adapter_hub.model.runners.stock import StockRunner
from adapter_hub.model.sampling.sample import Sample, sample, settings_of

log = logging.getLogger(__name__)
Forward = Callable[[str | None, Tensor], Tensor]  # a probe's name and token ids, to logits
Step = list[tuple[int, int, int]]  # for each chunk: its sequence, start and end

_RANKS = {"probe-a": 4, "probe-b": 24}
_SEQUENCES = ("probe-a", None, "probe-b")
_DECODED = 3  # steps of one token each
_SAMPLED_PROMPT, _SAMPLED_STEPS = 4, 2  # tokens
_SHORTLISTED = [1, 2, 3, 9, 6]  # rows in a call; between them, a tile of each height
_SAMPLED = (
    (None, Sampling(presence_penalty=-100)),  # repeats its first token, if that is counted while it is awaited
    ("probe-b", Sampling(1.5, top_k=40, top_p=0.95, seed=1)),
    ("probe-b", Sampling(1.0, repetition_penalty=1.5, frequency_penalty=0.5, seed=2)),
)
# Distances are mean differences in log-probability.
_MARGIN = 2.5  # times what the precision costs
_FLOOR = 0.01  # for sums in another order, and for the CPU kernel's 16-bit storage and matmuls
_MOST_DRIFT = 0.25  # of the way towards another sequence's truth, beyond the model's own drift
_USUAL_COST = {"float16": 0.03, "bfloat16": 0.08}  # on SmolLM2; for a model that float32 does not suit


def check_length(info: BaseInfo) -> int:
    """The probe sequences' length: many blocks, and on a GPU several attention spans. It is shorter on a CPU."""
    return max(24, min(info.context, 83 if info.device == "cpu" else 275))


def check_blocks(info: BaseInfo) -> int:
    return len(_SEQUENCES) * blocks_for(check_length(info))


def probe_adapters(info: BaseInfo) -> dict[str, AdapterWeights]:
    adapters = {name: probe_weights(info, rank, seed=rank, strength=0.4) for name, rank in _RANKS.items()}
    adapters["probe-b"].parameters.clear()  # steps with LoRA on experts are not replayed, and graphs need checking too
    return adapters


def own_forward(model: Any, info: BaseInfo) -> Forward:
    patches = {name: adapter_patches(model, info, weights)[0] for name, weights in probe_adapters(info).items()}

    def forward(name: str | None, ids: Tensor) -> Tensor:
        with patched(patches[name] if name else {}):
            return model(input_ids=ids, use_cache=False).logits

    return forward


@dataclass(frozen=True)
class Verdict:
    failure: str | None
    distance: float = torch.nan  # of the comparison that came nearest to its limit
    limit: float = torch.nan


class SelfCheck:
    def __init__(self, model: Any, info: BaseInfo, forward: Forward) -> None:
        self._info = info
        self._device = torch.device(info.device)
        self._tokens = probe_tokens(check_length(info), info.vocab)
        self._watched = list(range(0, info.vocab, max(1, info.vocab // 256)))
        self._truth = self._own = self._logprobs(forward)  # [sequences, positions, watched]
        self._cost = torch.zeros(self._own.shape[:2])
        if info.dtype == "float32":
            return
        try:
            with in_float32(model):
                self._truth = self._logprobs(forward)
            self._cost = (self._own - self._truth).abs().mean(2)
        except (RuntimeError, TypeError) as error:
            log.warning("The self-check takes a fixed limit, since the model does not run in float32: %s", error)
            self._cost += _USUAL_COST[info.dtype]

    def _logprobs(self, forward: Forward) -> Tensor:
        ids = torch.tensor([self._tokens], device=self._device)
        with on_device(self._device):
            each = [forward(name, ids)[0].float().log_softmax(1)[:, self._watched] for name in _SEQUENCES]
        return torch.stack(each).cpu()

    def verdict(self, runner: PackedRunner | StockRunner, step_rows: Iterable[int] = ()) -> Verdict:
        """Checks a runner. `step_rows` are step sizes that run code of their own, and need a paged KV cache."""
        passed = []
        try:
            with installed(runner, probe_adapters(self._info)):
                for verdict in self._verdicts(runner, step_rows):
                    if verdict.failure:
                        return verdict
                    passed.append(verdict)
                if runner.capacity.overlaps and self._generate(runner, True) != self._generate(runner, False):
                    return Verdict("it samples other tokens when steps overlap than when each waits for the last")
            if runner.sampler.sample is not sample and not _samples_agree(runner.sampler.sample, self._info):
                return Verdict("it samples other tokens than torch does")
            if isinstance(runner, PackedRunner) and not _shortlist_agrees(runner.decoder, self._info):
                return Verdict("its shortlist for greedy decoding misses the head's largest logit")
        except DeviceLost:
            raise
        except Exception as error:
            check_alive(self._device)
            return Verdict(f"it raised {error!r}")
        finally:
            for key in range(len(_SEQUENCES)):
                runner.release(key)
        return max(passed, key=lambda verdict: verdict.distance / verdict.limit)

    def _verdicts(self, runner: PackedRunner | StockRunner, step_rows: Iterable[int]) -> Iterator[Verdict]:
        length = len(self._tokens)
        prompt = length - _DECODED
        # The middle sequence is decoding while the others still prefill, at cuts inside blocks.
        cuts = [(0, 11, prompt), (0, prompt - 1, prompt), (0, prompt // 2 + 1, prompt)]
        prefilling = [[(key, own[turn], own[turn + 1]) for key, own in enumerate(cuts)] for turn in range(2)]
        decoding = [[(key, at, at + 1) for key in range(len(cuts))] for at in range(prompt, length)]
        has_graphs = getattr(runner, "graphs", None) is not None
        first_key = 1 if has_graphs and self._info.parameters else 0  # see probe_adapters
        if first_key:
            decoding = [part for step in decoding for part in (step[:first_key], step[first_key:])]
        yield from self._judge(runner, "reading a mixed batch", prefilling)
        keys = range(first_key, len(cuts))
        if (
            runner.capacity.states and has_graphs
        ):  # a recurrent state cannot go back, so each of these rows is the next token
            for rows in step_rows:
                step = [(keys[row % len(keys)], prompt, prompt + 1) for row in range(rows)]
                yield from self._judge(runner, f"decoding {rows} rows", [step], keep_states=True)
            step_rows = ()
        yield from self._judge(runner, "decoding a mixed batch", decoding)
        reached = dict.fromkeys(keys, 0)
        for rows in step_rows:  # the last tokens again, over the keys and values already stored
            shares = {key: min(len(range(turn, rows, len(keys))), length) for turn, key in enumerate(keys)}
            step = [(key, length - share, length) for key, share in shares.items() if share]
            if runner.capacity.states:  # or from the start again, where each step goes on from the one before
                step = [(key, reached[key], min(reached[key] + end - start, length)) for key, start, end in step]
                step = [(key, start, end) for key, start, end in step if start < end]
                reached |= {key: end for key, _, end in step}
            yield from self._judge(runner, f"in a step of {rows} rows" if rows > 1 else "alone", [step])

    def _chunk(self, key: int, start: int, end: int) -> Chunk:
        """A chunk of one token and then draft tokens, so that every position reports its log-probabilities."""
        job = probe_job(_SEQUENCES[key], self._tokens[: start + 1], watch_ids=self._watched)
        return Chunk(key, job, job.prompt, start, start + 1, self._blocks(key), draft=self._tokens[start + 1 : end])

    def _blocks(self, key: int) -> list[int]:
        return list(range(key, check_blocks(self._info), len(_SEQUENCES)))[::-1]

    def _generate(self, runner: PackedRunner | StockRunner, overlapped: bool) -> list[list[int]]:
        """The tokens of a few steps, which must not depend on `overlapped`.

        Overlapped, tokens stay on the device, and graphs do the sampling. Otherwise they come back to the host,
        and a watched token makes the logits processors run outside any graph.
        """
        prompt, limit = self._tokens[:_SAMPLED_PROMPT], self._info.vocab // 2
        options = {"vocab_limit": limit, "watch_ids": () if overlapped else (0,)}
        jobs = [probe_job(digest, prompt, sampling=sampling, **options) for digest, sampling in _SAMPLED]
        histories = [prompt.copy() for _ in jobs]
        chunks = [Chunk(key, job, histories[key], 0, len(prompt), self._blocks(key)) for key, job in enumerate(jobs)]

        def take(step: LaunchedStep) -> None:
            for history, outcome in zip(histories, step.collect(), strict=True):
                history += [token.id for token in outcome.tokens]

        in_flight: LaunchedStep = runner.launch(chunks)
        for at in range(len(prompt), len(prompt) + _SAMPLED_STEPS):
            if not overlapped:
                take(in_flight)
            launched = runner.launch(
                [replace(chunk, start=at, end=at + 1, awaits_token=overlapped) for chunk in chunks]
            )
            if overlapped:
                take(in_flight)
            in_flight = launched
        take(in_flight)
        return histories

    def _judge(
        self, runner: PackedRunner | StockRunner, when: str, steps: list[Step], keep_states: bool = False
    ) -> Iterator[Verdict]:
        seen: dict[int, dict[int, Any]] = {}
        for step in steps:
            chunks = [self._chunk(*one) for one in step]
            for chunk in chunks if keep_states else ():
                chunk.state = StateSlots(source=chunk.key, target=len(_SEQUENCES))  # a slot that no probe reads
            outcomes = runner.launch(chunks).collect()
            for (key, start, _), outcome in zip(step, outcomes, strict=True):
                if not outcome.finite:
                    yield Verdict(f"{when}, its logits are not finite")
                    return
                seen.setdefault(key, {}).update(enumerate((token.watched for token in outcome.tokens), start))
        for key, by_position in seen.items():
            positions = list(by_position)
            actual = torch.from_numpy(np.array(list(by_position.values())))
            distance = (actual - self._truth[key, positions]).abs().mean().item()
            limit = _FLOOR + _MARGIN * self._usual_cost(key, len(positions))
            drift, own_drift = (self._drift(key, positions, one) for one in (actual, self._own[key, positions]))
            failure = None
            if not distance <= limit:
                failure = f"{when}, its log-probabilities are {distance:.3g} from the model's own, over {limit:.3g}"
            elif drift > _MOST_DRIFT + own_drift:
                failure = f"{when}, its log-probabilities are {drift:.0%} of the way to another adapter's"
            yield Verdict(failure, distance, limit)

    def _drift(self, key: int, positions: list[int], actual: Tensor) -> float:
        """How far `actual` has moved towards another sequence's truth, as a share of the way.

        Rounding errors have no particular direction, so this finds a wrong adapter even where they are large.
        """
        truth = self._truth[:, positions]
        ways = (truth - truth[key]).flatten(1)
        return ((ways * (actual - truth[key]).flatten()).sum(1) / ways.square().sum(1).clamp(min=1e-12)).max().item()

    def _usual_cost(self, key: int, positions: int) -> float:
        """The most that the precision cost any run of this many positions: a few can be unlucky."""
        return self._cost[key].unfold(0, positions, 1).mean(1).max().item()


def _shortlist_agrees(decoder: Decoder, info: BaseInfo) -> bool:
    """Whether a decoder's greedy shortcut finds what its whole head does. No step that reports logprobs takes it."""
    shortlist = getattr(decoder, "shortlist", None)
    if shortlist is None:
        return True
    width = info.modules[info.head].inputs if info.head in info.modules else info.width
    hidden = torch.randn(sum(_SHORTLISTED), width, generator=torch.Generator().manual_seed(0))
    shortlisted = torch.cat([shortlist(rows, None) for rows in hidden.split(_SHORTLISTED)])
    return shortlisted.argmax(1).equal(decoder.head(hidden).argmax(1))


def _samples_agree(other: Sample, info: BaseInfo) -> bool:
    """Whether `other` samples as torch does, on logits so peaked that rounding all but never changes the token."""
    generator = torch.Generator().manual_seed(0)
    samplings = [
        Sampling(0.7),
        Sampling(1.0, top_p=0.6),
        Sampling(1.5, top_k=3, top_p=0.9),
        Sampling(1.0, min_p=0.5),
    ] * 4
    logits = torch.randn(len(samplings), info.vocab, generator=generator) - 40
    logits[:, :: max(1, info.vocab // 8)] += 40
    logits = logits.to(info.device)
    settings = settings_of(samplings, range(len(samplings)))
    return other(logits, settings).equal(sample(logits, settings))
