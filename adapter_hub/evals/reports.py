"""A stored run as a summary, and as rows. Everything here blocks."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from sqlite3 import Row
from typing import Any

import msgspec

from adapter_hub.catalog.evals import EvalStore
from adapter_hub.errors import BadRequest
from adapter_hub.evals.datasets import decode_examples
from adapter_hub.evals.examples import Example
from adapter_hub.evals.metrics import Result, change, compare, measure
from adapter_hub.evals.plans import NO_BASELINE, RunPlan

Json = dict[str, Any]
_PAGE = 2000
_CHANGES = {
    None: ("better", "worse", None),
    "any": ("better", "worse"),
    "better": ("better",),
    "worse": ("worse",),
}


def _progress(row: Row, plan: RunPlan, checked: Mapping[str, int]) -> Json:
    count = checked.get(row["id"])
    stage = "scoring" if count is None else "checking"
    return {key: row[key] for key in ("id", "status", "error", "created_at", "done")} | {
        "total": plan.rows * len(plan.models),
        "stage": stage if row["status"] == "running" else None,
        "checked": count,
        "data": {
            "filename": plan.filename,
            "rows": plan.rows,
            "digest": row["dataset"],
            "unused_fields": plan.unused_fields,
        },
        "max_tokens": plan.max_tokens,
        "baseline": plan.baseline,
        "precision": "; ".join(sorted({m.precision or "" for m in plan.models.values()})) or None,
    }


def overview(store: EvalStore, checked: Mapping[str, int]) -> list[Json]:
    runs = ((row, RunPlan.decode(row["plan"])) for row in store.runs())
    return [_progress(row, plan, checked) | {"models": list(plan.models)} for row, plan in runs]


class Report:
    def __init__(self, store: EvalStore, run_id: str, baseline: str | None = None) -> None:
        """`baseline` stands in for the run's own."""
        self._store, self._row = store, store.run(run_id)
        self._plan = RunPlan.decode(self._row["plan"])
        self._baseline = baseline or self._plan.baseline
        if self._baseline == NO_BASELINE and NO_BASELINE not in self._plan.models:
            self._baseline = None
        self._check_name(self._baseline, "baseline")

    def _check_name(self, name: str | None, param: str) -> None:
        if name and name not in self._plan.models:
            known = ", ".join(self._plan.models)
            raise BadRequest(f"{name[:200]} is not in this run. Its models are: {known}.", param)

    @cached_property
    def _examples(self) -> list[Example]:
        return decode_examples(self._store.examples(self._row["dataset"]))

    @cached_property
    def _expects_json(self) -> list[bool]:
        return [example.expects_json for example in self._examples]

    def _results(self, model: str) -> dict[int, Result]:
        decoder, results = msgspec.json.Decoder(Result), {}
        for first in range(0, self._plan.rows, _PAGE):
            page = self._store.results(self._row["id"], model, range(first, first + _PAGE))
            for index, stored in page.items():
                results[index] = msgspec.structs.replace(decoder.decode(stored), expects_json=self._expects_json[index])
        return results

    def summary(self, checked: Mapping[str, int], current: set[tuple[str, str]]) -> Json:
        """Figures cover the rows that every model has finished. `current` holds (name@version, digest)."""
        report: Json = _progress(self._row, self._plan, checked) | {"baseline": self._baseline}
        report["models"] = {
            name: msgspec.to_builtins(model) | {"current": (model.reference, model.digest) in current}
            for name, model in self._plan.models.items()
        }
        if report["status"] == "running":
            return report
        shared = self._store.finished_by_all(self._row["id"], len(self._plan.models))

        def on_shared_rows(model: str) -> list[Result]:
            results = self._results(model)
            return [results[index] for index in shared]

        theirs = on_shared_rows(self._baseline) if self._baseline else []
        for name, entry in report["models"].items():
            ours = theirs if name == self._baseline else on_shared_rows(name)
            versus = compare(ours, theirs) if self._baseline not in (None, name) else None
            entry |= measure(ours) | {"versus_baseline": versus}
        return report | {"compared_rows": len(shared)}

    def rows(self, model: str | None, changed: str | None) -> Iterator[Json]:
        """Refuses a bad filter now, and reads as it is iterated."""
        if changed not in _CHANGES:
            raise BadRequest("changed must be better, worse or any.", "changed")
        if changed and not self._baseline:
            raise BadRequest("Rows are better or worse than a baseline's. Choose a baseline.", "baseline")
        self._check_name(model, "model")
        theirs = self._results(self._baseline) if self._baseline else {}
        return (
            self._describe(name, index, result, theirs.get(index), verdict)
            for name in ([model] if model else self._plan.models)
            for index, result in self._results(name).items()
            if (verdict := change(result, theirs[index]) if index in theirs else None) in _CHANGES[changed]
        )

    def _describe(self, model: str, index: int, ours: Result, theirs: Result | None, verdict: str | None) -> Json:
        facts = msgspec.to_builtins(self._examples[index]) | msgspec.to_builtins(ours)
        return {
            "model": model,
            "row": index,
            **facts,
            "loss": ours.loss,
            "change": verdict,
            "baseline": self._baseline,
            "baseline_output": theirs and theirs.output,
            "baseline_loss": theirs and theirs.loss,
            "precision": self._plan.models[model].precision,
        }
