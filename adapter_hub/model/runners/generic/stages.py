"""The generic runners that could serve a base, fastest first."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from adapter_hub.core.adapters import BaseInfo
from adapter_hub.core.steps import BLOCK, Capacity, blocks_for
from adapter_hub.model.adapters.routed import RoutedLoras
from adapter_hub.model.kernels.native.base import NativeBase, why_not_packable
from adapter_hub.model.kernels.triton.support import TRITON
from adapter_hub.model.runners.generic.decoder import GenericDecoder, GenericRunner
from adapter_hub.model.runners.generic.projections import NativeProjections, Projections, TorchProjections
from adapter_hub.model.runners.generic.survey import NotGeneric, survey
from adapter_hub.model.runners.self_check import check_blocks
from adapter_hub.model.runners.sizing import kv_memory, plan_capacity
from adapter_hub.model.runners.stages import Stage
from adapter_hub.model.sampling.sampler import Sampler
from adapter_hub.model.weights import Quantized, is_plain_linear, weight_of
from adapter_hub.settings import MIB, Settings

log = logging.getLogger(__name__)


class GenericStages:
    def __init__(self, model: Any, info: BaseInfo, settings: Settings, kernel: str | None) -> None:
        """Raises `NotGeneric`."""
        self._info, self._settings, self._kernel = info, settings, kernel
        self._survey, self._model = survey(model, info), model
        self._modules = list(self._survey.projections.values())
        self._table, self._head = model.get_input_embeddings().weight.data, model.get_output_embeddings()
        self._capacity, self._context = self._plan()

    def _plan(self) -> tuple[Capacity, int]:
        """Running states come out of the KV memory, and take at most half of it."""
        settings, state = self._settings, self._survey.state_bytes
        token_bytes = self._survey.kv_values * self._table.dtype.itemsize
        memory = kv_memory(settings, self._info)
        sequences = max(1, min(settings.max_batch, memory // 2 // max(state, 1)))
        memory = max(1, memory - sequences * state)
        needed = blocks_for(self._info.context) * BLOCK * token_bytes
        if settings.runner == "auto" and needed > memory:  # the stock runner still has the whole context
            raise NotGeneric(
                f"batching a context of {self._info.context} tokens needs {needed / MIB:.0f} MiB of KV memory, and "
                f"there is {memory / MIB:.0f} MiB. To batch, lower --max-seq or raise --kv-memory"
            )
        settings = dataclasses.replace(settings, kv_memory=memory, max_batch=sequences)
        if state:  # it cannot be cut back to a shared prefix, or to before a wrong guess
            settings = dataclasses.replace(settings, prefix_cache=False, speculation=False)
        return plan_capacity(settings, self._info, token_bytes)

    def __iter__(self) -> Iterator[Stage]:
        step_rows = () if self._survey.mixers else (1,)
        if self._kernel == TRITON:
            log.warning("Serving with torch: Triton's kernels and CUDA graphs are for the packed runner's bases.")
        elif self._kernel:
            if reason := self._why_not_native():
                log.warning("Serving with torch, without the faster CPU kernel: %s.", reason)
            else:
                yield Stage(f"generic on the {self._kernel} kernel", self._native, step_rows, self._drop_repacked)
        yield Stage("generic on torch", self._torch, step_rows)

    def _why_not_native(self) -> str | None:
        if kinds := {type(module).__name__ for module in self._modules if not is_plain_linear(module)}:
            return f"the model's projections are {', '.join(sorted(kinds))}"
        return why_not_packable([weight_of(module) for module in (*self._modules, self._head)])

    def _torch(self) -> GenericRunner:
        return self._runner("torch", TorchProjections(self._modules, self._head, self._table))

    def _native(self) -> GenericRunner:
        assert self._kernel
        weights = [weight_of(module) for module in self._modules]
        base = NativeBase(self._kernel, self._settings.dtype == "auto", weights, weight_of(self._head), self._info.tied)
        rounding = ", float16 adapters" * base.compact + ", 16-bit integer products" * base.integer
        return self._runner(f"{self._kernel} kernel", NativeProjections(self._modules, base), rounding)

    def _drop_repacked(self) -> None:
        """The model lives on in this runner, and would hold its 4-bit weights a second time."""
        for module in self._modules:
            if isinstance(weight_of(module), Quantized):
                weight = module.get_parameter("weight")
                weight.data = weight.data.new_empty(0)

    def _runner(self, name: str, projections: Projections, rounding: str = "") -> GenericRunner:
        blocks = max(self._capacity.blocks, check_blocks(self._info))
        decoder = GenericDecoder(self._survey, projections, RoutedLoras(self._model, self._info), blocks)
        precision = self._info.precision + rounding
        info = replace(self._info, runner=f"generic ({name})", context=self._context, precision=precision)
        return GenericRunner(decoder, Sampler(), self._table, info, self._capacity)
