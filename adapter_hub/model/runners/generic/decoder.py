"""The model's own forward as a decoder."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from adapter_hub.core.steps import Capacity
from adapter_hub.model.batch import Batch, pad
from adapter_hub.model.device import give_back, take_back, upload
from adapter_hub.model.kernels.interface import PADDED_RANK, Upload
from adapter_hub.model.lora.experts import RoutedLoras
from adapter_hub.model.lora.patches import embedding_scale, with_forwards
from adapter_hub.model.lora.weights import Lora
from adapter_hub.model.runners.generic.attention import PagedAttention, Plans, attending_with
from adapter_hub.model.runners.generic.fusing import Forwards
from adapter_hub.model.runners.generic.kernels import FlatMixer, LayerKinds
from adapter_hub.model.runners.generic.projections import Projections
from adapter_hub.model.runners.generic.state import RecurrentStates, StateGroup, StateStep
from adapter_hub.model.runners.generic.survey import Survey
from adapter_hub.model.vision.rows import show_images


class _StandIn(partial[Any]):
    """Calls the function, and otherwise looks like the module."""

    module: nn.Module

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)


class StandIns:
    """Our functions in the place of some modules. A parent calls them directly, without `nn.Module`'s hooks."""

    def __init__(self, root: nn.Module, forwards: Mapping[nn.Module, Callable[..., Any]]) -> None:
        self._entries = [(vars(module), "forward", forward) for module, forward in forwards.items()]
        for parent in root.modules():
            for name, child in parent.named_children():
                if child in forwards and name.isidentifier():
                    stand_in = _StandIn(forwards[child])
                    stand_in.module = child
                    self._entries.append((vars(parent), name, stand_in))

    @contextmanager
    def in_place(self) -> Iterator[None]:
        previous = [names.get(name) for names, name, _ in self._entries]
        for names, name, ours in self._entries:
            names[name] = ours
        try:
            yield
        finally:
            for (names, name, _), own in zip(self._entries, previous, strict=True):
                if own is None:
                    del names[name]
                else:
                    names[name] = own


@dataclass
class StepPlan:
    arguments: dict[str, Any]  # the model's
    forwards: Forwards  # what stands in for some modules in this step alone
    attention: Plans
    adapted_rows: Any
    states: StateStep | None = None
    groups: list[tuple[StateGroup, Any]] = field(default_factory=list)  # each with its own `adapted_rows`


