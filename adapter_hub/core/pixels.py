"""From an image's file to what a tower reads, by the base's own processor."""

import copy
import functools
import io
import json
import threading
from typing import Any

from PIL import Image, ImageOps

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_NOT_SETTINGS = ("auto_map", "device", "return_tensors")


def open_image(content: bytes) -> Image.Image:
    """Reads only the header."""
    return Image.open(io.BytesIO(content), formats=FORMATS)


def decode(content: bytes) -> Image.Image:
    """As transformers' `load_image`: turned by its EXIF tag, and with any alpha channel dropped."""
    return ImageOps.exif_transpose(open_image(content)).convert("RGB")


class Processor:
    """`options` are an adapter's own image processor as JSON, or empty for the base's."""

    def __init__(self, base: str) -> None:
        from transformers import AutoProcessor

        self._own = AutoProcessor.from_pretrained(base, trust_remote_code=False)
        if not hasattr(self._own, "image_processor"):
            raise OSError("no image processor is saved with it")
        self.placeholder: str = self._own.image_token  # what a chat template writes for an image
        self.chat_template: str | dict[str, str] | None = self._own.chat_template
        self._with = functools.lru_cache(64)(self._build)
        self._lock = threading.Lock()  # each call sets the tokenizer's padding

    def _build(self, options: str) -> Any:
        processor = copy.copy(self._own)
        if options:
            saved = {key: value for key, value in json.loads(options).items() if key not in _NOT_SETTINGS}
            processor.image_processor = type(self._own.image_processor).from_dict(saved)
        return processor

    def differs(self, options: str) -> bool:
        return self._with(options).image_processor.to_dict() != self._own.image_processor.to_dict()

    def __call__(self, image: Image.Image, options: str) -> tuple[str, dict[str, Any]]:
        """The text that replaces the placeholder, and the model's inputs for that text alone."""
        with self._lock:
            inputs = dict(
                self._with(options)(
                    images=[[image]],
                    text=[self.placeholder],
                    add_special_tokens=False,
                    return_tensors="pt",
                    return_text_replacement_offsets=True,
                )
            )
        return inputs.pop("text_replacement_offsets")[0][0]["replacement"], inputs
