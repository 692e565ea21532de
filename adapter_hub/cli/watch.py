import json
import os
import time
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import platformdirs
import typer

from adapter_hub.cli.eval_report import print_report
from adapter_hub.cli.evals import MaxTokens, Samples, Scorer, Seed, Temperature, showing_progress
from adapter_hub.cli.gates import load_scorer
from adapter_hub.cli.options import DEFAULT_URL, Key, Url, connect
from adapter_hub.cli.output import REFUSED, errors, out
from adapter_hub.errors import HubError

if TYPE_CHECKING:
    from adapter_hub.client import Client
    from adapter_hub.folders.checkpoints import Candidate

Json = dict[str, Any]
_SETTLED_SECONDS = 2


class _Registrar:
    """Registers checkpoints, and remembers them on disk, so that a restart brings no removed version back."""

    def __init__(self, client: "Client", name: str, folder: Path) -> None:
        self._client, self._name = client, name
        key = sha256(os.fsencode(f"{name} {folder}")).hexdigest()[:32]
        self._file = platformdirs.user_state_path("adapter-hub", appauthor=False) / "watch" / f"{key}.json"
        self._notes: dict[str, Json] = json.loads(self._file.read_text()) if self._file.is_file() else {}

    def _show(self, reference: str) -> Json | None:
        try:
            return self._client.adapter("GET", reference)
        except HubError as error:
            if error.status != 404:
                raise
            return None

    def register(self, checkpoint: "Candidate", stamp: str) -> str | None:
        """The checkpoint's version, or None if somebody has removed that."""
        from adapter_hub.folders.inventory import files_to_upload

        label = checkpoint.folder.name if checkpoint.step is None else f"Step {checkpoint.step}"
        # A name that was deleted whole, or the same name on another hub, has another creation time.
        note = self._notes.get(stamp, {})
        adapter = note and self._show(self._name)
        is_same = adapter and adapter["created_at"] == note["created_at"]
        if is_same and not self._show(f"{self._name}@{note['digest']}"):
            out.print(f"{label} was {note['reference']}, which has been removed.")
            return None
        fields = {"name": self._name, "current": False, "origin": str(checkpoint.folder)}
        record = self._client.upload(files_to_upload([checkpoint]), fields)
        reference = f"{record['name']}@{record['version']}"
        out.print(f"{label} is {reference}{'' if record['added'] else ' already'}.")
        self._remember(stamp, {"reference": reference, "digest": record["digest"], "created_at": record["created_at"]})
        return reference

    def _remember(self, stamp: str, note: Json) -> None:
        self._notes[stamp] = note
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            (draft := self._file.with_suffix(f".{os.getpid()}")).write_text(json.dumps(self._notes))
            draft.replace(self._file)
        except OSError as error:
            errors.print(f"warning: a restart may add removed versions again ({error}).", style="yellow")


def _settled(folder: Path, at_once: bool) -> Iterator[tuple["Candidate", str]]:
    """Each finished checkpoint that is no longer being written, with a stamp that changes if it does."""
    from adapter_hub.folders.checkpoints import checkpoints_of

    for checkpoint in checkpoints_of(folder)[0] if folder.is_dir() else []:
        try:
            paths = [checkpoint.weights] if checkpoint.weights_name else sorted(checkpoint.folder.iterdir())
            stats = {str(path): path.stat() for path in paths}
        except FileNotFoundError:  # the trainer has just rotated it away
            continue
        if at_once or all(abs(time.time() - stat.st_mtime) >= _SETTLED_SECONDS for stat in stats.values()):
            files = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
            yield checkpoint, sha256(ascii(files).encode()).hexdigest()[:32]


def watch(
    folder: Annotated[Path, typer.Argument(file_okay=False, help="The trainer's output folder.")],
    name: Annotated[str | None, typer.Option(help="The adapter's name. Default: the folder's.")] = None,
    data: Annotated[
        Path | None,
        typer.Option("--eval", exists=True, dir_okay=False, help="Evaluate each checkpoint on this."),
    ] = None,
    baseline: Annotated[str | None, typer.Option(help="What each is compared with. Default: the base.")] = None,
    max_tokens: MaxTokens = 256,
    samples: Samples = 1,
    temperature: Temperature = None,
    seed: Seed = 0,
    scorer: Scorer = None,
    interval: Annotated[float, typer.Option(min=0.1, help="Seconds between looks.")] = 5,
    once: Annotated[bool, typer.Option("--once", help="Take what is there, and stop.")] = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Register each finished checkpoint of a training run as a version, without making it current."""
    from adapter_hub.evals.datasets import read_dataset
    from adapter_hub.sdk.evaluation import run_evaluation

    client, folder = connect(url, key), folder.resolve()
    if data:
        read_dataset(data.read_bytes(), data.name)
    elif scorer or baseline or samples > 1 or temperature is not None:
        raise typer.BadParameter("--scorer, --baseline, --samples and --temperature need --eval.")
    if scorer and not max_tokens:
        raise typer.BadParameter("--scorer needs replies, and --max-tokens 0 writes none.")
    name, score = name or folder.name, load_scorer(scorer) if scorer else None
    fields: Json = {"series": name, "baseline": baseline, "max_tokens": max_tokens, "scorer": score}
    fields |= {"samples": samples, "temperature": temperature, "seed": seed}
    if once and not folder.is_dir():
        raise typer.BadParameter(f"There is no folder {folder}.")
    client.get("/admin/status")
    errors.print(f"Watching {folder} for checkpoints.", style="dim")
    registrar, handled, refused = _Registrar(client, name, folder), set[str](), False
    while True:
        report = None
        for checkpoint, stamp in _settled(folder, at_once=once):
            if stamp in handled:
                continue
            handled.add(stamp)
            try:
                if (reference := registrar.register(checkpoint, stamp)) and data:
                    with showing_progress(client) as show:
                        report = run_evaluation(client, data, on_progress=show, models=[reference], **fields)
            except (HubError, OSError) as error:  # OSError: the trainer has just rotated it away
                if isinstance(error, HubError) and (error.code == "unreachable" or error.status == 503):
                    handled.remove(stamp)  # the hub is restarting
                errors.print(f"{checkpoint.folder.name}: {error}", style="red", soft_wrap=True)
                refused = True
        if report:
            print_report(report)
        if once:
            raise typer.Exit(REFUSED if refused else 0)
        time.sleep(interval)
