"""Recorded traffic, as a list or as a file to train on."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from adapter_hub.cli.options import DEFAULT_URL, AsJson, Key, Url, connect
from adapter_hub.cli.output import Json, errors, out, print_json, print_table, when
from adapter_hub.errors import NotFound

if TYPE_CHECKING:
    from adapter_hub.client import Client

_WHY_LEFT_OUT = {
    "chat": "are chats. For those, give --kind chat",
    "text": "continue raw text. For those, give --kind text",
    "other": "follow an image, or no user's turn, so no row of text can stand for them",
}


def _glimpse(turns: str | list[Json]) -> str:
    last: Json = {"content": turns} if isinstance(turns, str) else turns[-1] if turns else {"content": ""}
    text = last["content"] or " ".join(f"{call['function']['name']}()" for call in last.get("tool_calls", []))
    return repr(text[:40])[1:-1] + "..." * (len(text) > 40)


def _print_listing(listing: Json) -> None:
    versions = [
        (one["model"], one["replies"], one["scored"], one["mean_score"] and round(one["mean_score"], 3))
        for one in listing["versions"]
    ]
    print_table(("model", "replies", "scored", "mean score"), versions)
    out.print()
    newest = [
        (when(row["created_at"]), row["model"], row["score"], _glimpse(row["prompt"]), _glimpse(row["completion"]))
        for row in listing["data"]
    ]
    print_table(("newest", "model", "score", "prompt", "reply"), newest)


def _write(client: "Client", query: Json, output: Path) -> Json:
    """An earlier file is replaced only by a whole one that has rows."""
    draft, rows, cut, pending = output.with_name(f"{output.name}.unfinished"), 0, 0, b""
    try:
        with client.open("GET", "/admin/traffic/rows", params=query) as response, draft.open("wb") as file:
            for received in response.iter_bytes():
                file.write(received)
                *lines, pending = (pending + received).split(b"\n")
                rows += len(lines)
                cut += sum(json.loads(line).get("finish_reason") == "length" for line in lines)
        if rows:
            draft.replace(output)
    finally:
        draft.unlink(missing_ok=True)
    counts = (part.split("=") for part in response.headers.get("x-adapter-hub-left-out", "").split(", ") if part)
    return {"output": str(output), "rows": rows, "cut": cut, "left_out": {kind: int(n) for kind, n in counts}}


def _nothing(client: "Client", name: str, pairs: bool) -> str:
    versions = client.get("/admin/traffic", model=name, limit=1)["versions"]
    if not versions:
        return f"Nothing is recorded for {name}. To start: adapter-hub set {name.partition('@')[0]} record=true"
    replies, scored = (sum(one[key] for one in versions) for key in ("replies", "scored"))
    needs = " A pair needs two different replies to one prompt, with different scores." * pairs
    return f"{name} has {replies} recorded replies, {scored} of them scored, and none fits.{needs}"


def traffic(
    name: Annotated[str, typer.Argument(help="An adapter, NAME@2, `base`, or the alias that requests named.")],
    min_score: Annotated[float | None, typer.Option(help="Only replies with this score or more.")] = None,
    output: Annotated[Path | None, typer.Option(dir_okay=False, help="Write JSON Lines to train on.")] = None,
    pairs: Annotated[bool, typer.Option("--pairs", help="Write each prompt's best and worst reply.")] = False,
    finished: Annotated[bool, typer.Option("--finished", help="Leave out replies cut at their limit.")] = False,
    kind: Annotated[Literal["chat", "text"] | None, typer.Option(help="Default: chats, if there are any.")] = None,
    delete: Annotated[bool, typer.Option("--delete", help="Delete all that is recorded of it.")] = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """List a model's recorded replies, or write them as training rows or preference pairs."""
    given = {"model": name, "min_score": min_score, "kind": kind, "finished": finished or None, "pairs": pairs or None}
    client, query = connect(url, key), {field: value for field, value in given.items() if value is not None}
    if delete:
        if len(query) > 1 or output:
            raise typer.BadParameter("--delete takes the name alone.")
        reply = client.call("DELETE", "/admin/traffic", params=query)
        return print_json(reply) if as_json else out.print(f"Deleted {reply['deleted']} recorded replies.")
    if not output:
        if pairs:
            raise typer.BadParameter("--pairs needs --output.")
        listing = client.get("/admin/traffic", **query, limit=10)
        if as_json:
            return print_json(listing)
        return _print_listing(listing) if listing["data"] else out.print(_nothing(client, name, False), soft_wrap=True)
    if output.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx"):
        raise typer.BadParameter("The rows are JSON Lines. Name a .jsonl file.")
    written = _write(client, query, output)
    notes = [f"{count} replies were left out: they {_WHY_LEFT_OUT[why]}." for why, count in written["left_out"].items()]
    if written["cut"]:
        notes.append(f"{written['cut']} of the replies were cut at their limit. --finished leaves those out.")
    for note in notes:
        errors.print(note, style="yellow", soft_wrap=True)
    if not written["rows"]:
        raise NotFound(f"{output} was not written. {_nothing(client, name, pairs)}")
    what = "pairs" if pairs else "rows"
    print_json(written) if as_json else out.print(f"Wrote {written['rows']} {what} to {output}.", soft_wrap=True)
