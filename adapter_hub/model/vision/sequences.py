"""Which rows of a chunk are an image's, and the tower's outputs that are kept for them."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from adapter_hub.core.images import ImageRows, PlacedImage
from adapter_hub.core.jobs import Job
from adapter_hub.core.steps import Chunk
from adapter_hub.model.adapters.patches import Patch
from adapter_hub.model.vision.tower import ImageEncoder
from adapter_hub.settings import MIB

_KEPT_BYTES = 256 * MIB  # on the host


class _Recent:
    """A prefix hit seldom ends where an image does, and adapters that leave the tower alone share its work."""

    def __init__(self) -> None:
        self._outputs: OrderedDict[tuple[str | None, bytes], Tensor] = OrderedDict()
        self._bytes = 0

    def get(self, key: tuple[str | None, bytes], compute: Callable[[], Tensor]) -> Tensor:
        if key not in self._outputs:
            self._outputs[key] = compute()
            self._bytes += self._outputs[key].nbytes
        self._outputs.move_to_end(key)
        output = self._outputs[key]
        while self._bytes > _KEPT_BYTES:
            self._bytes -= self._outputs.popitem(last=False)[1].nbytes
        return output


@dataclass
class _Sequence:
    positions: np.ndarray | None  # [axes, prompt]
    reading: dict[bytes, Tensor] = field(default_factory=dict)  # the images that its last chunk had rows of


class ImageSequences:
    def __init__(self, encoder: ImageEncoder) -> None:
        self._encoder, self._recent = encoder, _Recent()
        self._sequences: dict[int, _Sequence] = {}

    def release(self, key: int) -> None:
        self._sequences.pop(key, None)

    def rows_of(self, chunk: Chunk, patches: dict[nn.Module, Patch]) -> ImageRows | None:
        """`patches` are its adapter's, on the tower. An image is encoded only once a chunk reaches it."""
        job = chunk.job
        if chunk.key not in self._sequences:
            self._sequences[chunk.key] = _Sequence(self._encoder.positions(job))
        sequence, places, parts = self._sequences[chunk.key], list[int](), []
        earlier, sequence.reading = sequence.reading, {}
        for image in job.images:
            if image.runs[-1].stop <= chunk.start or image.runs[0].start >= chunk.end:
                continue
            output = earlier[image.digest] if image.digest in earlier else self._output(job, image, patches)
            sequence.reading[image.digest] = output
            own = np.concatenate([np.arange(run.start, run.stop) for run in image.runs])
            first, last = own.searchsorted([chunk.start, chunk.end])
            places += (own[first:last] - chunk.start).tolist()
            parts.append(output[:, first:last])
        positions = None if sequence.positions is None else _positions(sequence.positions, chunk)
        if not places and positions is None:
            return None
        return ImageRows(places, torch.cat(parts, 1) if places else None, positions, self._encoder.stand_in)

    def _output(self, job: Job, image: PlacedImage, patches: dict[nn.Module, Patch]) -> Tensor:
        def compute() -> Tensor:
            output = self._encoder.encode(image, patches).cpu()
            if output.shape[1] != (rows := sum(map(len, image.runs))):
                raise ValueError(f"the tower gave {output.shape[1]} rows for an image of {rows} tokens")
            return output

        return (
            self._recent.get((job.digest if patches else None, image.digest), compute) if job.use_cache else compute()
        )


def _positions(prompt: np.ndarray, chunk: Chunk) -> np.ndarray:
    """Past the prompt, all axes go on together from its greatest position."""
    at, length = np.arange(chunk.start, chunk.start + chunk.size), prompt.shape[1]
    return np.where(at < length, prompt[:, np.minimum(at, length - 1)], at - length + prompt[:, -1].max() + 1)
