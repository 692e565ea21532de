"""What a run measures, fixed when it starts."""

import msgspec
from msgspec import Struct

from adapter_hub.core.models import ModelSettings
from adapter_hub.errors import Conflict
from adapter_hub.hub.models import Model

NO_BASELINE = "none"


class PlannedModel(Struct, frozen=True):
    reference: str  # name@version, or a base's name
    digest: str | None
    base: str
    step: int | None
    settings: ModelSettings
    precision: str | None = None  # format 1 did not record it

    @classmethod
    def of(cls, model: Model) -> "PlannedModel":
        info, step = model.base.backend.info, model.version.step if model.version else None
        return cls(model.reference, model.digest, info.name, step, model.settings, info.precision)

    def check_unchanged(self, model: Model) -> None:
        now = PlannedModel.of(model)
        if (now.digest, now.base) != (self.digest, self.base):
            raise Conflict(f"{self.reference} is no longer the adapter that this run began with. Start a new run.")
        if self.precision not in (None, now.precision):
            raise Conflict(
                f"This run began in {self.precision}, and the hub now serves {now.precision}. "
                "Figures from the two cannot be mixed. Its finished rows are kept; start a new run."
            )


class RunPlan(Struct, frozen=True):
    filename: str
    rows: int
    models: dict[str, PlannedModel]  # by the name that the report shows
    baseline: str | None
    max_tokens: int
    unused_fields: list[str] = []

    @classmethod
    def decode(cls, stored: str) -> "RunPlan":
        return msgspec.json.decode(stored, type=cls)

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()
