"""One row's result, a model's metrics, and paired differences between two models."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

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

    @property
    def loss(self) -> float:
        return self.nll / self.scored_tokens


# Each metric is one sum over another, which is what lets one bootstrap serve them all.
Ratio = Callable[[Result], tuple[float, float]]
METRICS: dict[str, Ratio] = {
    "loss": lambda r: (r.nll, r.scored_tokens),
    "exact_match": lambda r: (r.exact_match, r.output is not None),
    "json_valid": lambda r: (r.json_valid, r.output is not None),
    "truncated": lambda r: (r.truncated, r.output is not None),
}
LOWER_IS_BETTER = ("loss", "truncated")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError):
        return False
    return True


def _ratio(pairs: Sequence[tuple[float, float]]) -> float | None:
    total = sum(pair[1] for pair in pairs)
    return sum(pair[0] for pair in pairs) / total if total else None


def measure(results: Sequence[Result]) -> dict[str, Any]:
    values = {name: _ratio([ratio(result) for result in results]) for name, ratio in METRICS.items()}
    speed = _ratio([(result.output_tokens, result.seconds) for result in results])
    return values | {"tokens_per_second": speed, "rows": len(results)}


def paired_difference(
    ours: Sequence[tuple[float, float]], theirs: Sequence[tuple[float, float]]
) -> dict[str, float] | None:
    """The difference of two ratios over the same rows, with a 95% interval from resampling the rows."""
    first, second = _ratio(ours), _ratio(theirs)
    if first is None or second is None:
        return None
    table = np.hstack([np.array(ours, dtype=float), np.array(theirs, dtype=float)])  # [rows, 4]
    random, rows = np.random.default_rng(0), len(table)
    sums = np.array([np.bincount(random.integers(rows, size=rows), minlength=rows) @ table for _ in range(_RESAMPLES)])
    low, high = np.percentile(sums[:, 0] / sums[:, 1] - sums[:, 2] / sums[:, 3], [2.5, 97.5])
    return {"difference": first - second, "low": float(low), "high": float(high)}


def change(result: Result, baseline: Result) -> str | None:
    """`better` or `worse`: by exact match, then by JSON validity, then by loss."""
    for ours, theirs in ((result.exact_match, baseline.exact_match), (result.json_valid, baseline.json_valid)):
        if ours != theirs:
            return "better" if ours else "worse"
    if abs(result.loss - baseline.loss) < _LOSS_MARGIN:
        return None
    return "better" if result.loss < baseline.loss else "worse"


def compare(pairs: Sequence[tuple[Result, Result]]) -> dict[str, Any]:
    changes = [change(*pair) for pair in pairs]
    return {
        name: paired_difference([ratio(ours) for ours, _ in pairs], [ratio(theirs) for _, theirs in pairs])
        for name, ratio in METRICS.items()
    } | {"better": changes.count("better"), "worse": changes.count("worse")}
