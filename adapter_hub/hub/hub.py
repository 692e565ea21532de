import asyncio
from collections.abc import Sequence

from adapter_hub.catalog.catalog import Catalog
from adapter_hub.catalog.responses import ResponseStore
from adapter_hub.errors import LimitExceeded
from adapter_hub.hub.generation import Generation, LoopWaker
from adapter_hub.hub.metrics import Metrics
from adapter_hub.hub.models import Base, Model, Models
from adapter_hub.hub.queue import Queue, Share, current_share
from adapter_hub.hub.reply import Reply
from adapter_hub.hub.requests import Plan, Request, plan
from adapter_hub.settings import MAX_LOGPROB_ENTRIES, Settings

_PLANNED_AT_ONCE = 16  # prompts; between these, a refusal or a client's leaving stops the work


class Hub:
    def __init__(self, settings: Settings, catalog: Catalog, bases: list[Base]) -> None:
        self.settings, self.catalog, self.bases = settings, catalog, bases
        self.models = Models(catalog, bases, settings)
        self.metrics = Metrics(bases)
        self.responses = ResponseStore(catalog.database, settings.response_days)
        self.queue = Queue(settings)
        self._background = Queue(settings)  # never checked for room: its callers limit themselves
        self._waker = LoopWaker()

    @property
    def failure(self) -> str | None:
        return next(filter(None, (base.backend.failure for base in self.bases)), None)

    async def generate(self, model: Model, *requests: Request) -> Generation:
        """Every refusal comes from here, before any of the reply is sent."""
        share, replies, logprobs = current_share(), list[Reply](), 0
        self.queue.check_room(share, sum(request.n for request in requests if not request.background))
        async with share.planning:
            for first in range(0, len(requests), _PLANNED_AT_ONCE):
                some = requests[first : first + _PLANNED_AT_ONCE]
                added = await asyncio.to_thread(_plan_replies, model, some, len(replies))
                logprobs += sum(reply.plan.most_logprobs for reply in added)
                _check_logprobs(logprobs)
                replies += added
        return self._start(replies, share)

    def start(self, plans: Sequence[Plan]) -> Generation:
        _check_logprobs(sum(plan.most_logprobs for plan in plans))
        return self._start([Reply(index, plan) for index, plan in enumerate(plans)], current_share())

    def _start(self, replies: list[Reply], share: Share) -> Generation:
        if all(reply.plan.job.background for reply in replies):
            return Generation(replies, self._background, Share(), self._waker, self.metrics.record)
        self.queue.check_room(share, len(replies))
        return Generation(replies, self.queue, share, self._waker, self.metrics.record)


def _plan_replies(model: Model, requests: Sequence[Request], first_index: int) -> list[Reply]:
    plans = (one for request in requests for one in plan(model, request))
    return [Reply(index, one) for index, one in enumerate(plans, first_index)]


def _check_logprobs(count: int) -> None:
    if count > MAX_LOGPROB_ENTRIES:
        raise LimitExceeded(
            f"The reply could hold over the limit of {MAX_LOGPROB_ENTRIES} log-probabilities. "
            "Ask for fewer alternatives, or set a lower limit on its tokens."
        )
