"""A stored run as a summary, and as rows. Everything here blocks."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from sqlite3 import Row
from typing import Any

import msgspec
from msgspec.structs import replace

from adapter_hub.catalog.evals import EvalStore
from adapter_hub.errors import BadRequest
from adapter_hub.evals.datasets import decode_examples
from adapter_hub.evals.examples import Example, spell_reply
from adapter_hub.evals.metrics import Result, change, compare, measure, metrics_for
from adapter_hub.evals.plans import NO_BASELINE, RunPlan
from adapter_hub.evals.scores import Scores, Scoring

Json = dict[str, Any]
_PAGE = 2000
_FACTS = (
    "nll scored_tokens output tool_calls exact_match json_valid truncated output_tokens seconds expects_json scores"
).split()
_CHANGES = {
    None: ("better", "worse", None),
    "any": ("better", "worse"),
    "better": ("better",),
    "worse": ("worse",),
}


def _progress(row: Row, plan: RunPlan, checked: Mapping[str, int]) -> Json:
    count = checked.get(row["id"])
    stage = "scoring" if count is None else "checking"
    return {key: row[key] for key in ("id", "status", "error", "created_at", "done", "scored")} | {
        "total": plan.rows * len(plan.models),
        "stage": stage if row["status"] == "running" else None,
        "checked": count,
        "data": {
            "filename": plan.filename,
            "rows": plan.rows,
            "digest": row["dataset"],
            "unused_fields": plan.unused_fields,
            "prompts_alone": plan.prompts_alone,
        },
        **msgspec.structs.asdict(plan.decoding),
        "series": plan.series,
        "scorer": scoring.scorer if (scoring := Scoring.decode(row["scoring"])) else None,
        "baseline": plan.baseline,
        "precision": "; ".join(sorted({m.precision or "" for m in plan.models.values()})) or None,
    }


def overview(store: EvalStore, checked: Mapping[str, int]) -> list[Json]:
    runs = ((row, RunPlan.decode(row["plan"])) for row in store.runs())
    return [_progress(row, plan, checked) | {"models": list(plan.models)} for row, plan in runs]


class Report:
    def __init__(self, store: EvalStore, run_id: str, baseline: str | None = None, compares: bool = True) -> None:
        """`baseline` stands in for the run's own."""
        self._store, self._row = store, store.run(run_id)
        self._plan = RunPlan.decode(self._row["plan"])
        scoring = Scoring.decode(self._row["scoring"])
        self.score_names, self._lead = (scoring.names, scoring.lead) if scoring else ([], None)
        self._scorer, self._metrics = scoring and scoring.scorer, metrics_for(self._plan.samples, scoring)
        self._baseline = (baseline or self._plan.baseline) if compares else None
        if self._baseline == NO_BASELINE and NO_BASELINE not in self._plan.models:
            self._baseline = None
        self._check_name(self._baseline, "baseline")

    @property
    def further_columns(self) -> list[str]:
        """Those of a table of its rows that not every run has."""
        return ["sample"] * (self._plan.samples > 1) + ["accuracy"] * self._plan.classifies + self.score_names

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
            page = (self._row["id"], model, range(first, first + _PAGE))
            scored = self._store.scores(*page) if self._scorer else {}
            for index, stored in self._store.results(*page).items():
                samples = decoder.decode(stored).samples
                scores = msgspec.json.decode(scored[index], type=list[Scores]) if index in scored else None
                head, *others = (
                    replace(one, expects_json=self._expects_json[index], scores=scores[place] if scores else None)
                    for place, one in enumerate(samples)
                )
                results[index] = replace(head, others=others)
        return results

    def _covered(self) -> dict[str, list[int]]:
        """The rows that each model's figures cover. In a series that is all or none, so that its curve stands."""
        run_id, plan = self._row["id"], self._plan
        if not plan.series:
            return dict.fromkeys(plan.models, self._store.finished_by_all(run_id, len(plan.models)))
        done, rows = self._store.done_by_model(run_id), list(range(plan.rows))
        return {name: rows if done.get(name) == plan.rows else [] for name in plan.models}

    def _measured(self, model: str, rows: list[int]) -> tuple[list[Result], int]:
        """And how many have no scores. Then none has, since a mean over some rows compares with nothing."""
        found = self._results(model)
        results = [found[index] for index in rows]
        unscored = sum(result.scores is None for result in results) if self._scorer else 0
        if unscored:
            results = [replace(r, scores=None, others=[replace(o, scores=None) for o in r.others]) for r in results]
        return results, unscored

    def summary(self, checked: Mapping[str, int], current: set[tuple[str, str]], while_running: bool = False) -> Json:
        """Figures cover the rows that every model has finished. `current` holds (name@version, digest)."""
        report: Json = _progress(self._row, self._plan, checked) | {
            "baseline": self._baseline,
            "metrics": [*self._metrics, "tokens_per_second"],
            "scores": self.score_names,
            "passes_by": self._lead or "exact_match",
        }
        report["models"] = {
            name: msgspec.to_builtins(model) | {"current": (model.reference, model.digest) in current}
            for name, model in self._plan.models.items()
        }
        if report["status"] == "running" and not while_running:
            return report
        covered = self._covered()
        baseline = self._measured(self._baseline, covered[self._baseline]) if self._baseline else ([], 0)
        for name, entry in report["models"].items():
            ours, unscored = baseline if name == self._baseline else self._measured(name, covered[name])
            is_paired = self._baseline not in (None, name) and len(ours) == len(baseline[0])
            versus = compare(ours, baseline[0], self._metrics, self._lead) if is_paired else None
            entry |= measure(ours, self._metrics) | {"versus_baseline": versus, "unscored": unscored}
        return report | {"compared_rows": max(map(len, covered.values()))}

    def rows(self, model: str | None, changed: str | None) -> Iterator[Json]:
        """Refuses a bad filter now, and reads as it is iterated."""
        if changed not in _CHANGES:
            raise BadRequest("changed must be better, worse or any.", "changed")
        if changed and not self._baseline:
            raise BadRequest("Rows are better or worse than a baseline's. Choose a baseline.", "baseline")
        self._check_name(model, "model")
        theirs = self._results(self._baseline) if self._baseline else {}
        return (
            self._describe(name, index, place, result, theirs.get(index), verdict)
            for name in ([model] if model else self._plan.models)
            for index, result in self._results(name).items()
            if (verdict := change(result, theirs[index], self._lead) if index in theirs else None) in _CHANGES[changed]
            for place in range(len(result.samples))
        )

    def _describe(
        self, model: str, index: int, place: int, result: Result, baseline: Result | None, verdict: str | None
    ) -> Json:
        """One sample. `change` is of its whole row."""
        example, ours, theirs = self._examples[index], result.samples[place], baseline and baseline.samples[place]
        facts = msgspec.to_builtins(example) | {name: getattr(ours, name) for name in _FACTS}
        if ours.logits is not None:
            facts |= {"expected": ours.right, "logits": ours.logits, "accuracy": ours.correct, "truncated": None}
        elif example.expected_tool_calls:
            facts["expected"] = spell_reply(example.expected or "", example.expected_tool_calls)
        if ours.logits is not None or example.expected is None:
            facts["exact_match"] = None
        return {
            "model": model,
            "row": index,
            "sample": place,
            **facts,
            **({"score": ours.scores["score"]} if ours.scores and "score" in ours.scores else {}),
            "loss": ours.loss,
            "change": verdict,
            "baseline": self._baseline,
            "baseline_output": theirs and theirs.output,
            "baseline_loss": theirs and theirs.loss,
            "baseline_scores": theirs and theirs.scores,
            "precision": self._plan.models[model].precision,
        }
