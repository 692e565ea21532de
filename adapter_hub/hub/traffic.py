"""Recorded traffic as a list, as rows to train on, and as preference pairs. Everything here blocks."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from sqlite3 import Row
from typing import Any

import msgspec

from adapter_hub.catalog.traffic import Selection, TrafficStore
from adapter_hub.hub.table_rows import as_one_table

Json = dict[str, Any]


@dataclass(frozen=True)
class Export:
    """One file holds one kind, since a column cannot be both text and a list of turns."""

    kind: str
    left_out: dict[str, int]  # replies, by their kind
    rows: Iterator[Json]


def _reference(row: Row) -> str:
    return row["name"] + (f"@{row['version']}" if row["version"] else "")


def _completion(row: Row) -> str | list[Json]:
    turn = msgspec.json.decode(row["reply"])
    return turn["content"] if row["kind"] == "text" else [turn]


def _training_row(row: Row) -> Json:
    """TRL's prompt and completion, so that the loss falls on the reply that was scored and on no earlier one."""
    facts = {"id": row["id"], "index": row["choice"], "model": _reference(row), "finish_reason": row["finish"]}
    return msgspec.json.decode(row["asking"]) | {"completion": _completion(row), "score": row["score"]} | facts


def listing(store: TrafficStore, selection: Selection, limit: int, before: int | None) -> Json:
    rows = store.newest(selection, limit + 1, before)
    data = [
        _training_row(row) | {key: row[key] for key in ("asked", "digest", "kind", "created_at", "expires_at")}
        for row in rows[:limit]
    ]
    following = rows[limit - 1]["place"] if len(rows) > limit else None
    return {"object": "list", "data": data, "next": following, "versions": _versions(store, selection)}


def _versions(store: TrafficStore, selection: Selection) -> list[Json]:
    totals: dict[str, Counter[str]] = {}
    for row in store.totals(selection):
        counts = {key: row[key] for key in ("replies", "scored", "cut", "points")}
        totals.setdefault(_reference(row), Counter()).update(counts)
    return [
        {"model": model, "replies": own["replies"], "scored": own["scored"], "cut": own["cut"]}
        | {"mean_score": own["points"] / own["scored"] if own["scored"] else None}
        for model, own in totals.items()
    ]


def export(store: TrafficStore, selection: Selection, pairs: bool) -> Export:
    """With no kind chosen: chats if there are any, or else text. For pairs, `min_score` applies to the chosen reply."""
    wider = dataclasses.replace(selection, min_score=None, scored=True) if pairs else selection
    outlines = store.outlines(dataclasses.replace(wider, kind=None))
    kinds = Counter(row["kind"] for row in outlines)
    kind = selection.kind or ("text" if kinds["text"] and not kinds["chat"] else "chat")
    own = [row for row in outlines if row["kind"] == kind]
    left_out = {other: count for other, count in kinds.items() if other != kind}
    if pairs:
        return Export(kind, left_out, as_one_table(lambda: _pairs(store, own, selection.min_score)))
    return Export(kind, left_out, as_one_table(lambda: map(_training_row, store.at([row["place"] for row in own]))))


def _said(row: Row) -> tuple[str, list[Json]]:
    turn = msgspec.json.decode(row["reply"])
    return turn["content"], [call["function"] for call in turn.get("tool_calls", [])]


def _pairs(store: TrafficStore, outlines: list[Row], min_score: float | None) -> Iterator[Json]:
    """For each prompt, its best reply and its worst one that scored lower and says something else."""
    groups: dict[str, list[Row]] = {}
    for row in outlines:
        groups.setdefault(row["prompt"], []).append(row)
    for group in groups.values():
        group.sort(key=lambda row: row["score"])
        best = group[-1]
        worse = [row["place"] for row in group if row["score"] < best["score"]]
        if not worse or (min_score is not None and best["score"] < min_score):
            continue
        for chosen in store.at([best["place"]]):
            if rejected := next((row for row in store.at(worse) if _said(row) != _said(chosen)), None):
                yield msgspec.json.decode(chosen["asking"]) | {
                    "chosen": _completion(chosen),
                    "rejected": _completion(rejected),
                    "score_chosen": chosen["score"],
                    "score_rejected": rejected["score"],
                    "id": chosen["id"],
                    "index": chosen["choice"],
                }
