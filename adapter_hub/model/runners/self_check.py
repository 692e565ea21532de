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
from torch import Tensor

from adapter_hub.core.adapters import BaseInfo
from adapter_hub.core.jobs import Sampling
from adapter_hub.core.steps import Chunk, blocks_for
from adapter_hub.errors import DeviceLost
from adapter_hub.model.adapters.lora import AdapterWeights
from adapter_hub.model.adapters.patches import adapter_patches, patched
from adapter_hub.model.device import check_alive, on_device
from adapter_hub.model.runners.float32 import in_float32
from adapter_hub.model.runners.packed import PackedRunner
from adapter_hub.model.runners.probes import installed, probe_job, probe_tokens, probe_weights
from adapter_hub.model.runners.stock import StockRunner
from adapter_hub.model.sampling.draws import Draw, draw, settings_of

log = logging.getLogger(__name__)
Forward = Callable[[str | None, Tensor], Tensor]  # a probe's name and token ids, to logits
Step = list[tuple[int, int, int]]  # for each chunk: its sequence, start and end

_RANKS = {"probe-a": 4, "probe-b": 24}
_SEQUENCES = ("probe-a", None, "probe-b")
_DECODED = 3  # steps of one token each
# Distances are mean differences in log-probability.
_MARGIN = 2.5  # times what the precision costs
_FLOOR = 0.01  # for sums in another order, and for the CPU kernel's 16-bit storage and products
_MOST_DRIFT = 0.25  # of the way towards another sequence's truth, beyond the model's own drift
_USUAL_COST = {"float16": 0.03, "bfloat16": 0.08}  # on SmolLM2; for a model that float32 does not suit


def check_length(info: BaseInfo) -> int:
    """Many blocks, and on a GPU several of attention's spans. A CPU pays for each token."""
    return max(24, min(info.context, 83 if info.device == "cpu" else 275))


def check_blocks(info: BaseInfo) -> int:
    return len(_SEQUENCES) * blocks_for(check_length(info))


def probe_adapters(info: BaseInfo) -> dict[str, AdapterWeights]:
    return {name: probe_weights(info, rank, seed=rank, strength=0.4) for name, rank in _RANKS.items()}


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
        self._info, self._device = info, torch.device(info.device)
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
        """`step_rows` are sizes of step with code of their own. They need a runner with a KV store."""
        passed = []
        try:
            with installed(runner, probe_adapters(self._info)):
                for verdict in self._verdicts(runner, step_rows):
                    if verdict.failure:
                        return verdict
                    passed.append(verdict)
            if runner.sampler.draw is not draw and not _draws_agree(runner.sampler.draw, self._info):
                return Verdict("it samples other tokens than torch does")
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
        # The middle sequence is decoding while the others still read, at cuts inside blocks.
        cuts = [(0, 11, prompt), (0, prompt - 1, prompt), (0, prompt // 2 + 1, prompt)]
        reading = [[(key, own[turn], own[turn + 1]) for key, own in enumerate(cuts)] for turn in range(2)]
        decoding = [[(key, at, at + 1) for key in range(len(cuts))] for at in range(prompt, length)]
        yield from self._judge(runner, "reading a mixed batch", reading)
        yield from self._judge(runner, "decoding a mixed batch", decoding)
        for rows in step_rows:  # the last tokens again, over the keys and values already stored
            shares = [min(len(range(key, rows, len(cuts))), length) for key in range(len(cuts))]
            step = [(key, length - share, length) for key, share in enumerate(shares) if share]
            yield from self._judge(runner, f"in a step of {rows} rows" if rows > 1 else "alone", [step])

    def _chunk(self, key: int, start: int, end: int) -> Chunk:
        """Given as one token and guesses, so that every position reports its log-probabilities."""
        job = probe_job(_SEQUENCES[key], self._tokens[: start + 1], watch_ids=self._watched)
        blocks = list(range(key, check_blocks(self._info), len(_SEQUENCES)))[::-1]
        return Chunk(key, job, job.prompt, start, start + 1, blocks, draft=self._tokens[start + 1 : end])

    def _judge(self, runner: PackedRunner | StockRunner, when: str, steps: list[Step]) -> Iterator[Verdict]:
        seen: dict[int, dict[int, Any]] = {}
        for step in steps:
            for (key, start, _), outcome in zip(step, runner.step([self._chunk(*one) for one in step]), strict=True):
                if not outcome.finite:
                    yield Verdict(f"{when}, its logits are not finite")
                    return
                seen.setdefault(key, {}).update(enumerate((token.watched for token in outcome.tokens), start))
        for key, by_position in seen.items():
            positions, actual = list(by_position), torch.from_numpy(np.array(list(by_position.values())))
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
        """Rounding points nowhere in particular, so this sees a wrong adapter through much of it."""
        truth = self._truth[:, positions]
        ways = (truth - truth[key]).flatten(1)
        return ((ways * (actual - truth[key]).flatten()).sum(1) / ways.square().sum(1).clamp(min=1e-12)).max().item()

    def _usual_cost(self, key: int, positions: int) -> float:
        """The most that the precision cost any run of this many positions: a few can be unlucky."""
        return self._cost[key].unfold(0, positions, 1).mean(1).max().item()


def _draws_agree(other: Draw, info: BaseInfo) -> bool:
    """On logits with a few likely tokens, where rounding all but never changes the draw."""
    generator = torch.Generator().manual_seed(0)
    samplings = [
        Sampling(0.7),
        Sampling(1.0, top_p=0.6),
        Sampling(1.5, top_k=3, top_p=0.9),
        Sampling(1.0, min_p=0.5),
    ] * 4
    logits = torch.randn(len(samplings), info.vocab, generator=generator) - 40
    logits[:, :: max(1, info.vocab // 8)] += 40
    logits, settings = logits.to(info.device), settings_of(samplings, range(len(samplings)), info.vocab)
    return other(logits, settings).equal(draw(logits, settings))
