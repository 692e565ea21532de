"""One row's result, a model's metrics, and paired differences between two models."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

Interval = dict[str, float]  # a difference, and its low and high ends
_RESAMPLES = 2000
_LOSS_MARGIN = 1e-3  # below this, a difference in a row's loss is rounding


class Result(Struct, frozen=True):
    nll: float  # summed over the expected reply and its end token
    scored_tokens: int
    output: str | None = None  # None when the run only measures loss
    exact_match: bool = False
    json_valid: bool = False
    truncated: bool = False
    output_tokens: int = 0
    seconds: float = 0.0
    expects_json: bool = False  # a fact of the example, filled in when a result is read

    @property
    def loss(self) -> float:
        return self.nll / self.scored_tokens


# Each metric is one sum over another, which is what lets one bootstrap serve them all.
Pairs = Sequence[tuple[float, float]]
Ratio = Callable[[Result], tuple[float, float]]
METRICS: dict[str, Ratio] = {
    "loss": lambda r: (r.nll, r.scored_tokens),
    "exact_match": lambda r: (r.exact_match, r.output is not None),
    "json_valid": lambda r: (r.json_valid and r.expects_json, r.output is not None and r.expects_json),
    "truncated": lambda r: (r.truncated, r.output is not None),
}


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError):
        return False
    return True


def _ratio(pairs: Pairs) -> float | None:
    total = sum(pair[1] for pair in pairs)
    return sum(pair[0] for pair in pairs) / total if total else None


def measure(results: Sequence[Result]) -> dict[str, Any]:
    values = {name: _ratio([ratio(result) for result in results]) for name, ratio in METRICS.items()}
    speed = _ratio([(result.output_tokens, result.seconds) for result in results])
    return values | {"tokens_per_second": speed, "rows": len(results)}


def paired_differences(sides: Mapping[str, tuple[Pairs, Pairs]]) -> dict[str, Interval | None]:
    """Each metric's ratio minus the baseline's on the same rows, with a 95% interval from resampling them."""
    found: dict[str, Interval | None] = dict.fromkeys(sides)
    measured = [name for name, pair in sides.items() if None not in map(_ratio, pair)]
    if not measured:
        return found
    table = np.hstack([np.array(side, dtype=float) for name in measured for side in sides[name]])
    random, rows = np.random.default_rng(0), len(table)  # table: [rows, 4 * metrics]
    sums = np.array([np.bincount(random.integers(rows, size=rows), minlength=rows) @ table for _ in range(_RESAMPLES)])
    for name, own in zip(measured, np.hsplit(sums, len(measured)), strict=True):
        own = own[own[:, 1] > 0]  # a resample can miss every row that the metric counts
        low, high = np.percentile(own[:, 0] / own[:, 1] - own[:, 2] / own[:, 3], [2.5, 97.5])
        ours, theirs = (_ratio(side) or 0.0 for side in sides[name])
        found[name] = {"difference": ours - theirs, "low": float(low), "high": float(high)}
    return found


def _merits(result: Result) -> tuple[bool, ...]:
    return result.exact_match, result.json_valid and result.expects_json, bool((result.output or "").strip())


def change(result: Result, baseline: Result) -> str | None:
    """`better` or `worse`: by exact match, valid JSON where that is expected, answering at all, and loss."""
    if (ours := _merits(result)) != (theirs := _merits(baseline)):
        return "better" if ours > theirs else "worse"
    if abs(result.loss - baseline.loss) < _LOSS_MARGIN:
        return None
    return "better" if result.loss < baseline.loss else "worse"


def compare(ours: Sequence[Result], theirs: Sequence[Result]) -> dict[str, Any]:
    changes = [change(*pair) for pair in zip(ours, theirs, strict=True)]
    sides = {name: (list(map(ratio, ours)), list(map(ratio, theirs))) for name, ratio in METRICS.items()}
    return paired_differences(sides) | {verdict: changes.count(verdict) for verdict in ("better", "worse")}
