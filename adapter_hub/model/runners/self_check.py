"""A runner proves itself against the model's own uncached forward before it serves."""

from dataclasses import dataclass

import torch
from torch import Tensor

from adapter_hub.core.adapters import BaseInfo
from adapter_hub.core.jobs import Job
from adapter_hub.core.steps import Chunk
from adapter_hub.model.adapters.lora import AdapterWeights, Lora, TableEdits
from adapter_hub.model.runners.packed import PackedRunner
from adapter_hub.model.runners.stock import StockRunner

BLOCKS = 8
_PROBE = "self-check"
_LENGTH = 21
_CUTS = (0, 11, 19, 20, 21)  # a prefill, a chunk that crosses a block's edge, and two decode steps
# Mean difference in log-probability. On SmolLM2, rounding to bfloat16 moves it by 0.07, and the probe by 0.3 or more.
_TOLERANCE = {"float32": 0.02, "float16": 0.1, "bfloat16": 0.25}


@dataclass(frozen=True)
class _Probe:
    digest: str = _PROBE
    size: int = 0

    def read(self) -> None:
        raise NotImplementedError("the probe is installed directly")


def _probe_weights(info: BaseInfo) -> AdapterWeights:
    generator = torch.Generator().manual_seed(0)
    loras = {
        stem: Lora(
            torch.randn(4, module.inputs, generator=generator) / module.inputs**0.5,
            torch.randn(module.outputs, 4, generator=generator) * 0.05,
            scale=2.0,
        )
        for stem, module in info.modules.items()
        if stem not in (info.embedding, info.head)
    }
    return AdapterWeights(loras, TableEdits(), TableEdits())


class SelfCheck:
    def __init__(self, reference: StockRunner) -> None:
        self._info = info = reference.info
        self._tokens = [(7 + 37 * position) % min(info.vocab, 1000) for position in range(_LENGTH)]
        self._watched = list(range(0, info.vocab, max(1, info.vocab // 256)))
        reference.install(_PROBE, _probe_weights(info))
        self._expected = {
            adapted: torch.stack(
                [self._run(reference, [adapted], (0, end))[0, 0] for end in _CUTS[1:]],
            )
            for adapted in (False, True)
        }
        reference.evict(_PROBE)

    def _run(self, runner: PackedRunner | StockRunner, batch: list[bool], cuts: tuple[int, ...]) -> Tensor:
        """Log-probabilities after each cut: [sequences, cuts, watched]."""
        steps = []
        for start, end in zip(cuts, cuts[1:], strict=False):  # noqa: RUF007
            chunks = []
            for key, adapted in enumerate(batch):
                adapter = _Probe() if adapted else None
                job = Job(self._tokens[:end], 1, adapter, watch_ids=self._watched)  # type: ignore[arg-type]
                chunks.append(Chunk(key, job, job.prompt, start, end, [2 * key + 1, 2 * key]))
            nothing = [torch.nan] * len(self._watched)
            steps.append([o.tokens[0].watched if o.finite else nothing for o in runner.step(chunks)])
        for key in range(len(batch)):
            runner.release(key)
        return torch.tensor(steps).transpose(0, 1)

    def failure(self, runner: PackedRunner | StockRunner, batches: list[list[bool]]) -> str | None:
        """Each batch says which of its sequences use the probe adapter."""
        try:
            runner.install(_PROBE, runner.stage_weights(_probe_weights(self._info)))  # type: ignore[arg-type]
            for batch in batches:
                for adapted, actual in zip(batch, self._run(runner, batch, _CUTS), strict=True):
                    error = (actual - self._expected[adapted]).abs().mean().item()
                    other = (actual - self._expected[not adapted]).abs().mean().item()
                    if not error <= min(_TOLERANCE[self._info.dtype], other / 2):
                        where = "in a mixed batch" if len(batch) > 1 else "alone"
                        return f"{where}, its log-probabilities are {error:.3g} from the model's own"
        except Exception as error:
            return f"it raised {error!r}"
        finally:
            runner.evict(_PROBE)
        return None
