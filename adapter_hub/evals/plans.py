"""What a run measures, fixed when it starts."""

from msgspec import Struct

from adapter_hub.core.models import ModelSettings


class Contestant(Struct, frozen=True):
    reference: str  # name@version, or a base's name
    digest: str | None
    base: str
    step: int | None
    settings: ModelSettings


class RunPlan(Struct, frozen=True):
    filename: str
    rows: int
    models: dict[str, Contestant]  # by the name that the report shows
    baseline: str
    max_tokens: int
