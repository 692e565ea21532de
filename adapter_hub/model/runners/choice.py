"""Chooses between the packed and the stock runner, and sizes the one chosen."""

import dataclasses
import gc
import logging
from typing import Any

import torch
from msgspec.structs import replace

from adapter_hub.core.adapters import BaseInfo
from adapter_hub.core.steps import BLOCK, Capacity, Runner, blocks_for
from adapter_hub.errors import StartupError
from adapter_hub.model.architecture import read_architecture, read_weights, why_not_packed
from adapter_hub.model.kernels.native.decoder import NativeDecoder, why_not_native
from adapter_hub.model.loading.describe import describe
from adapter_hub.model.loading.loader import LoadPlan, free_memory, load_base
from adapter_hub.model.runners import self_check
from adapter_hub.model.runners.packed import Decoder, PackedRunner
from adapter_hub.model.runners.self_check import SelfCheck
from adapter_hub.model.runners.stock import StockRunner
from adapter_hub.model.runners.torch_decoder import TorchDecoder
from adapter_hub.settings import GIB, MIB, Settings

log = logging.getLogger(__name__)
_BATCHES = [[True], [False], [True, False, True]]


def choose_runner(plan: LoadPlan, requested: str, settings: Settings, kernel: str | None) -> Runner:
    model, quant = load_base(plan)
    info = describe(model, plan, requested, quant)
    step_tokens = settings.step_tokens or (2048 if plan.device.type == "cuda" else 384)
    stock = StockRunner(model, info, Capacity(1, min(step_tokens, 256), blocks_for(info.context), 0, False, 0))
    check = SelfCheck(stock)
    reason = "--runner stock" if settings.runner == "stock" else why_not_packed(model, info.context)
    if reason is None:
        packed = _build_packed(model, info, settings, kernel)
        if (failure := check.failure(packed, _BATCHES)) is None:
            token_values = read_architecture(model.config).kv_values
            _try_static_steps(packed, check, settings)
            del model, stock
            gc.collect()  # the modules' own copies of whatever was repacked
            _size(packed, settings, plan.device, token_values, step_tokens)
            return packed
        reason = f"the packed runner FAILED its self-check ({failure})"
    if settings.runner == "packed":
        raise StartupError(f"--runner packed cannot serve {plan.name}: {reason}. Leave --runner out.")
    log.warning("Serving one request at a time with the stock runner: %s.", reason)
    if failure := check.failure(stock, _BATCHES[:2]):
        log.warning("Prompts are read in one pass, since reading in chunks failed the self-check: %s.", failure)
        stock.capacity = dataclasses.replace(stock.capacity, step_tokens=info.context)
    return stock


def _build_packed(model: Any, info: BaseInfo, settings: Settings, kernel: str | None) -> PackedRunner:
    shape, weights = read_architecture(model.config), read_weights(model)
    table = model.get_input_embeddings().weight.data
    if kernel and (reason := why_not_native(shape, weights)):
        log.warning("Serving with torch, without the faster CPU kernel: %s.", reason)
        kernel = None
    decoder: Decoder
    if kernel:
        decoder = NativeDecoder(shape, weights, kernel, compact=settings.dtype == "auto", tied=info.tied)
    else:
        decoder = TorchDecoder(shape, weights, table.dtype)
    decoder.allocate(self_check.BLOCKS)
    precision = info.precision + (", float16 adapters and KV" if decoder.storage != table.dtype else "")
    if isinstance(decoder, NativeDecoder) and decoder.integer:
        precision += ", 16-bit integer products"
    info = replace(info, runner=f"packed ({decoder.name})", precision=precision)
    return PackedRunner(decoder, table, info, Capacity(1, BLOCK, self_check.BLOCKS, 0, False, 0))


def _try_static_steps(runner: PackedRunner, check: SelfCheck, settings: Settings) -> None:
    decoder = runner.decoder
    if not (isinstance(decoder, TorchDecoder) and settings.cuda_graphs and runner.info.device != "cpu"):
        return
    if failure := enable_static_steps(runner, decoder, check):
        log.warning("Decode steps run eagerly, since CUDA graphs failed the self-check: %s.", failure)
    else:
        runner.info = replace(runner.info, runner="packed (torch, CUDA graphs)")


def enable_static_steps(runner: PackedRunner, decoder: TorchDecoder, check: SelfCheck) -> str | None:
    decoder.use_static_steps()
    failure = check.failure(runner, _BATCHES) or (decoder.static.failure if decoder.static else None)
    if failure:
        decoder.static = None
    return failure


def kv_budget(free: int, on_gpu: bool, adapter_memory: int) -> int:
    """A GPU's store takes what adapters, their bank and a step's activations leave. A CPU's shares the machine."""
    if on_gpu:
        return free - min(2 * adapter_memory, free // 3) - min(2 * GIB, free // 4)
    return min(free // 4, 4 * GIB)


def _size(runner: PackedRunner, settings: Settings, device: torch.device, token_values: int, step_tokens: int) -> None:
    on_gpu = device.type == "cuda"
    block_bytes = BLOCK * token_values * runner.decoder.storage.itemsize
    budget = settings.kv_memory or kv_budget(free_memory(device), on_gpu, settings.adapter_memory)
    blocks, context = budget // block_bytes, runner.info.context
    if blocks < blocks_for(context):
        if settings.max_seq or blocks < 2:
            raise StartupError(
                f"A context of {context} tokens needs {blocks_for(context) * block_bytes / MIB:.0f} MiB of KV "
                f"memory, and there is {budget / MIB:.0f} MiB. Lower --max-seq, or raise --kv-memory."
            )
        log.warning("The context is %d tokens, which is what the KV memory holds.", blocks * BLOCK)
        runner.info = replace(runner.info, context=blocks * BLOCK)
    runner.decoder.allocate(blocks)
    draft_rows = (64 if on_gpu else 18) if settings.speculation else 0
    runner.capacity = Capacity(settings.max_batch, step_tokens, blocks, block_bytes, settings.prefix_cache, draft_rows)
