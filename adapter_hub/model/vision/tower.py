"""Runs a base's tower and projector on one image, through the model's own forward."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from adapter_hub.core.adapters import BaseInfo
from adapter_hub.core.images import PlacedImage
from adapter_hub.core.jobs import Job
from adapter_hub.core.pixels import Processor, decode
from adapter_hub.model.adapters.patches import Patch, patched


class _Reached(Exception):
    """Stops the forward where the language model begins."""


class ImageEncoder:
    def __init__(self, model: Any, processor: Processor, info: BaseInfo) -> None:
        self._model, self._processor = model.base_model, processor  # without the head, which a runner may repack
        self._decoder, self._token = model.get_decoder(), model.config.image_token_id
        self._device, self._dtype = torch.device(info.device), getattr(torch, info.dtype)
        # Gemma 4 has a second table, in which an image's rows are padding.
        config = self._decoder.config
        self.stand_in = config.pad_token_id if getattr(config, "hidden_size_per_layer_input", 0) else None

    def encode(self, image: PlacedImage, patches: dict[nn.Module, Patch]) -> Tensor:
        """[1 + layers that add more, rows, hidden]"""
        inputs = {
            name: value.to(self._device, self._dtype if value.is_floating_point() else None)
            for name, value in self._processor(decode(image.content), image.options)[1].items()
            if name != "attention_mask" and not name.endswith("token_type_ids") and torch.is_tensor(value)
        }
        is_image, reached = inputs["input_ids"][0] == self._token, dict[str, Any]()

        def stop(_: nn.Module, __: Any, arguments: dict[str, Any]) -> None:
            reached.update(arguments)
            raise _Reached

        # Given no positions, Qwen would work its own out and keep them for whichever sequence comes next.
        positions = torch.arange(len(is_image), device=self._device)[None]
        with self._decoder.register_forward_pre_hook(stop, with_kwargs=True), patched(patches), suppress(_Reached):
            self._model(**inputs, position_ids=positions, use_cache=False)
        return torch.stack([reached["inputs_embeds"][0, is_image], *(reached.get("deepstack_visual_embeds") or ())])

    def positions(self, job: Job) -> np.ndarray | None:
        """[axes, prompt] for M-RoPE, where an image takes as many positions as its longer side has rows."""
        if not hasattr(self._model, "get_rope_index"):
            return None
        ids, grids = torch.tensor([job.prompt]), torch.tensor([image.grid for image in job.images])
        is_image = torch.zeros_like(ids)
        for run in (run for image in job.images for run in image.runs):
            is_image[0, run.start : run.stop] = 1
        return self._model.get_rope_index(ids, mm_token_type_ids=is_image, image_grid_thw=grids)[0][:, 0].numpy()
