"""Which version of a name a stored run found best. It blocks."""

from collections.abc import Iterator
from typing import Any

import msgspec

from adapter_hub.catalog.evals import EvalStore
from adapter_hub.catalog.records import Records, Version
from adapter_hub.core.models import ModelSettings
from adapter_hub.errors import BadRequest, NotFound
from adapter_hub.evals.plans import RunPlan, answering
from adapter_hub.evals.reports import Report

Json = dict[str, Any]
_LOWER_IS_BETTER = ("loss", "truncated")


def _summaries(store: EvalStore, run_id: str | None, versions: dict[str, Version]) -> Iterator[tuple[Json, list[Json]]]:
    """Newest first, each with its models that are still these very versions. No figure rests on part of the rows."""
    for row in [store.run(run_id)] if run_id else store.runs():
        planned = RunPlan.decode(row["plan"]).models
        held = [n for n, m in planned.items() if m.reference in versions and versions[m.reference].digest == m.digest]
        if held:
            summary = Report(store, row["id"], compares=False).summary({}, set(), while_running=True)
            models = [summary["models"][name] for name in held]
            if whole := [model for model in models if model.get("rows") == summary["data"]["rows"]]:
                yield summary, whole


def _warnings(best: Json, measured: dict[str, Json], versions: dict[str, Version], current: str | None) -> list[str]:
    warnings = []
    if current and current not in measured:
        warnings.append(f"{current}, which was current, was not in that run, so it may have been better.")
    if answering(msgspec.convert(best["settings"], ModelSettings)) != answering(versions[best["reference"]].settings):
        warnings.append("Its settings have changed since that run.")
    return warnings


def find_best(store: EvalStore, records: Records, name: str, metric: str, run_id: str | None, lowest: bool) -> Json:
    """From the newest run that measured `metric` for the name. A tie goes to the current version, and then by loss."""
    versions = {f"{name}@{one.version}": one for one in records.versions_of(name)}
    serving = records.find(name)
    current = f"{name}@{serving.version}" if isinstance(serving, Version) else None
    sign, known = 1 if lowest or metric in _LOWER_IS_BETTER else -1, dict[str, None]()
    for summary, models in _summaries(store, run_id, versions):
        known |= dict.fromkeys(one for one in summary["metrics"] if any(m[one] is not None for m in models))
        if metric in known:
            measured = {model["reference"]: model for model in models if model[metric] is not None}
            best = min(measured.values(), key=lambda m: (sign * m[metric], m["reference"] != current, m["loss"] or 0))
            return {
                "reference": best["reference"],
                "digest": best["digest"],
                "metric": metric,
                "value": best[metric],
                "lowest": sign > 0,
                "run": summary["id"],
                "filename": summary["data"]["filename"],
                "values": {reference: model[metric] for reference, model in measured.items()},
                "warnings": _warnings(best, measured, versions, current),
            }
    if known:
        raise BadRequest(f"No run has measured {metric[:80]} for {name}. Choose from: {', '.join(known)}.", "best")
    where = f"The run {run_id} has not" if run_id else "No run has"
    raise NotFound(f"{where} finished any version that {name} has. Run: adapter-hub eval FILE --models '{name}@*'")
