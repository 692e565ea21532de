"""The generic runners that could serve a base, fastest first."""

import dataclasses
import logging
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, cast

import torch
from msgspec.structs import replace
from torch import nn

from adapter_hub.cache import cache_for
from adapter_hub.core.adapters import BaseInfo
from adapter_hub.core.steps import Capacity
from adapter_hub.model.kernels.native.base import NativeBase, why_not_packable
from adapter_hub.model.kernels.native.layer_kinds import load_layer_kinds
from adapter_hub.model.kernels.native.recording import NotRecordable
from adapter_hub.model.kernels.triton.support import TRITON
from adapter_hub.model.lora.experts import RoutedLoras
from adapter_hub.model.quant.formats import is_plain_linear, repack_for_triton, weight_of
from adapter_hub.model.quant.ggml import let_go
from adapter_hub.model.runners import graphs
from adapter_hub.model.runners.candidates import Candidate, with_overlap
from adapter_hub.model.runners.generic.decoder import GenericDecoder, finish_logits
from adapter_hub.model.runners.generic.fusing import Forwards
from adapter_hub.model.runners.generic.kernels import LayerKinds, heads_fit, native_kinds, native_storage, torch_kinds
from adapter_hub.model.runners.generic.projections import (
    NativeProjections,
    Projections,
    TorchProjections,
    native_weight,
)
from adapter_hub.model.runners.generic.recorded import CHECKED_ROWS, RecordedDecoder
from adapter_hub.model.runners.generic.sizing import plan_caches
from adapter_hub.model.runners.generic.survey import survey
from adapter_hub.model.runners.packed import PackedRunner
from adapter_hub.model.runners.self_check import check_blocks
from adapter_hub.model.sampling.sample import Sample, sample
from adapter_hub.model.sampling.sampler import Sampler
from adapter_hub.settings import Settings

log = logging.getLogger(__name__)
Plan = tuple[Capacity, int]  # with the context
_CHECKED_SEQUENCES = 3


