"""The generic runners that could serve a base, fastest first."""

import dataclasses
import logging
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, cast

import torch
from msgspec.structs import replace

from adapter_hub.core.adapters import BaseInfo
from adapter_hub.core.steps import Capacity
from adapter_hub.model.adapters.routed import RoutedLoras
from adapter_hub.model.ggml import let_go
from adapter_hub.model.kernels.native.base import NativeBase, why_not_packable
from adapter_hub.model.kernels.triton.support import TRITON
from adapter_hub.model.runners.generic.decoder import GenericDecoder, GenericRunner
from adapter_hub.model.runners.generic.kernels import LayerKinds, native_kinds, native_storage, torch_kinds
from adapter_hub.model.runners.generic.projections import NativeProjections, Projections, TorchProjections
from adapter_hub.model.runners.generic.sizing import plan_stores
from adapter_hub.model.runners.generic.survey import survey
from adapter_hub.model.runners.self_check import check_blocks
from adapter_hub.model.runners.stages import Stage
from adapter_hub.model.sampling.draws import Draw, draw
from adapter_hub.model.sampling.sampler import Sampler
from adapter_hub.model.weights import Quantized, is_plain_linear, weight_of
from adapter_hub.settings import Settings

log = logging.getLogger(__name__)
Plan = tuple[Capacity, int]  # with the context
_CHECKED_SEQUENCES = 3


class GenericStages:
    """Making it, or asking it for a stage, can raise `NotGeneric`."""

    def __init__(self, model: Any, info: BaseInfo, settings: Settings, kernel: str | None) -> None:
        self._info, self._settings, self._kernel = info, settings, kernel
        self._survey, self._model = survey(model, info), model
        self._modules = list(self._survey.projections.values())
        self._table, self._head = model.get_input_embeddings().weight.data, model.get_output_embeddings()
        self._plan = cache(partial(plan_stores, self._survey, settings, info))  # by the size of a stored number

    def __iter__(self) -> Iterator[Stage]:
        step_rows = () if self._survey.mixers else (1,)  # a state cannot go back to check the last tokens again
        if self._kernel == TRITON:
            more_rows = (16,) if self._info.device == "cpu" else (16, 32, 64, 256)
            build = partial(self._triton, self._plan(self._table.dtype.itemsize))
            yield Stage("generic on Triton", build, step_rows and step_rows + more_rows)
        elif self._kernel:
            if reason := self._why_not_native():
                log.warning("Serving with torch, without the faster CPU kernel: %s.", reason)
            else:
                storage = native_storage(self._survey, self._settings.dtype == "auto")
                build = partial(self._native, self._kernel, storage, self._plan(storage.itemsize))
                yield Stage(f"generic on the {self._kernel} kernel", build, step_rows, self._drop_repacked)
        yield Stage("generic on torch", partial(self._torch, self._plan(self._table.dtype.itemsize)), step_rows)

    def _why_not_native(self) -> str | None:
        if kinds := {type(module).__name__ for module in self._modules if not is_plain_linear(module)}:
            return f"the model's projections are {', '.join(sorted(kinds))}"
        return why_not_packable([weight_of(module) for module in (*self._modules, self._head)])

    def _torch(self, plan: Plan) -> GenericRunner:
        projections = TorchProjections(self._modules, self._head, self._table)
        return self._runner("torch", projections, torch_kinds(self._table), plan)

    def _triton(self, plan: Plan) -> GenericRunner:
        from adapter_hub.model.kernels.triton.draws import TritonDraw
        from adapter_hub.model.kernels.triton.launch import Launcher
        from adapter_hub.model.runners.generic.triton_parts import TritonProjections, triton_kinds

        launcher, tune = Launcher.on(self._table.device, self._table.dtype), self._settings.gpu_kernel == "auto"
        projections = TritonProjections(self._modules, self._head, self._table, launcher, tune)
        name = "Triton" + ", interpreted" * (self._info.device == "cpu")
        kinds = triton_kinds(launcher, self._table, plan[1])
        return self._runner(name, projections, kinds, plan, draw=TritonDraw(launcher))

    def _native(self, instructions: str, storage: torch.dtype, plan: Plan) -> GenericRunner:
        weights, compact = [weight_of(module) for module in self._modules], self._settings.dtype == "auto"
        base = self._native_base = NativeBase(instructions, compact, weights, weight_of(self._head), self._info.tied)
        rounding = ", float16 adapters" * compact + " and KV" * (storage == torch.float16) + base.rounding
        projections = NativeProjections(self._modules, base)
        kinds = native_kinds(self._survey, instructions, storage, projections)
        return self._runner(f"{instructions} kernel", projections, kinds, plan, rounding)

    def _drop_repacked(self) -> None:
        """The model lives on in this runner, and would hold its 4-bit weights a second time."""
        for module in self._modules:
            if isinstance(weight_of(module), Quantized):
                weight = module.get_parameter("weight")
                weight.data = weight.data.new_empty(0)
        let_go(cast(torch.Tensor, module.weight) for module in self._modules)
        let_go([self._head.weight], self._native_base.head_rows)

    def _runner(
        self, name: str, projections: Projections, kinds: LayerKinds, plan: Plan, rounding: str = "", draw: Draw = draw
    ) -> GenericRunner:
        (capacity, context), least = plan, check_blocks(self._info)
        stores = dataclasses.replace(
            capacity,
            blocks=max(capacity.blocks, least),
            window_blocks=max(capacity.window_blocks, least),
            states=max(capacity.states, _CHECKED_SEQUENCES),
        )
        decoder = GenericDecoder(self._survey, projections, RoutedLoras(self._model, self._info), kinds, stores)
        precision = self._info.precision + rounding
        info = replace(self._info, runner=f"generic ({name})", context=context, precision=precision)
        return GenericRunner(decoder, Sampler(draw), self._table, info, capacity)
