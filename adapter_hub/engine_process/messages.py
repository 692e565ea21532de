"""What the hub and its engine's process say to each other. Each side reads them in the order they were sent."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from adapter_hub.core.adapters import AdapterHandle
from adapter_hub.core.jobs import EngineStats, Job, Progress
from adapter_hub.errors import Unavailable

SECONDS_TO_END = 30  # for the engine's process, once the hub has stopped sending
Method = Literal["start", "prepare_grammars", "sleep", "wake", "load_unquantized"]

# To the engine.


class Submit(Struct):
    key: int
    job: Job


class Abort(Struct):
    key: int


class Pin(Struct):
    adapters: Sequence[tuple[AdapterHandle, str | None]]


class Forget(Struct):
    digest: str


class ReleaseUnquantized(Struct):
    pass


class Call(Struct):
    """Work that blocks. It gets a thread, and a `Result` with the same key."""

    key: int
    method: Method
    arguments: tuple[Any, ...]


# To the hub. Log records go there too, as they are.


class Outputs(Struct):
    """What one step of the engine gave."""

    # By the job's key. A bare id stands for one more token with nothing to report, and pickles ten times faster.
    progress: list[tuple[int, Progress | int]]
    stats: EngineStats
    failure: Unavailable | None  # once the engine has stopped


class Result(Struct):
    key: int
    value: Any = None
    error: BaseException | None = None


class StageReport(Struct):
    """How far a stage of start-up has come."""

    key: int
    name: str
    total: float | None
    done: float
    has_ended: bool