class GenericCandidates:
    """Yields the candidates in order. Constructing it, or iterating over it, can raise `NotGeneric`."""

    def __init__(self, model: Any, info: BaseInfo, settings: Settings, kernel: str | None) -> None:
        self._info, self._settings, self._kernel = info, settings, kernel
        self._survey = survey(model, info)
        self._model = model
        self._modules = list(self._survey.projections.values())
        self._embedding = model.get_input_embeddings().weight.data
        self._head = model.get_output_embeddings()
        self._plan = cache(partial(plan_caches, self._survey, settings, info))  # by the KV cache's item size

    def __iter__(self) -> Iterator[Candidate]:
        step_rows = () if self._survey.mixers else (1,)  # with a recurrent state, only replays are checked by size
        if self._kernel == TRITON:
            repack_for_triton(self._survey.decoder)  # it takes memory, so before the KV cache is sized
            more_rows = (16,) if self._info.device == "cpu" else (16, 32, 64, 256)
            build = partial(self._triton, self._plan(self._embedding.dtype.itemsize))
            if self._settings.cuda_graphs and graphs.can_capture(self._embedding.device):
                sizes = graphs.graph_sizes(max(64, self._settings.max_batch))
                reason = self._why_no_graphs()
                if reason:
                    log.warning("Serving without CUDA graphs: %s.", reason)
                else:
                    longer = () if self._survey.mixers else (128, 256)
                    yield Candidate("generic on CUDA graphs", partial(build, sizes), (*sizes, *longer))
            yield Candidate("generic on Triton", build, step_rows and step_rows + more_rows)
        elif self._kernel:
            reason = self._why_not_native()
            if reason:
                log.warning("Serving with torch, without the faster CPU kernel: %s.", reason)
            else:
                storage = native_storage(self._survey, self._settings.dtype == "auto")
                build = partial(self._native, self._kernel, storage, self._plan(storage.itemsize))
                name = f"generic on the {self._kernel} kernel"
                if heads_fit(self._survey):  # or attention is torch's, which a recording cannot follow
                    recorded = partial(build, records=True)
                    yield Candidate(f"{name} with recorded steps", recorded, CHECKED_ROWS, self._drop_repacked)
                yield Candidate(name, build, step_rows, self._drop_repacked)
        yield Candidate("generic on torch", partial(self._torch, self._plan(self._embedding.dtype.itemsize)), step_rows)

    @property
    def _experts(self) -> list[nn.Module]:
        return [module for path, module in self._survey.decoder.named_modules() if path.endswith(".experts")]

    def _why_no_graphs(self) -> str | None:
        from adapter_hub.model.kernels.triton.experts import why_not_routed

        return next(filter(None, map(why_not_routed, self._experts)), None)

    def _why_not_native(self) -> str | None:
        kinds = {type(module).__name__ for module in self._modules if not is_plain_linear(module)}
        if kinds:
            return f"the model's projections are {', '.join(sorted(kinds))}"
        return why_not_packable([*map(native_weight, self._modules), weight_of(self._head)])

    def _torch(self, plan: Plan) -> PackedRunner:
        projections = TorchProjections(self._modules, self._head, self._embedding)
        return self._runner("torch", projections, torch_kinds(self._embedding), plan)

    def _triton(self, plan: Plan, graph_sizes: tuple[int, ...] = ()) -> PackedRunner:
        from adapter_hub.model.kernels.triton.experts import routed_experts
        from adapter_hub.model.kernels.triton.launch import Launcher
        from adapter_hub.model.kernels.triton.sampling import TritonSampling
        from adapter_hub.model.runners.generic.triton_parts import TritonProjections, triton_kinds

        launcher = Launcher.on(self._embedding.device, self._embedding.dtype)
        projections = TritonProjections(self._modules, self._head, self._embedding, launcher)
        exceptions = []
        if self._settings.gpu_kernel == "auto":
            exceptions = projections.tune(cache_for(self._settings), max(graph_sizes, default=0))
        name = "Triton, CUDA graphs" if graph_sizes else "Triton"
        if self._info.device == "cpu":
            name += ", interpreted"
        kinds = triton_kinds(launcher, self._embedding, plan[1])
        if graph_sizes:
            experts: Forwards = {module: routed_experts(launcher, module) for module in self._experts}
            kinds = dataclasses.replace(kinds, graph_forwards=experts)
        sampling = TritonSampling(launcher)
        runner = self._runner("; ".join([name, *exceptions]), projections, kinds, plan, sample=sampling)
        if graph_sizes:
            runner.capture_graphs(graph_sizes, sampling)
        return runner

    def _native(self, instructions: str, storage: torch.dtype, plan: Plan, records: bool = False) -> PackedRunner:
        weights = [native_weight(module) for module in self._modules]
        compact = self._settings.dtype == "auto"
        base = NativeBase(instructions, compact, weights, weight_of(self._head), self._info.tied, self._embedding)
        self._native_base = base
        rounding = ", float16 adapters" * compact + " and KV" * (storage == torch.float16) + base.rounding
        projections = NativeProjections(self._modules, base)
        kinds = native_kinds(self._survey, instructions, storage, projections)
        runner = self._runner(f"{instructions} kernel", projections, kinds, plan, rounding, kind=RecordedDecoder)
        if records:
            try:
                cast(RecordedDecoder, runner.decoder).record(load_layer_kinds(instructions), self._dynamic(kinds))
            except NotRecordable as reason:
                log.warning("Serving without recorded steps, which decode faster: %s.", reason)
            else:
                runner.info = replace(runner.info, runner=f"generic ({instructions} kernel, recorded steps)")
        return runner

    def _dynamic(self, kinds: LayerKinds) -> list[nn.Module]:
        """The modules whose code may depend on a step's values, on its sequences or on its adapters."""
        paths = [parameter.path.rpartition(".")[0] for parameter in self._info.parameters.values()]
        routed = [self._model.get_submodule(path) for path in paths]
        mixers = [module for module in self._survey.mixers if module not in kinds.mixers]
        # A second table may be in GGUF's blocks, and some kinds of RoPE compare the positions with a limit.
        tables = [
            module
            for module in self._survey.decoder.modules()
            if isinstance(module, nn.Embedding) or type(module).__name__.endswith("RotaryEmbedding")
            if module is not self._model.get_input_embeddings()
        ]
        return [*self._experts, *routed, *mixers, *tables]

    def _drop_repacked(self) -> None:
        """Frees the model's own 4-bit weights, of which the kernel now has a packed copy."""
        for module in self._modules:
            weight_of(module).release(module)
        let_go([self._head.weight], self._native_base.head_rows)

    def _runner(
        self,
        name: str,
        projections: Projections,
        kinds: LayerKinds,
        plan: Plan,
        rounding: str = "",
        sample: Sample = sample,
        kind: type[GenericDecoder] = GenericDecoder,
    ) -> PackedRunner:
        capacity, context = plan
        least = check_blocks(self._info)
        sizes = dataclasses.replace(
            capacity,
            blocks=max(capacity.blocks, least),
            window_blocks=max(capacity.window_blocks, least),
            states=max(capacity.states, _CHECKED_SEQUENCES),
        )
        decoder = kind(self._survey, projections, RoutedLoras(self._model, self._info), kinds, sizes)
        precision = self._info.precision + rounding
        info = replace(self._info, runner=f"generic ({name})", context=context, precision=precision)
        capacity = with_overlap(capacity, info, self._kernel)
        finish = partial(finish_logits, self._survey.decoder.config)
        return PackedRunner(decoder, Sampler(sample), self._embedding, info, capacity, finish)
