import asyncio
from dataclasses import dataclass, field
from typing import Any

from litestar import Request

from adapter_hub.api.http.outcomes import Outcomes
from adapter_hub.evals.runs import Evaluations
from adapter_hub.hub.admin import Admin
from adapter_hub.hub.hub import Hub
from adapter_hub.settings import Settings

Incoming = Request[Any, Any, Any]


@dataclass
class Service:
    """What the routes serve. The port opens first, so the last three are set once `ready` is."""

    settings: Settings
    ready: asyncio.Event = field(default_factory=asyncio.Event)
    uploads: Outcomes = field(default_factory=Outcomes)
    start_seconds: float | None = None  # from the launch of the process
    hub: Hub = field(init=False)
    admin: Admin = field(init=False)
    evaluations: Evaluations = field(init=False)


def service_of(request: Incoming) -> Service:
    return request.app.state.service


def hub_of(request: Incoming) -> Hub:
    return service_of(request).hub
