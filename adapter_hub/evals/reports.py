"""A stored run as a summary, as rows, and as files."""

import csv
import io
import re
from sqlite3 import Row
from typing import Any

import msgspec

from adapter_hub.catalog.evals import EvalStore
from adapter_hub.errors import BadRequest
from adapter_hub.evals.datasets import Example
from adapter_hub.evals.metrics import Result, change, compare, measure
from adapter_hub.evals.plans import RunPlan

Json = dict[str, Any]
_COLUMNS = (
    "model",
    "line",
    "prompt",
    "expected",
    "output",
    "loss",
    "exact_match",
    "json_valid",
    "truncated",
    "change",
)
# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
_NOT_LEFT_AS_TEXT = re.compile(r"[\s=+\-@'＝＋－＠]|[$€£(.#]?\d|(true|false)$|[a-z]{3,9}[ -]?\d{1,4}$", re.I)


def _progress(row: Row) -> tuple[Json, RunPlan]:
    plan = msgspec.json.decode(row["plan"], type=RunPlan)
    return {
        **{key: row[key] for key in ("id", "status", "error", "created_at", "done")},
        "total": plan.rows * len(plan.models),
        "data": {"filename": plan.filename, "rows": plan.rows, "digest": row["dataset"]},
        "max_tokens": plan.max_tokens,
        "baseline": plan.baseline,
    }, plan


def overview(store: EvalStore) -> list[Json]:
    return [progress | {"models": list(plan.models)} for progress, plan in map(_progress, store.runs())]


def _results(store: EvalStore, run_id: str, plan: RunPlan) -> dict[str, dict[int, Result]]:
    results: dict[str, dict[int, Result]] = {name: {} for name in plan.models}
    for model, example, result in store.results(run_id):
        results[model][example] = msgspec.json.decode(result, type=Result)
    return results


def _in_run(plan: RunPlan, name: str, param: str) -> str:
    if name not in plan.models:
        raise BadRequest(f"{name[:200]} is not in this run. Its models are: {', '.join(plan.models)}.", param)
    return name


def summary(store: EvalStore, run_id: str, baseline: str | None = None) -> Json:
    report, plan = _progress(store.run(run_id))
    report["baseline"] = baseline = _in_run(plan, baseline or plan.baseline, "baseline")
    report["models"] = msgspec.to_builtins(plan.models)
    if report["status"] == "running":
        return report
    results = _results(store, run_id, plan)
    for name, own in results.items():
        pairs = [(result, results[baseline][index]) for index, result in own.items() if index in results[baseline]]
        versus = compare(pairs) if name != baseline else None
        report["models"][name] |= measure(list(own.values())) | {"versus_baseline": versus}
    return report


def rows(store: EvalStore, run_id: str, model: str | None, changed: str | None, baseline: str | None) -> list[Json]:
    wanted = {
        None: ("better", "worse", None),
        "any": ("better", "worse"),
        "better": ("better",),
        "worse": ("worse",),
    }
    if changed not in wanted:
        raise BadRequest("changed must be better, worse or any.", "changed")
    run = store.run(run_id)
    plan = _progress(run)[1]
    examples = msgspec.json.decode(store.examples(run["dataset"]), type=list[Example])
    results = _results(store, run_id, plan)
    reference = results[_in_run(plan, baseline or plan.baseline, "baseline")]
    listed = []
    for name in [_in_run(plan, model, "model")] if model else plan.models:
        for index, result in results[name].items():
            other = reference.get(index)
            if (verdict := change(result, other) if other else None) in wanted[changed]:
                versus = {"baseline_output": other and other.output, "baseline_loss": other and other.loss}
                own = msgspec.to_builtins(examples[index]) | msgspec.to_builtins(result) | {"loss": result.loss}
                listed.append({"model": name, "row": index} | own | {"change": verdict} | versus)
    return listed


def as_json_lines(listed: list[Json]) -> bytes:
    return msgspec.json.Encoder().encode_lines(listed)


def as_csv(listed: list[Json]) -> bytes:
    """With a byte-order mark for Excel, and an apostrophe before text that would not stay text."""
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow(_COLUMNS)
    for row in listed:
        cells = [row["messages"][-1]["content"] if column == "prompt" else row[column] for column in _COLUMNS]
        writer.writerow([f"'{c}" if isinstance(c, str) and _NOT_LEFT_AS_TEXT.match(c) else c for c in cells])
    return out.getvalue().encode("utf-8-sig")
