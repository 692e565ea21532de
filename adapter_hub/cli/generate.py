import json
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from adapter_hub.cli.options import (
    DEFAULT_URL,
    Adapters,
    AsJson,
    Base,
    DataDir,
    HubOptions,
    Key,
    Url,
    complete_model,
    open_hub,
    parse_settings,
)
from adapter_hub.cli.output import Json, errors, out, print_json
from adapter_hub.errors import BadRequest, Conflict, HubError

if TYPE_CHECKING:
    from adapter_hub.cli.prompt_files import PromptRow
    from adapter_hub.client import Client
    from adapter_hub.sdk.connection import Connection
    from adapter_hub.sdk.records import Reply

_OTHER_FORMATS = (".csv", ".tsv", ".json", ".parquet", ".xlsx", ".gz")


def _resolve(client: "Client", model: str | None, fields: Json) -> tuple[str, str]:
    """One version answers the whole file. Returns it, and all that a resumed run must have in common with this."""
    from adapter_hub.sdk.prompts import version_in

    found = client.post("/tokenize", model=model, content="")
    base = client.get("/server_info")["vllm_config"]["model_config"]
    weights = found["adapter"]["digest"] if found["adapter"] else found["model"]
    return version_in(found), json.dumps([base["model"], base["precision"], weights, fields], sort_keys=True)


def _shown(reply: "Reply") -> Json:
    names = ["reasoning", "tool_calls", "logprobs", "top_logprobs"]
    names += ["token_ids", "prompt_token_ids"] * (reply.logprobs is not None)
    optional = {name: value for name in names if (value := getattr(reply, name))}
    return {"text": reply.text, "finish_reason": reply.finish_reason} | optional


def _run(
    hub: "Connection", rows: list["PromptRow"], model: str | None, fields: Json, output: Path, resume: bool
) -> Json:
    from adapter_hub.cli.prompt_files import encode_result, finished_part
    from adapter_hub.sdk.progress import progress_bar
    from adapter_hub.sdk.prompts import replies_to

    model, run = _resolve(hub.client, model, fields)
    resumed, size = finished_part(output, rows, run, model) if resume else (0, 0)
    done, cut, n = resumed, 0, fields.get("n")
    results = hub.each(
        lambda row: replies_to(hub, row.request, fields | {"model": model}), rows[done:], n if type(n) is int else 1
    )
    bar = progress_bar(None, "Generating", "prompt", len(rows), done)
    try:
        with output.open("ab") as file, closing(results), bar:
            for replies in results:
                if done == resumed:  # only now, so that a refused request costs nothing that was there
                    file.truncate(size)
                file.write(encode_result(rows[done], run, model, [_shown(reply) for reply in replies]))
                file.flush()
                done, cut = done + 1, cut + sum(reply.finish_reason == "length" for reply in replies)
                bar.update()
    except (HubError, KeyboardInterrupt) as error:
        where = f"Stopped at line {rows[done].line}. " if isinstance(error, BadRequest) else ""
        errors.print(
            f"{where}{done} of {len(rows)} rows are done; the same command goes on from there.", soft_wrap=True
        )
        raise
    return {"output": str(output), "model": model, "rows": done, "resumed": resumed, "truncated": cut}


def _check_output(file: Path, output: Path) -> None:
    if output.suffix.lower() in _OTHER_FORMATS:
        raise typer.BadParameter("--output is JSON Lines. End its name in .jsonl.")
    if output.exists() and (output.samefile(file) or not output.is_file()):
        raise typer.BadParameter("--output must be an ordinary file, and not the file of prompts.")


def generate(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="As for `eval`, or .txt: a prompt a line.")],
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False, help="JSON Lines, a row for each prompt.")],
    model: Annotated[
        str | None,
        typer.Option(help="Default: the one --adapter, or the hub's default.", autocompletion=complete_model),
    ] = None,
    samples: Annotated[int, typer.Option("--samples", "--n", "-n", min=1, help="Replies to each prompt.")] = 1,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="For each reply.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0)] = None,
    seed: int | None = None,
    logprobs: Annotated[bool, typer.Option("--logprobs", help="Add token ids and log-probabilities.")] = False,
    field: Annotated[
        list[str] | None, typer.Option("--set", metavar="FIELD=VALUE", help="A request's field, such as top_p=0.9.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue each prompt's text, with no template.")] = False,
    resume: Annotated[bool, typer.Option("--resume/--overwrite", help="If the output exists.")] = True,
    url: Url = DEFAULT_URL,
    key: Key = None,
    base: Base = None,
    adapter: Adapters = None,
    data_dir: DataDir = None,
    option: HubOptions = None,
    as_json: AsJson = False,
) -> None:
    """Answer a file of prompts. Run again, it goes on where it stopped."""
    from filelock import FileLock, Timeout

    from adapter_hub.cli.prompt_files import read_prompts

    _check_output(file, output)
    rows = read_prompts(file, raw)
    if unused := list(dict.fromkeys(name for row in rows for name in row.kept["extra"])):
        errors.print(f"Copied, and not shown to the model: {', '.join(unused[:20])}.", style="dim", soft_wrap=True)
    given: dict[str, Any] = {"n": samples, "max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    fields: dict[str, Any] = given | {"logprobs": logprobs} | parse_settings(field)
    model = fields.pop("model", model)
    if model is None and adapter and len(adapter) == 1:
        model = adapter[0].partition("=")[0]
    lock = output.with_name(f".{output.name}.lock")
    try:
        with FileLock(lock, timeout=0), open_hub(url, key, base, data_dir, adapter, option) as hub:
            summary = _run(hub, rows, model, fields, output, resume and output.exists())
    except Timeout:
        raise Conflict(f"Another run is writing {output}. Wait for it, or name another --output.") from None
    if as_json:
        return print_json(summary)
    notes = f" {summary['resumed']} were there already." * bool(summary["resumed"])
    notes += f" {summary['truncated']} replies were cut at the token limit." * bool(summary["truncated"])
    out.print(f"{output} has {summary['rows']} rows from {summary['model']}.{notes}", soft_wrap=True)
