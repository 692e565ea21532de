import asyncio
from collections.abc import Sequence

from adapter_hub.catalog.catalog import Catalog
from adapter_hub.catalog.responses import ResponseStore
from adapter_hub.errors import LimitExceeded, QueueFull
from adapter_hub.hub.generation import Doorbell, Generation
from adapter_hub.hub.metrics import Metrics
from adapter_hub.hub.models import Base, Model, Models
from adapter_hub.hub.reply import Reply
from adapter_hub.hub.requests import Plan, Request, plan
from adapter_hub.settings import MAX_LOGPROB_ENTRIES, Settings


class Hub:
    def __init__(self, settings: Settings, catalog: Catalog, bases: list[Base]) -> None:
        self.settings, self.catalog, self.bases = settings, catalog, bases
        self.models = Models(catalog, bases, settings)
        self.metrics = Metrics(bases)
        self.responses = ResponseStore(catalog.database, settings.response_days)
        self._doorbell = Doorbell()
        self._in_flight = 0

    @property
    def failure(self) -> str | None:
        return next(filter(None, (base.backend.failure for base in self.bases)), None)

    async def generate(self, model: Model, *requests: Request) -> Generation:
        """Every refusal comes from here, before any of the reply is sent."""
        self._check_room(sum(request.n for request in requests))
        return self.start(await asyncio.to_thread(lambda: [p for request in requests for p in plan(model, request)]))

    def start(self, plans: Sequence[Plan]) -> Generation:
        if sum(plan.most_logprobs for plan in plans) > MAX_LOGPROB_ENTRIES:
            raise LimitExceeded(
                f"The reply could hold over the limit of {MAX_LOGPROB_ENTRIES} log-probabilities. "
                "Ask for fewer alternatives, or set a lower limit on its tokens."
            )
        if interactive := sum(not plan.job.background for plan in plans):
            self._check_room(interactive)
        self._in_flight += interactive
        return Generation(list(plans), self._doorbell, self._ended)

    def _check_room(self, count: int) -> None:
        limit = self.settings.max_queue
        if count > limit:
            raise LimitExceeded(f"This request needs {count} sequences, over --max-queue {limit}. Split it up.")
        if self._in_flight + count > limit:
            raise QueueFull(f"The queue is at its limit of {limit} sequences (--max-queue). Try again shortly.")

    def _ended(self, reply: Reply, outcome: str) -> None:
        self._in_flight -= not reply.plan.job.background
        if reply.plan.is_counted:
            self.metrics.record(reply, outcome)
