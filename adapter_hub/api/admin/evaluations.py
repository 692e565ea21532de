"""Evaluation runs."""

import asyncio
import json
from typing import Annotated, Any

from litestar import Response, delete, get, post
from litestar.params import FromPath
from msgspec import Meta, Struct

from adapter_hub.api.http.bodies import read_body
from adapter_hub.api.http.service import Incoming, service_of
from adapter_hub.api.http.wire import Answer, Json
from adapter_hub.errors import BadRequest
from adapter_hub.evals import reports
from adapter_hub.evals.datasets import read_dataset
from adapter_hub.evals.runs import Evaluations


class EvalBody(Struct, forbid_unknown_fields=True):
    models: Annotated[list[str], Meta(min_length=1)]
    data: str | list[dict[str, Any]] | None = None  # a file's text, or its rows
    data_base64: bytes | None = None
    filename: str = "data"
    baseline: str | None = None
    max_tokens: Annotated[int, Meta(ge=0, le=2**31)] = 256


def _runs(request: Incoming) -> Evaluations:
    return service_of(request).evaluations


@post("/admin/evals", opt={"body": EvalBody})
async def start_eval(request: Incoming) -> Json:
    """Check a data set, and start scoring models on it."""
    body = await read_body(request, EvalBody)
    if (body.data is None) == (body.data_base64 is None):
        raise BadRequest("Give either `data` or `data_base64`.", "data")
    raw = body.data_base64 or (body.data if isinstance(body.data, str) else json.dumps(body.data, indent=0)).encode()
    examples = await asyncio.to_thread(read_dataset, raw, body.filename)
    run_id = await _runs(request).create(examples, body.filename, body.models, body.baseline, body.max_tokens)
    return await asyncio.to_thread(reports.summary, _runs(request).store, run_id)


@get("/admin/evals")
async def list_evals(request: Incoming) -> Json:
    """Every run and its progress, newest first."""
    return {"object": "list", "data": await asyncio.to_thread(reports.overview, _runs(request).store)}


@get("/admin/evals/{run_id:str}")
async def show_eval(request: Incoming, run_id: FromPath[str]) -> Json:
    """A run's progress, and once it has stopped, each model's metrics and differences from the baseline."""
    return await asyncio.to_thread(reports.summary, _runs(request).store, run_id, request.query_params.get("baseline"))


@get("/admin/evals/{run_id:str}/rows")
async def eval_rows(request: Incoming, run_id: FromPath[str]) -> Answer:
    """Each row's result, as `?format=json`, `jsonl` or `csv`; `?model=` and `?changed=better|worse|any` narrow it."""
    query = request.query_params
    filters = (query.get("model"), query.get("changed"), query.get("baseline"))
    rows = await asyncio.to_thread(reports.rows, _runs(request).store, run_id, *filters)
    if (kind := query.get("format", "json")) == "json":
        return Response({"object": "list", "data": rows})
    if kind not in ("jsonl", "csv"):
        raise BadRequest("format must be json, jsonl or csv.", "format")
    content = await asyncio.to_thread(reports.as_csv if kind == "csv" else reports.as_json_lines, rows)
    return Response(content, media_type="text/csv" if kind == "csv" else "application/jsonl")


@post("/admin/evals/{run_id:str}/cancel", status_code=200)
async def cancel_eval(request: Incoming, run_id: FromPath[str]) -> Json:
    """Stop a run, and keep the rows that it has finished."""
    await _runs(request).cancel(run_id)
    return await asyncio.to_thread(reports.summary, _runs(request).store, run_id)


@delete("/admin/evals/{run_id:str}")
async def delete_eval(request: Incoming, run_id: FromPath[str]) -> None:
    """Delete a run and its results."""
    await _runs(request).cancel(run_id)
    await asyncio.to_thread(_runs(request).store.delete, run_id)


ROUTES = (start_eval, list_evals, show_eval, eval_rows, cancel_eval, delete_eval)
