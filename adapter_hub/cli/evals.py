import base64
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from adapter_hub.cli.options import DEFAULT_URL, AsJson, Key, Url, connect
from adapter_hub.cli.output import CHECK_FAILED, errors, out, print_json, print_table, when
from adapter_hub.cli.scoring import Threshold, add_scores, load_scorer
from adapter_hub.errors import BadRequest, HubError

if TYPE_CHECKING:
    from adapter_hub.client import Client

Json = dict[str, Any]
MaxTokens = Annotated[int, typer.Option(min=0, help="For each reply. 0 measures loss alone.")]
Changed = Annotated[
    Literal["better", "worse", "any"] | None,
    typer.Option(help="List the rows that differ from the baseline's."),
]
Output = Annotated[Path | None, typer.Option(help="Write every row's result to a .jsonl or .csv file.")]


def run_evaluation(client: "Client", file: Path, models: list[str], baseline: str | None, max_tokens: int) -> Json:
    data = {"data_base64": base64.b64encode(file.read_bytes()).decode(), "filename": file.name}
    return _follow(client, client.post("/admin/evals", models=models, baseline=baseline, max_tokens=max_tokens, **data))


def _follow(client: "Client", report: Json) -> Json:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    run_id = report["id"]
    columns = (f"Evaluation {run_id}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    try:
        with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as progress:
            task = progress.add_task("", total=report["total"])
            while report["status"] == "running":
                time.sleep(0.25)
                report = client.get(f"/admin/evals/{run_id}")
                progress.update(task, completed=report["done"])
    except (KeyboardInterrupt, HubError):
        errors.print(f"The run is kept. `adapter-hub evals {run_id}` follows it; with --cancel, stops it.")
        raise
    return report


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


def print_report(report: Json) -> None:
    names = ["loss", "exact_match", "json_valid", "truncated"]
    names += ["score"] * any("score" in metrics for metrics in report["models"].values())
    rows = []
    for model, metrics in report["models"].items():
        versus, speed = metrics["versus_baseline"], metrics["tokens_per_second"]
        changed = f"{versus['better']} / {versus['worse']}" if versus else "baseline"
        rows.append((model, metrics["step"], *(_cell(metrics, n) for n in names), speed and f"{speed:.0f}", changed))
    print_table(("model", "step", *(name.replace("_", " ") for name in names), "tokens/s", "better / worse"), rows)
    data = report["data"]
    out.print(
        f"\nRun {report['id']}: {data['rows']} rows of {data['filename']}. "
        f"Brackets hold the 95% interval of the difference from {report['baseline']}."
    )
    losses = {model: metrics["loss"] for model, metrics in report["models"].items() if metrics["loss"] is not None}
    if len(losses) > 1:
        out.print(f"Lowest loss: {min(losses, key=losses.__getitem__)}", style="bold")


def _present(client: "Client", report: Json, changed: str | None, output: Path | None, as_json: bool) -> None:
    rows_path = f"/admin/evals/{report['id']}/rows"
    if output:
        output.write_bytes(client.download(rows_path, format="csv" if output.suffix.lower() == ".csv" else "jsonl"))
    if changed:
        report["changed"] = client.get(rows_path, changed=changed)["data"]
    if as_json:
        return print_json(report)
    print_report(report)
    for row in report.get("changed", []):
        losses = f"loss {row['baseline_loss']:.3f} -> {row['loss']:.3f}"
        out.print(f"\n{row['model']}, line {row['line']}: {row['change']} ({losses})", style="bold")
        for label, key in (("expected", "expected"), ("baseline", "baseline_output"), ("output", "output")):
            out.print(f"  {label:<9}{row[key]!r}", soft_wrap=True)


def _require_done(report: Json) -> None:
    if report["status"] != "done":
        raise BadRequest(
            f"The run is {report['status']} after {report['done']} of {report['total']}. {report['error'] or ''}"
        )


def evaluate(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="JSON Lines, JSON or CSV.")],
    models: Annotated[str, typer.Option(help="Comma-separated. NAME@* is every version.")],
    max_tokens: MaxTokens = 256,
    baseline: Annotated[str | None, typer.Option(help="Default: the base if it is listed, or else the first.")] = None,
    scorer: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="Called here as (output, expected).")
    ] = None,
    threshold: Annotated[
        list[str] | None, typer.Option(help="Exit with 4 unless, say, 'exact_match>=0.8' or 'loss<baseline'.")
    ] = None,
    changed: Changed = None,
    output: Output = None,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Compare models on a data set."""
    thresholds = [Threshold.parse(text) for text in threshold or []]
    if scorer and not max_tokens:
        raise typer.BadParameter("--scorer needs replies, and --max-tokens 0 writes none.")
    client, score = connect(url, key), load_scorer(scorer) if scorer else None
    names = [name.strip() for name in models.split(",") if name.strip()]
    report = run_evaluation(client, file, names, baseline, max_tokens)
    _require_done(report)
    if score:
        add_scores(report, client.get(f"/admin/evals/{report['id']}/rows")["data"], score)
    report["failures"] = [failure for one in thresholds for failure in one.failures(report)]
    _present(client, report, changed, output, as_json)
    for failure in report["failures"]:
        errors.print(f"below the threshold: {failure}", style="red")
    if report["failures"]:
        raise typer.Exit(CHECK_FAILED)


def stored_runs(
    run: Annotated[str | None, typer.Argument(help="A run to follow and show. Leave out to list all.")] = None,
    cancel: Annotated[bool, typer.Option("--cancel", help="Stop the run, and keep its finished rows.")] = False,
    delete: Annotated[bool, typer.Option("--delete", help="Delete the run.")] = False,
    changed: Changed = None,
    output: Output = None,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """List, show, export, cancel or delete stored evaluations."""
    client = connect(url, key)
    if run is None and (cancel or delete or changed or output):
        raise typer.BadParameter("Name the run.")
    if run is None:
        listing = client.get("/admin/evals")
        rows = [
            (
                r["id"],
                when(r["created_at"]),
                r["data"]["filename"],
                f"{r['status']} {r['done']}/{r['total']}",
                ", ".join(r["models"]),
            )
            for r in listing["data"]
        ]
        return print_json(listing) if as_json else print_table(("run", "started", "data", "state", "models"), rows)
    if delete:
        client.call("DELETE", f"/admin/evals/{run}")
        return print_json({"deleted": run}) if as_json else out.print(f"Deleted {run}.")
    report = client.post(f"/admin/evals/{run}/cancel") if cancel else _follow(client, client.get(f"/admin/evals/{run}"))
    _present(client, report, changed, output, as_json)
    if not cancel:
        _require_done(report)
