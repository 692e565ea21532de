"""The parts of an evaluation that run in the client: a user's own scorer, and thresholds."""

import importlib
import inspect
import math
import operator
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import typer

from adapter_hub.errors import BadRequest

Json = dict[str, Any]
Scorer = Callable[[Json], float]
_METRICS = ("loss", "exact_match", "json_valid", "truncated", "tokens_per_second", "score")
_NEEDS = {"score": "a --scorer", "json_valid": "replies to rows that expect a JSON object or array"}
_OPERATORS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


def load_scorer(reference: str) -> Scorer:
    """The function takes (output, expected), and the whole row too if it has a third parameter."""
    module, _, name = reference.rpartition(":")
    folder, module = os.path.split(module.removesuffix(".py"))
    sys.path.insert(0, os.path.abspath(folder))
    try:
        function = getattr(importlib.import_module(module), name)
        takes_row = len(inspect.signature(function).parameters) > 2
    except Exception as error:
        raise BadRequest(f"The scorer {reference} cannot be loaded ({error!r}). Give it as module:function.") from error

    def score(row: Json) -> float:
        try:
            value = float(function(row["output"], row["expected"], *[row["extra"] | row] * takes_row))
            if not math.isfinite(value):
                raise ValueError(f"it returned {value}")
        except Exception as error:
            raise BadRequest(f"The scorer failed on line {row['line']} for {row['model']}: {error!r}.") from error
        return value

    return score


def add_scores(report: Json, rows: list[Json], scorer: Scorer) -> None:
    from adapter_hub.evals.metrics import paired_differences

    scores: dict[str, dict[int, float]] = defaultdict(dict)
    for row in rows:
        row["score"] = scores[row["model"]][row["row"]] = scorer(row)
    baseline = scores[report["baseline"]]
    for name, metrics in report["models"].items():
        own = scores[name]
        metrics["score"] = sum(own.values()) / len(own) if own else None
        if metrics["versus_baseline"]:
            ours, theirs = ([(side[index], 1.0) for index in own if index in baseline] for side in (own, baseline))
            metrics["versus_baseline"] |= paired_differences({"score": (ours, theirs)})


@dataclass(frozen=True)
class Threshold:
    metric: str
    sign: str
    bound: float | None  # None is the baseline's value

    @classmethod
    def parse(cls, text: str) -> "Threshold":
        match = re.fullmatch(r"\s*(\w+)\s*(>=|<=|>|<)\s*(baseline|-?\d*\.?\d+)\s*", text)
        if not match or match[1] not in _METRICS:
            raise typer.BadParameter(
                f"{text!r} is not like 'exact_match>=0.8' or 'loss<baseline'. The metrics are: {', '.join(_METRICS)}."
            )
        return cls(match[1], match[2], None if match[3] == "baseline" else float(match[3]))

    def failures(self, report: Json) -> list[str]:
        models, exempt = report["models"], exempt_from_gate(report)
        bound = models[report["baseline"]].get(self.metric) if self.bound is None else self.bound
        failures = []
        for name in (name for name in models if name != exempt):
            if (value := models[name].get(self.metric)) is None or bound is None:
                needs = _NEEDS.get(self.metric, "a --max-tokens above 0")
                failures.append(f"{name}: {self.metric} was not measured. It needs {needs}")
            elif not _OPERATORS[self.sign](value, bound):
                failures.append(f"{name}: {self.metric} is {value}, and must be {self.sign} {bound}")
        return failures


def exempt_from_gate(report: Json) -> str | None:
    """The baseline is only a yardstick, unless it is all that there is to judge."""
    return report["baseline"] if len(report["models"]) > 1 else None
