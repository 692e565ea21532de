import base64
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from adapter_hub.cli.eval_report import print_report
from adapter_hub.cli.options import DEFAULT_URL, AsJson, Key, Url, connect
from adapter_hub.cli.output import CHECK_FAILED, errors, out, print_json, print_table, when
from adapter_hub.cli.scoring import Threshold, add_scores, exempt_from_gate, load_scorer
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


def run_evaluation(client: "Client", file: Path, **fields: Any) -> Json:
    """Starts a run with the route's `fields`, follows it, and raises unless it ends as done."""
    data = base64.b64encode(file.read_bytes()).decode()
    report = _follow(client, client.post("/admin/evals", data_base64=data, filename=file.name, **fields))
    _require_done(report)
    return report


def _follow(client: "Client", report: Json, baseline: str | None = None) -> Json:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    run_id = report["id"]
    if report["stage"] == "checking":
        errors.print(f"Evaluation {run_id} is checking {report['data']['rows']} rows.", style="dim")
    columns = (f"Evaluation {run_id}: {{task.description}}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    try:
        with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as progress:
            task = progress.add_task("")
            while report["status"] == "running":
                if report["stage"] == "checking":
                    completed, total = report["checked"], report["data"]["rows"]
                else:
                    completed, total = report["done"], report["total"]
                progress.update(task, description=report["stage"], completed=completed, total=total)
                time.sleep(0.25)
                report = client.get(f"/admin/evals/{run_id}", baseline=baseline)
    except (KeyboardInterrupt, HubError):
        errors.print(f"The run is kept. `adapter-hub evals {run_id}` follows it; with --cancel, stops it.")
        raise
    return report


def _present(client: "Client", report: Json, changed: str | None, output: Path | None, as_json: bool) -> None:
    rows_path, baseline = f"/admin/evals/{report['id']}/rows", report["baseline"] or "none"
    if output:
        kind = "csv" if output.suffix.lower() == ".csv" else "jsonl"
        output.write_bytes(client.download(rows_path, format=kind, baseline=baseline))
    if changed:
        report["changed"] = client.get(rows_path, changed=changed, baseline=baseline)["data"]
    print_json(report) if as_json else print_report(report)


def _require_done(report: Json) -> None:
    if report["status"] != "done":
        state = f"The run is {report['status']} after {report['done']} of {report['total']}."
        raise BadRequest(f"{state} {report['error'] or ''}".strip())


def evaluate(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="JSON Lines, JSON or CSV.")],
    models: Annotated[str, typer.Option(help="Comma-separated. NAME@* is every version.")],
    max_tokens: MaxTokens = 256,
    baseline: Annotated[
        str | None,
        typer.Option(help="Thresholds exempt it; `none` exempts none. Default: the base if listed, or the first."),
    ] = None,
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
    names = [name.strip() for name in models.split(",") if name.strip()]
    needs_baseline = changed or any(one.bound is None for one in thresholds)
    if needs_baseline and baseline == "none" and baseline not in names:
        raise typer.BadParameter("--changed and a threshold against `baseline` need a --baseline other than none.")
    client, score = connect(url, key), load_scorer(scorer) if scorer else None
    report = run_evaluation(client, file, models=names, baseline=baseline, max_tokens=max_tokens)
    if score:
        add_scores(report, client.get(f"/admin/evals/{report['id']}/rows")["data"], score)
    report["failures"] = [failure for one in thresholds for failure in one.failures(report)]
    report["exempt"] = exempt_from_gate(report) if thresholds else None
    _present(client, report, changed, output, as_json)
    if report["exempt"]:
        note = f"{report['exempt']} is the baseline, so the thresholds exempt it. --baseline none exempts none."
        errors.print(note, style="yellow", soft_wrap=True)
    for failure in report["failures"]:
        errors.print(f"below the threshold: {failure}", style="red")
    if report["failures"]:
        raise typer.Exit(CHECK_FAILED)


def stored_runs(
    run: Annotated[str | None, typer.Argument(help="A run to follow and show. Leave out to list all.")] = None,
    cancel: Annotated[bool, typer.Option("--cancel", help="Stop the run, and keep its finished rows.")] = False,
    delete: Annotated[bool, typer.Option("--delete", help="Delete the run.")] = False,
    baseline: Annotated[str | None, typer.Option(help="Compare with another of its models, or `none`.")] = None,
    changed: Changed = None,
    output: Output = None,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """List, show, export, cancel or delete stored evaluations."""
    client = connect(url, key)
    if run is None and (cancel or delete or baseline or changed or output):
        raise typer.BadParameter("Name the run.")
    if run is None:
        listing = client.get("/admin/evals")
        rows = [
            (
                r["id"],
                when(r["created_at"]),
                r["data"]["filename"],
                f"checking {r['checked']}/{r['data']['rows']}"
                if r["stage"] == "checking"
                else f"{r['status']} {r['done']}/{r['total']}",
                r["precision"],
                ", ".join(r["models"]),
            )
            for r in listing["data"]
        ]
        return (
            print_json(listing)
            if as_json
            else print_table(("run", "started", "data", "state", "precision", "models"), rows)
        )
    if delete:
        client.call("DELETE", f"/admin/evals/{run}")
        return print_json({"deleted": run}) if as_json else out.print(f"Deleted {run}.")
    if cancel:
        client.post(f"/admin/evals/{run}/cancel")
    report = _follow(client, client.get(f"/admin/evals/{run}", baseline=baseline), baseline)
    _present(client, report, changed, output, as_json)
    if not cancel:
        _require_done(report)
