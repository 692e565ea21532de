"""Checks a request's images: first what can be counted, then their headers, and only then their pixels."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from PIL import UnidentifiedImageError
from PIL.Image import DecompressionBombError

from adapter_hub.core.pixels import FORMATS, decode, open_image
from adapter_hub.errors import BadRequest, HubError, LimitExceeded
from adapter_hub.settings import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MAX_IMAGES, MAX_REQUEST_PIXELS, MIB
from adapter_hub.text.chat import Image

MAX_REQUEST_BYTES = 3 * MAX_IMAGE_BYTES  # a stored conversation can bring more than a body can
_decoding = threading.BoundedSemaphore(2)  # each may hold half a gigabyte


def _too_many_pixels(image: Image, size: str) -> LimitExceeded:
    return LimitExceeded(
        f"The image in {image.where} is {size}over the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down.",
        image.where,
    )


@contextmanager
def _reading(image: Image) -> Iterator[None]:
    try:
        yield
    except HubError:
        raise
    except DecompressionBombError:
        raise _too_many_pixels(image, "") from None
    except UnidentifiedImageError:
        kinds = ", ".join(FORMATS)
        raise BadRequest(
            f"{image.where} holds no image that the hub reads. Send one of {kinds}.", image.where
        ) from None
    except Exception as error:  # each of Pillow's formats has errors of its own
        raise BadRequest(
            f"The image in {image.where} is damaged ({str(error)[:100]}). Send the whole file, in base64.", image.where
        ) from None


def check_limits(images: Sequence[Image]) -> None:
    """Decodes no pixel."""
    if len(images) > MAX_IMAGES:
        raise LimitExceeded(f"There are {len(images)} images, over the limit of {MAX_IMAGES}. Send fewer.", "messages")
    for image in images:
        if image.size > MAX_IMAGE_BYTES:
            raise LimitExceeded(
                f"The image in {image.where} is over the limit of {MAX_IMAGE_BYTES // MIB} MiB. "
                "Scale it down, or save it as JPEG.",
                image.where,
            )
    if sum(image.size for image in images) > MAX_REQUEST_BYTES:
        raise LimitExceeded(
            f"The images together are over the limit of {MAX_REQUEST_BYTES // MIB} MiB. Send fewer.", "messages"
        )
    pixels = 0
    for image in images:
        with _reading(image):
            width, height = open_image(image.content).size
        if width * height > MAX_IMAGE_PIXELS:
            raise _too_many_pixels(image, f"{width} x {height}, ")
        pixels += width * height
    if pixels > MAX_REQUEST_PIXELS:
        raise LimitExceeded(
            f"The images together are over the limit of {MAX_REQUEST_PIXELS:,} pixels. Send fewer, or smaller ones.",
            "messages",
        )


def upright_size(image: Image) -> tuple[int, int]:
    """Decodes all of it, so that a damaged file is refused here and never fails a step."""
    with _decoding, _reading(image):
        return decode(image.content).size
