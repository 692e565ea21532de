"""What OpenAI's chat and text completions share: a list of choices, whole or in chunks."""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence

from adapter_hub.api.dialects.sampling import CompletionFields
from adapter_hub.api.http import wire
from adapter_hub.api.http.wire import Json
from adapter_hub.hub.models import Model
from adapter_hub.hub.reply import Delta, Reply


def envelope(prefix: str, kind: str, model: Model) -> Json:
    stamp = {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time())}
    return stamp | wire.identity(model) | {"system_fingerprint": wire.fingerprint(model)}


def totals(replies: Sequence[Reply]) -> Json:
    return {"usage": wire.usage(replies), "timings": wire.timings(replies)}


class Chunks:
    """The last chunk carries the timings: the one with the usage, if that was asked for."""

    def __init__(
        self, head: Json, body: CompletionFields, replies: Sequence[Reply], parts_of: Callable[[Delta], list[Json]]
    ) -> None:
        self._head, self._body, self._replies, self._parts_of = head, body, replies, parts_of
        self._unfinished = len(replies)

    def encode(self, delta: Delta) -> Iterator[bytes]:
        chunks = [self._head | part for part in self._parts_of(delta)]
        self._unfinished -= bool(delta.finish)
        if not self._unfinished:
            if self._body.wants_usage:
                chunks.append(self._head | {"choices": [], "usage": wire.usage(self._replies)})
            chunks[-1]["timings"] = wire.timings(self._replies)
        elif self._body.timings_per_token and len(chunks) > delta.is_first:
            chunks[-1]["timings"] = wire.timings([delta.reply])
        return map(wire.event, chunks)
