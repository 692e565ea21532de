"""The model's own forward as a decoder, and the runner over it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from adapter_hub.core.steps import Capacity
from adapter_hub.model.adapters.lora import Lora
from adapter_hub.model.adapters.patches import embedding_scale, with_forwards
from adapter_hub.model.adapters.routed import RoutedLoras
from adapter_hub.model.batch import Batch
from adapter_hub.model.device import upload
from adapter_hub.model.runners.generic.attention import PagedAttention, attending_with
from adapter_hub.model.runners.generic.fusing import Forwards
from adapter_hub.model.runners.generic.kernels import FlatMixer, LayerKinds
from adapter_hub.model.runners.generic.projections import Projections
from adapter_hub.model.runners.generic.stand_ins import StandIns
from adapter_hub.model.runners.generic.state import RunningStates, StateStep
from adapter_hub.model.runners.generic.survey import Survey
from adapter_hub.model.runners.packed import PackedRunner
from adapter_hub.model.stores import give_back, take_back
from adapter_hub.model.vision.rows import show_images


class GenericDecoder:
    def __init__(
        self, survey: Survey, projections: Projections, routed: RoutedLoras, kinds: LayerKinds, stores: Capacity
    ) -> None:
        self.storage, self._routed = projections.storage, routed
        self.head, self.head_weight = projections.head, projections.head_weight
        self.shortlist = getattr(projections, "shortlist", None)
        self.model, self._projections = survey.decoder, projections
        self._embedding = self.model.get_input_embeddings()
        self._scale, self._device = embedding_scale(self._embedding), self._embedding.weight.device
        self._attention = PagedAttention(survey.attention, kinds.attention, stores, kinds.new_store)
        self._states = RunningStates(survey.mixers, stores.states, self._device)
        self._numbers = {stem: number for number, stem in enumerate(survey.projections)}
        forwards: Forwards = {
            module: partial(self._project, number) for number, module in enumerate(survey.projections.values())
        }
        forwards |= {module: partial(self._adapted, call) for module, call in kinds.adapted.items()}
        forwards |= {module: partial(self._mix_in_groups, module, module.forward) for module in survey.mixers}
        forwards |= {module: partial(self._mix_flat, module, mixer) for module, mixer in kinds.mixers.items()}
        self._stand_ins = StandIns(self.model, forwards | kinds.forwards)
        # The model's code passes none of these down to its modules, so they are kept here during a step.
        self._adapted_rows: Any = None
        self._state_step: StateStep | None = None
        self._group_rows: list[Any] = []  # `_adapted_rows`, for each of the step's groups

    def stage(self, loras: dict[str, Lora]) -> Any:
        linear = {self._numbers[stem]: lora for stem, lora in loras.items() if lora.a.ndim == 2}
        return self._projections.stage(linear), self._routed.stage(loras)

    def install(self, digest: str, staged: Any) -> int:
        return self._projections.install(digest, staged[0]) + self._routed.install(digest, staged[1])

    def evict(self, digest: str) -> None:
        self._projections.evict(digest)
        self._routed.evict(digest)

    def sleep(self) -> None:
        self._attention.sleep()
        give_back(self._states.stores)

    def wake(self) -> None:
        self._attention.wake()
        take_back(self._states.stores)

    @torch.inference_mode()  # most of a short step is torch's cost for each call, which this lowers
    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x[None] * self._scale
        arguments = {
            "input_ids": upload(batch.tokens, self._device)[None],
            "position_ids": upload(batch.positions, self._device)[None],
        }
        if any(chunk.image_rows for chunk in batch.chunks):
            show_images(batch, x, arguments)
        forwards = {self._embedding: lambda _: x} | self._routed.forwards(batch.spans)
        self._adapted_rows, self._state_step = self._projections.plan(batch.spans), self._states.begin(batch)
        try:
            with (
                self._stand_ins.in_place(),
                with_forwards(forwards),
                attending_with(self._attention.plan(batch), self.model.config),
            ):
                return self.model(**arguments, use_cache=False).last_hidden_state[0]
        finally:
            self._adapted_rows = self._state_step = None  # they hold adapters, and their jobs' leases
            self._group_rows = []

    def _project(self, number: int, x: Tensor) -> Tensor:
        y = self._projections.project(number, x.reshape(-1, x.shape[-1]), self._adapted_rows)
        return y.view(*x.shape[:-1], -1)

    def _adapted(self, call: Callable[[Tensor, Any], Tensor], x: Tensor) -> Tensor:
        return call(x, self._adapted_rows)

    def _mix_flat(self, module: nn.Module, mixer: FlatMixer, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        assert self._state_step
        return mixer(hidden_states, self._states.of[module], self._state_step.chunks)

    def _mix_in_groups(
        self, module: nn.Module, forward: Callable[..., Tensor], hidden_states: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        assert self._state_step
        x, whole_batch, groups = hidden_states[0], self._adapted_rows, self._state_step.groups
        self._group_rows = self._group_rows or [self._projections.plan(group.spans) for group in groups]
        mixed = torch.empty_like(x)
        for group, rows in zip(groups, self._group_rows, strict=True):
            self._adapted_rows = rows
            mixed[group.rows] = self._states.mix(module, forward, x[group.rows], group).to(x.dtype)
        self._adapted_rows = whole_batch
        return mixed[None]


class GenericRunner(PackedRunner):
    decoder: GenericDecoder

    def _finish(self, logits: Tensor) -> Tensor:
        """Cohere and Granite scale their logits, and Gemma caps them."""
        config = self.decoder.model.config
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        if scale != 1:
            logits = logits * scale
        if cap := getattr(config, "final_logit_softcapping", None):
            logits = torch.where(logits > -torch.inf, (logits / cap).tanh() * cap, logits)
        return logits
