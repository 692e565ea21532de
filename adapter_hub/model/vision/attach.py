"""Finds a loaded base's tower, and puts it before the runner."""

import logging
from typing import Any, cast

from adapter_hub.core.adapters import BaseModule, Tower, module_stem
from adapter_hub.core.pixels import Processor
from adapter_hub.core.steps import Runner
from adapter_hub.model.loading.completeness import missing_for_images
from adapter_hub.model.runners.stock import StockRunner
from adapter_hub.model.vision.families import FAMILIES
from adapter_hub.model.vision.runner import StockVisionRunner, VisionRunner
from adapter_hub.model.vision.tower import ImageEncoder

log = logging.getLogger(__name__)


def _tower_modules(model: Any) -> dict[str, BaseModule]:
    language = {*model.get_decoder().modules(), model.get_output_embeddings()}
    return {
        module_stem(path): BaseModule(path, module.in_features, module.out_features)
        for path, module in model.named_modules()
        if hasattr(module, "in_features") and module not in language
    }


def _processor_or_refusal(model: Any, name: str) -> Processor | str:
    if model.config.model_type not in FAMILIES:
        return f"the hub does not run the tower of a {model.config.model_type} model"
    if missing := missing_for_images(model):
        return f"it has no weights for {missing}. Save the model with its tower"
    try:
        return Processor(name)
    except Exception as error:
        log.debug("The processor was not loaded", exc_info=True)
        cause = str(error).strip().partition("\n")[0][:200].rstrip(". ")
        return f"its processor cannot be loaded ({cause}). Save the processor beside the model"


def with_vision(runner: Runner, model: Any) -> Runner:
    config = model.config
    found, modules = _processor_or_refusal(model, runner.info.name), _tower_modules(model)
    if isinstance(found, str):
        log.warning("Serving text only: %s.", found)
        return cast(Runner, VisionRunner(runner, model, Tower(modules, refusal=found), None))
    asks = getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision"
    tower = Tower(modules, token=config.image_token_id, is_bidirectional=asks or config.model_type == "gemma3")
    kind = StockVisionRunner if isinstance(runner, StockRunner) else VisionRunner
    return cast(Runner, kind(runner, model, tower, ImageEncoder(model, found, runner.info)))
