"""An evaluation's report as text."""

from typing import Any

from adapter_hub.cli.output import out, print_table

Json = dict[str, Any]


def _cell(metrics: Json, name: str) -> str:
    is_rate = name in ("exact_match", "json_valid", "truncated")
    factor, digits, unit = (100, 0, "%") if is_rate else (1, 3, "")
    if (value := metrics.get(name)) is None:
        return "-"
    text = f"{value * factor:.{digits}f}{unit}"
    versus = (metrics["versus_baseline"] or {}).get(name)
    if versus and name in ("loss", "exact_match", "score"):
        difference, low, high = (f"{versus[key] * factor:+.{digits}f}" for key in ("difference", "low", "high"))
        text += f"  {difference} [{low}, {high}]"
    return text


def _notes(report: Json) -> list[str]:
    data, compared = report["data"], report["compared_rows"]
    precision = report["precision"] or "a precision that was not recorded"
    notes = [f"Run {report['id']}: {data['rows']} rows of {data['filename']}, in {precision}."]
    if compared < data["rows"]:
        notes.append(f"It is {report['status']}: the figures cover the {compared} rows that every model finished.")
    if report["baseline"]:
        notes.append(f"Brackets hold the 95% interval of the difference from {report['baseline']}.")
    if data["unused_fields"]:
        notes.append(f"Fields that the models were not shown: {', '.join(data['unused_fields'])}.")
    return notes


def print_report(report: Json) -> None:
    names = ["loss", "exact_match", "json_valid", "truncated"]
    names += ["score"] * any("score" in metrics for metrics in report["models"].values())
    rows = []
    for model, metrics in report["models"].items():
        versus, speed = metrics["versus_baseline"], metrics["tokens_per_second"]
        changed = f"{versus['better']} / {versus['worse']}" if versus else report["baseline"] and "baseline"
        label = model + " (current)" * metrics["current"]
        rows.append((label, metrics["step"], *(_cell(metrics, n) for n in names), speed and f"{speed:.0f}", changed))
    print_table(("model", "step", *(name.replace("_", " ") for name in names), "tokens/s", "better / worse"), rows)
    out.print("\n" + "\n".join(_notes(report)), soft_wrap=True)
    losses = {model: metrics["loss"] for model, metrics in report["models"].items() if metrics["loss"] is not None}
    if len(losses) > 1:
        out.print(f"Lowest loss: {min(losses, key=losses.__getitem__)}", style="bold")
    for row in report.get("changed", []):
        moved = f"loss {row['baseline_loss']:.3f} -> {row['loss']:.3f}"
        out.print(f"\n{row['model']}, line {row['line']}: {row['change']} ({moved})", style="bold")
        for label, key in (("expected", "expected"), ("baseline", "baseline_output"), ("output", "output")):
            out.print(f"  {label:<9}{row[key]!r}", soft_wrap=True)
