import time
from pathlib import Path
from typing import Annotated

import typer

from adapter_hub.cli.evals import MaxTokens, print_report, run_evaluation
from adapter_hub.cli.options import DEFAULT_URL, Key, Url, connect
from adapter_hub.cli.output import REFUSED, errors, out
from adapter_hub.errors import HubError

Stamp = tuple[tuple[str, int, int], ...]
_SETTLED_SECONDS = 2


def _stamp(folder: Path) -> Stamp:
    return tuple((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(folder.iterdir()))


def watch(
    folder: Annotated[Path, typer.Argument(file_okay=False, help="The trainer's output folder.")],
    name: Annotated[str | None, typer.Option(help="The adapter's name. Default: the folder's.")] = None,
    data: Annotated[
        Path | None,
        typer.Option("--eval", exists=True, dir_okay=False, help="Evaluate each checkpoint on this."),
    ] = None,
    baseline: Annotated[str, typer.Option(help="What each is compared with.")] = "base",
    max_tokens: MaxTokens = 256,
    interval: Annotated[float, typer.Option(min=0.1, help="Seconds between looks.")] = 5,
    once: Annotated[bool, typer.Option("--once", help="Take what is there, and stop.")] = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Register each finished checkpoint of a training run as a version, without making it current."""
    from adapter_hub.client import Unreachable, files_to_upload
    from adapter_hub.evals.datasets import read_dataset
    from adapter_hub.folders.search import checkpoints_of

    client, folder = connect(url, key), folder.resolve()
    client.get("/admin/status")
    if data:
        read_dataset(data.read_bytes(), data.name)
    if once and not folder.is_dir():
        raise typer.BadParameter(f"There is no folder {folder}.")
    errors.print(f"Watching {folder} for checkpoints.", style="dim")
    handled: dict[Path, Stamp] = {}
    refused = False
    while True:
        for checkpoint in checkpoints_of(folder)[0] if folder.is_dir() else []:
            try:
                stamp = _stamp(checkpoint.folder)
                is_fresh = abs(time.time() - max(modified for *_, modified in stamp) / 1e9) < _SETTLED_SECONDS
                if handled.get(checkpoint.folder) == stamp or (is_fresh and not once):
                    continue
                handled[checkpoint.folder] = stamp
                fields = {"name": name or folder.name, "current": False, "origin": str(checkpoint.folder)}
                record = client.upload(files_to_upload([checkpoint]), fields)
                reference = f"{record['name']}@{record['version']}"
                out.print(f"Step {checkpoint.step} is {reference}{'' if record['added'] else ' already'}.")
                if data and record["added"]:
                    print_report(run_evaluation(client, data, [reference], baseline, max_tokens))
            except (HubError, OSError) as error:  # OSError: the trainer has just rotated it away
                if isinstance(error, Unreachable):
                    handled.pop(checkpoint.folder)
                errors.print(f"{checkpoint.folder.name}: {error}", style="red", soft_wrap=True)
                refused = True
        if once:
            raise typer.Exit(REFUSED if refused else 0)
        time.sleep(interval)