class GenericDecoder:
    def __init__(
        self, survey: Survey, projections: Projections, routed: RoutedLoras, kinds: LayerKinds, sizes: Capacity
    ) -> None:
        self.storage, self._routed = projections.storage, routed
        self.head, self.head_weight = projections.head, projections.head_weight
        self.shortlist = getattr(projections, "shortlist", None)
        self.model, self._projections = survey.decoder, projections
        self._embedding = self.model.get_input_embeddings()
        self._scale = embedding_scale(self._embedding)
        self._device = self._embedding.weight.device
        self._attention = PagedAttention(survey.attention, kinds.attention, sizes, kinds.new_cache)
        self._states = RecurrentStates(survey.mixers, sizes.states, self._device)
        self._numbers = {stem: number for number, stem in enumerate(survey.projections)}
        forwards: Forwards = {
            module: partial(self._project, number) for number, module in enumerate(survey.projections.values())
        }
        forwards |= {module: partial(self._adapted, call) for module, call in kinds.adapted.items()}
        forwards |= {module: partial(self._mix_in_groups, module, module.forward) for module in survey.mixers}
        forwards |= {module: partial(self._mix_flat, module, mixer) for module, mixer in kinds.mixers.items()}
        self._forwards = forwards | kinds.forwards
        self._stand_ins = StandIns(self.model, self._forwards)
        self._graph_forwards = kinds.graph_forwards
        self._not_replayed: set[str | None] = set()  # adapters
        # The model's code passes neither of these down to its modules, so they are kept here during a step.
        self._step: StepPlan | None = None
        self._adapted_rows: Any = None

    def stage(self, loras: dict[str, Lora]) -> Any:
        linear = {self._numbers[stem]: lora for stem, lora in loras.items() if lora.a.ndim == 2}
        fits_graphs = all(lora.a.ndim == 2 and lora.rank <= PADDED_RANK for lora in loras.values())
        return self._projections.stage(linear), self._routed.stage(loras), fits_graphs

    def install(self, digest: str, staged: Any) -> int:
        linear, routed, fits_graphs = staged
        if not fits_graphs:
            self._not_replayed.add(digest)
        return self._projections.install(digest, linear) + self._routed.install(digest, routed)

    def evict(self, digest: str) -> None:
        self._projections.evict(digest)
        self._routed.evict(digest)
        self._not_replayed.discard(digest)

    def sleep(self) -> None:
        self._attention.caches.sleep()
        give_back(self._states.tensors)

    def wake(self) -> None:
        self._attention.caches.wake()
        take_back(self._states.tensors)

    def share_kv(self, other: "GenericDecoder") -> None:
        self._attention.caches = other._attention.caches
        self._states.share(other._states)

    def resize_kv(self, blocks: int) -> None:
        self._attention.caches.resize(blocks)

    @torch.inference_mode()  # most of a short step is torch's cost for each call, which this lowers
    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x, plan = self._prepare(x, batch)
        return self._call_model(x, plan, self._stand_ins)

    def _prepare(self, x: Tensor, batch: Batch) -> tuple[Tensor, StepPlan]:
        """The embeddings as the model's own module would give them, and the plan of a step that is not padded."""
        x = x[None] * self._scale
        arguments = {"input_ids": batch.input_ids[None], "position_ids": upload(batch.positions, self._device)[None]}
        if any(chunk.image_rows for chunk in batch.chunks):
            show_images(batch, x, arguments)
        forwards = self._routed.forwards(batch.spans)
        adapted_rows = self._projections.plan(batch.spans)
        return x, StepPlan(arguments, forwards, self._attention.plan(batch), adapted_rows, self._states.begin(batch))

    def can_replay(self, batch: Batch) -> bool:
        return (
            self._not_replayed.isdisjoint(span.digest for span in batch.spans)
            and self._states.can_replay(batch)
            and not any(chunk.image_rows for chunk in batch.chunks)
        )

    def plan(self, batch: Batch, upload: Upload) -> StepPlan:
        """The plan of a padded step, for a CUDA graph."""
        positions = upload(pad(batch.positions, batch.padded))
        arguments = {"input_ids": batch.input_ids[None], "position_ids": positions[None]}
        projections: Any = self._projections  # only Triton's can be padded
        adapted_rows = projections.plan(batch.spans, upload, batch.padded)
        plan = StepPlan(arguments, self._graph_forwards, self._attention.plan(batch, upload), adapted_rows)
        if self._states.of:
            plan.groups.append((self._states.padded_group(batch, upload), adapted_rows))
        return plan

    def run(self, x: Tensor, plan: StepPlan) -> Tensor:
        return self._call_model(x[None] * self._scale, plan, self._stand_ins)

    def _call_model(self, x: Tensor, plan: StepPlan, stand_ins: StandIns) -> Tensor:
        """Runs the model's own forward.  x: [1, rows, hidden], as its own embedding would give it."""
        with (
            self._in_step(plan),
            stand_ins.in_place(),
            with_forwards({self._embedding: lambda _: x} | plan.forwards),
            attending_with(partial(self._attention.attend, plan.attention), self.model.config),
        ):
            return self.model(**plan.arguments, use_cache=False).last_hidden_state[0]

    @contextmanager
    def _in_step(self, plan: StepPlan) -> Iterator[None]:
        self._step, self._adapted_rows = plan, plan.adapted_rows
        try:
            yield
        finally:
            self._step = self._adapted_rows = None  # they hold adapters, and their jobs' leases

    def _project(self, number: int, x: Tensor) -> Tensor:
        y = self._projections.project(number, x.reshape(-1, x.shape[-1]), self._adapted_rows)
        return y.view(*x.shape[:-1], -1)

    def _adapted(self, call: Callable[[Tensor, Any], Tensor], x: Tensor) -> Tensor:
        return call(x, self._adapted_rows)

    def _mix_flat(self, module: nn.Module, mixer: FlatMixer, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        assert self._step and self._step.states
        return mixer(hidden_states, self._states.of[module], self._step.states.chunks)

    def _mix_in_groups(
        self, module: nn.Module, forward: Callable[..., Tensor], hidden_states: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        step, x = self._step, hidden_states[0]
        assert step
        if step.states and not step.groups:
            step.groups = [(group, self._projections.plan(group.spans)) for group in step.states.groups]
        mixed = torch.empty_like(x)
        for group, adapted_rows in step.groups:
            self._adapted_rows = adapted_rows
            mixed[group.rows] = self._states.mix(module, forward, x[group.rows], group).to(x.dtype)
        self._adapted_rows = step.adapted_rows
        return mixed[None]


def finish_logits(config: Any, logits: Tensor) -> Tensor:
    """Applies the model's logit scale (Cohere, Granite) or soft cap (Gemma)."""
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    if scale != 1:
        logits = logits * scale
    cap = getattr(config, "final_logit_softcapping", None)
    if cap:
        logits = torch.where(logits > -torch.inf, (logits / cap).tanh() * cap, logits)
    return logits
