"""The values of a training script, as JSON."""

import base64
import io
import json
from collections.abc import Mapping
from typing import Any

from adapter_hub.client import Json
from adapter_hub.errors import BadRequest


def plain(value: Any) -> Any:
    """Tensors, arrays and their scalars as Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


def _converted(value: Any) -> Any:
    if (converted := plain(value)) is value:
        raise TypeError(f"a {type(value).__name__} is not JSON")
    return converted


def to_json(body: Json) -> bytes:
    try:
        return json.dumps(body, default=_converted, allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        raise BadRequest(f"The request cannot be sent: {error}. Give finite numbers, text, lists and dicts.") from None


def _wire_part(part: Any) -> Any:
    """transformers' part for a PIL image, as OpenAI's."""
    image: Any = part.get("image") if isinstance(part, Mapping) else None
    if not hasattr(image, "save"):
        return part
    (image.convert("RGB") if image.mode == "CMYK" else image).save(file := io.BytesIO(), "PNG", compress_level=1)
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def wire_turn(turn: Mapping[str, Any]) -> Json:
    content = turn.get("content")
    return dict(turn) | ({"content": list(map(_wire_part, content))} if isinstance(content, list) else {})
