"""Recorded traffic. Scoring a reply is open to whoever may ask for one; reading needs the admin key."""

import asyncio
import math
from typing import Annotated

from litestar import delete, get, post
from litestar.response import Stream
from msgspec import Meta, Struct

from adapter_hub.api.admin.changes import count_in_query, switch_in_query
from adapter_hub.api.http import sending
from adapter_hub.api.http.bodies import convert, read_object
from adapter_hub.api.http.service import Incoming, hub_of
from adapter_hub.api.http.wire import Answer, Json
from adapter_hub.catalog.traffic import Selection
from adapter_hub.errors import BadRequest
from adapter_hub.evals.exports import as_json_lines
from adapter_hub.hub import traffic

_USUAL_ROWS, _MOST_ROWS = 50, 1000
_FILTERS = ("model", "min_score", "kind", "finished", "scored")


class Feedback(Struct, forbid_unknown_fields=True):
    id: Annotated[str, Meta(max_length=200)]
    score: Annotated[float, Meta(ge=-1e15, le=1e15)] | bool | None = None
    index: Annotated[int, Meta(ge=0, le=2**31)] | None = None


@post("/v1/feedback", status_code=200, opt={"body": Feedback})
async def feedback(request: Incoming) -> Json:
    """Score a recorded reply by its `id`, and its `index` if it has several choices. A null takes a score back."""
    hub, fields = hub_of(request), await read_object(request)
    body = convert(fields, Feedback)
    if "score" not in fields:
        raise BadRequest("Give a `score`: a number, or null to take one back.", "score")
    score = None if body.score is None else float(body.score)
    was = await asyncio.to_thread(hub.catalog.traffic.score, body.id, body.index, score)
    if score is not None and was["score"] is None:  # so that a retry counts once
        hub.metrics.versions.record_feedback(was["name"], was["version"], score)
    return {"id": body.id, "object": "feedback", "index": was["choice"], "score": score}


def _min_score(request: Incoming) -> float | None:
    if (text := request.query_params.get("min_score")) is None:
        return None
    try:
        if math.isfinite(score := float(text)):
            return score
    except ValueError:
        pass
    raise BadRequest("min_score must be a number, such as 0.5.", "min_score")


async def _selection(request: Incoming, *known: str) -> Selection:
    """A filter that was misspelt would hand out, or delete, more than was meant."""
    hub, query = hub_of(request), request.query_params
    if unknown := [name for name in query if name not in known]:
        raise BadRequest(f"{unknown[0][:80]} is not known here. Use: {', '.join(known)}.", unknown[0][:80])
    if (kind := query.get("kind")) not in (None, "chat", "text"):
        raise BadRequest("kind must be chat or text.", "kind")
    base = hub.models.base_called(query.get("model", ""))
    model = base.name if base else query.get("model")
    if model and not await asyncio.to_thread(hub.catalog.traffic.newest, Selection(model), 1, None):
        await hub.models.check_known(model)
    return Selection(
        model, _min_score(request), kind, switch_in_query(request, "finished"), switch_in_query(request, "scored")
    )


@get("/admin/traffic")
async def list_traffic(request: Incoming) -> Answer:
    """Recorded replies, newest first, and totals by version. Give `next` as `?before=` for the following page."""
    selection = await _selection(request, *_FILTERS, "limit", "before")
    limit, before = count_in_query(request, "limit", 1) or _USUAL_ROWS, count_in_query(request, "before", 1)
    if limit > _MOST_ROWS:
        raise BadRequest(f"limit is over {_MOST_ROWS}. GET /admin/traffic/rows gives them all.", "limit")
    return await sending.whole(lambda: traffic.listing(hub_of(request).catalog.traffic, selection, limit, before))


@get("/admin/traffic/rows")
async def traffic_rows(request: Incoming) -> Answer:
    """JSON Lines of prompt and completion, or with `?pairs=true` of prompt, chosen and rejected."""
    selection = await _selection(request, *_FILTERS, "pairs")
    export = await asyncio.to_thread(
        traffic.export, hub_of(request).catalog.traffic, selection, switch_in_query(request, "pairs")
    )
    left_out = ", ".join(f"{kind}={count}" for kind, count in export.left_out.items())
    headers = {"x-adapter-hub-kind": export.kind} | ({"x-adapter-hub-left-out": left_out} if left_out else {})
    return Stream(as_json_lines(export.rows), media_type="application/jsonl", headers=headers)


@delete("/admin/traffic", status_code=200)
async def delete_traffic(request: Incoming) -> Json:
    """Delete what is recorded of `?model=`."""
    if not (model := (await _selection(request, "model")).model):
        raise BadRequest("Name the model whose traffic is to be deleted, as ?model=NAME.", "model")
    return {"deleted": await asyncio.to_thread(hub_of(request).catalog.traffic.delete, model)}


ROUTES = (feedback, list_traffic, traffic_rows, delete_traffic)
