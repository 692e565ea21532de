import os
import threading
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence, Sized
from contextlib import closing
from typing import Any, Self, TypeVar

from adapter_hub.client import DEFAULT_URL, Client, key_or_default
from adapter_hub.errors import BadRequest, Conflict
from adapter_hub.sdk.connection import Connection
from adapter_hub.sdk.judging import JudgingMethods
from adapter_hub.sdk.options import settings_from
from adapter_hub.sdk.progress import progress_bar
from adapter_hub.sdk.prompts import Prompt, classification_of, many, replies_to, scores_of
from adapter_hub.sdk.records import Classification, Reply, Score

T = TypeVar("T")


def _close_from_elsewhere(connection: Connection) -> None:
    """The collector may be running on one of the threads that closing waits for."""
    threading.Thread(target=connection.close, daemon=True).start()


class Hub(JudgingMethods):
    """A hub in this process, or with `Hub.connect` a running one. Every failure is a `HubError`."""

    def __init__(self, base: str | os.PathLike[str], *, progress: bool | None = None, **options: Any) -> None:
        """`options` are the flags of `adapter-hub serve`. `progress` is by default shown where someone watches."""
        self._attach(Connection.in_process(settings_from(base, options), progress), progress)

    @classmethod
    def connect(cls, url: str | None = None, key: str | None = None, *, progress: bool | None = None) -> Self:
        """Waits for a hub that is loading. The defaults are the command's."""
        client = Client(url or os.environ.get("ADAPTER_HUB_URL") or DEFAULT_URL, key_or_default(key))
        hub = cls.__new__(cls)
        hub._attach(Connection.over_http(client), progress)
        return hub

    def _attach(self, connection: Connection, progress: bool | None) -> None:
        self._connection, self._client, self._progress = connection, connection.client, progress
        self._has_slept = False
        self._when_dropped = weakref.finalize(self, _close_from_elsewhere, connection)
        self._when_dropped.atexit = False

    def close(self) -> None:
        """Frees the device, if the hub is in this process."""
        self._when_dropped.detach()
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        model: str | None = None,
        *,
        n: int = 1,
        max_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        logprobs: bool = False,
        **fields: Any,
    ) -> list[list[Reply]]:
        """`n` replies to each prompt. Messages go through the template; text and token ids are continued as they are.

        `fields` are those of /v1/chat/completions, such as `top_p`, `stop`, `tools` and `response_format`.
        """
        fields |= {"n": n, "max_tokens": max_tokens, "temperature": temperature, "seed": seed, "logprobs": logprobs}
        return list(self.iter_generate(prompts, model, **fields))

    def iter_generate(
        self, prompts: Prompt | Iterable[Prompt], model: str | None = None, **fields: Any
    ) -> Iterator[list[Reply]]:
        """As `generate`, but yields each prompt's replies, in order, while later ones are still being written."""
        self._require_awake()
        connection, items, n = self._connection, many(prompts), fields.get("n")
        fields["model"] = model
        results = connection.each(lambda one: replies_to(connection, one, fields), items, n if type(n) is int else 1)
        return self._shown(results, items, "Generating")

    def score(
        self,
        prompts: Prompt | Iterable[Prompt],
        continuations: Sequence[str] | Sequence[Sequence[str]],
        model: str | None = None,
        *,
        end_turn: bool = False,
        **fields: Any,
    ) -> list[list[Score]]:
        """The log-probability of each continuation after each prompt. Give one list for all prompts, or one each."""
        self._require_awake()
        items, fields = list(many(prompts)), fields | {"model": model, "end_turn": end_turn}
        options: Sequence[Any] = [continuations] if isinstance(continuations, str) else list(continuations)
        if all(isinstance(one, str) for one in options):
            options = [options] * len(items)
        if len(options) != len(items) or any(isinstance(one, str) for one in options):
            raise BadRequest(f"Give one list of continuations, or a list for each of the {len(items)} prompts.")
        connection, widest = self._connection, max(map(len, options), default=1)
        pairs = zip(items, options, strict=True)
        results = connection.each(lambda pair: scores_of(connection, pair[0], pair[1], fields), pairs, widest)
        return list(self._shown(results, items, "Scoring"))

    def classify(self, inputs: Prompt | Iterable[Prompt], model: str, **fields: Any) -> list[Classification]:
        """A classifier's or a reward model's verdict on each text, conversation or list of token ids."""
        self._require_awake()
        connection, items = self._connection, many(inputs)
        results = connection.each(lambda one: classification_of(connection, one, fields | {"model": model}), items)
        return list(self._shown(results, items, "Classifying"))

    def sleep(self) -> None:
        """Let running requests end, and give the KV store's memory to whatever else uses the device."""
        self._has_slept = True
        self._client.post("/sleep")

    def wake(self) -> None:
        self._client.post("/wake_up")
        self._has_slept = False

    @property
    def asleep(self) -> bool:
        return self._client.get("/is_sleeping")["is_sleeping"]

    def _require_awake(self) -> None:
        """Other clients wait for the hub to wake. The one that has to wake it would wait for ever."""
        if self._has_slept and self.asleep:
            raise Conflict("The hub is asleep, and this needs its model. Call wake() first.")

    def _shown(self, results: Generator[T, None, None], items: Iterable[object], description: str) -> Iterator[T]:
        total = len(items) if isinstance(items, Sized) else None
        with closing(results), progress_bar(self._progress, description, "prompt", total) as bar:
            for result in results:
                bar.update()
                yield result
