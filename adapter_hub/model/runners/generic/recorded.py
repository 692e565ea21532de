"""The generic decoder on the CPU kernel, whose short steps are replayed from recordings.

The model's Python would otherwise take about as long as a small base's matmuls.
"""

import ctypes
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from adapter_hub.model.batch import Batch
from adapter_hub.model.kernels.native.recording import Recording
from adapter_hub.model.runners.generic.decoder import GenericDecoder, StandIns, StepPlan
from adapter_hub.model.runners.probes import probe_chunk

RECORDED_ROWS = (1, 4, 16, 64)  # a step takes the smallest that it fits in
CHECKED_ROWS = (63, 15, 1)  # with the self-check's usual three rows, a step of each size, padded where it can be


class _RecordedStep(NamedTuple):
    recording: Recording
    inputs: list[Tensor]  # the embeddings and then the model's arguments, each [1, rows, ...]
    hidden: Tensor


class RecordedDecoder(GenericDecoder):
    _recorded: tuple[_RecordedStep, ...] = ()

    @torch.no_grad()
    def record(self, library: ctypes.CDLL, dynamic: Iterable[nn.Module]) -> None:
        """Records a step of each size. The `dynamic` modules run their own Python in every replay.

        It writes to the KV cache, so it comes before any request. Raises `NotRecordable`.
        """
        # Gemma 3n's MLP makes a distribution, which would read its constant arguments to validate them.
        torch.distributions.Distribution.set_default_validate_args(False)
        own = {module: self._forwards.get(module, module.forward) for module in dynamic}
        inside = {part for module in own for part in module.modules()} & self._forwards.keys()
        self._dynamic_stand_ins = StandIns(nn.ModuleList(own), {part: self._forwards[part] for part in inside})
        self._recorded = tuple(self._record(Recording(library, rows), own) for rows in RECORDED_ROWS)

    def _record(self, recording: Recording, dynamic: dict[nn.Module, Callable[..., Any]]) -> _RecordedStep:
        batch = Batch([probe_chunk(0, None, [0], 0, 1, cache_blocks=1)])
        batch.input_ids = torch.zeros(1, dtype=torch.long)
        x, plan = self._prepare(torch.zeros(1, self._embedding.weight.shape[1]), batch)
        x = x.repeat(1, recording.rows, 1)
        plan = replace(plan, arguments={name: one.repeat(1, recording.rows) for name, one in plan.arguments.items()})
        eager = {
            module: partial(recording.run_eagerly, partial(self._call_dynamic, module, forward))
            for module, forward in dynamic.items()
        }
        with recording.record(self._addresses(plan)):
            hidden = self._call_model(x, plan, StandIns(self.model, self._forwards | eager))
        return _RecordedStep(recording, [x, *plan.arguments.values()], hidden)

    def _call_dynamic(self, module: nn.Module, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        assert self._step
        return self._step.forwards.get(module, own)(*args, **kwargs)

    def _addresses(self, plan: StepPlan) -> list[int]:
        """What the kernels read that is not in a fixed place: the step's plans, and the caches, which sleep frees."""
        assert plan.states
        plans = [plan.adapted_rows.buffer_info()[0], *(tables.address for tables in plan.attention.values())]
        if self._states.of:
            plans.append(plan.states.chunks.ctypes.data)
        return plans + [cache.data_ptr() for cache in (*self._attention.caches.tensors, *self._states.tensors)]

    @torch.inference_mode()
    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        step = next((step for step in self._recorded if batch.rows <= step.recording.rows), None)
        if step is None or any(chunk.image_rows for chunk in batch.chunks):
            return super().forward(x, batch)
        x, plan = self._prepare(x, batch)
        for fixed, given in zip(step.inputs, (x, *plan.arguments.values()), strict=True):
            fixed[:, : batch.rows] = given
        with self._in_step(plan), self._dynamic_stand_ins.in_place():
            step.recording.replay(batch.rows, self._addresses(plan))
        return step.hidden[: batch.rows].clone()
