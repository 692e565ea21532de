"""Recorded replies: reading, scoring and deleting them. Their JSON is `hub`'s. Every method blocks."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from sqlite3 import Row
from typing import Any

from adapter_hub.catalog.database import Database
from adapter_hub.catalog.traffic_log import TrafficLog
from adapter_hub.errors import BadRequest, Conflict, NotFound

_PAGE = 200
_JOINED = "traffic JOIN traffic_prompts AS prompts ON prompts.digest = traffic.prompt"
_ROWS = f"SELECT traffic.*, kind, prompts.prompt AS asking FROM {_JOINED}"


@dataclass(frozen=True)
class Selection:
    """`model` is an adapter or a base, one version as NAME@2, or the alias that requests named."""

    model: str | None = None
    min_score: float | None = None
    kind: str | None = None
    finished: bool = False  # leave out replies that were cut at their limit
    scored: bool = False

    def where(self) -> tuple[str, list[Any]]:
        name, _, number = (self.model or "").partition("@")
        is_version = number.isascii() and number.isdecimal() and len(number) < 12
        conditions: list[tuple[object, str, list[Any]]] = [
            (True, "+expires_at >= ?", [time.time()]),
            (is_version, "name = ? AND version = ?", [name, number]),
            (self.model and not is_version, "(name = ? OR asked = ?)", [self.model] * 2),
            (self.min_score is not None, "score >= ?", [self.min_score]),
            (self.kind, "kind = ?", [self.kind]),
            (self.finished, "finish != 'length'", []),
            (self.scored, "score IS NOT NULL", []),
        ]
        chosen = [(sql, values) for applies, sql, values in conditions if applies]
        return " AND ".join(sql for sql, _ in chosen), [value for _, values in chosen for value in values]


class TrafficStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.log = TrafficLog(database)

    def score(self, reply_id: str, choice: int | None, score: float | None) -> Row:
        """Returns the reply's row as it was."""
        self.log.flush()
        if self.log.is_waiting(reply_id):
            raise Conflict(f"{reply_id} is still being written. Score it when it has ended.", "id")
        with self._database.write() as db:
            sql = "SELECT place, choice, name, version, score FROM traffic WHERE id = ? AND expires_at >= ?"
            if not (rows := {row["choice"]: row for row in db.execute(sql, (reply_id, time.time()))}):
                raise NotFound(
                    f"No recorded reply has the id {reply_id[:80]!r}. A reply is kept only if it ended while its "
                    "model's `record` setting was on, and for `record_days`.",
                    "id",
                )
            if (row := rows.get(min(rows) if choice is None and len(rows) == 1 else choice)) is None:
                raise BadRequest(f"Give `index` as one of this reply's choices, {min(rows)} to {max(rows)}.", "index")
            db.execute("UPDATE traffic SET score = ? WHERE place = ?", (score, row["place"]))
            return row

    def newest(self, selection: Selection, limit: int, before: int | None) -> list[Row]:
        self.log.flush()
        where, values = selection.where()
        places = f"SELECT place FROM {_JOINED} WHERE {where} AND place < ? ORDER BY place DESC LIMIT ?"
        return self._database.query(
            f"{_ROWS} WHERE place IN ({places}) ORDER BY place DESC", *values, before or 2**63 - 1, limit
        )

    def totals(self, selection: Selection) -> list[Row]:
        """For each version and kind of prompt."""
        self.log.flush()
        where, values = selection.where()
        return self._database.query(
            "SELECT name, version, kind, count(*) AS replies, count(score) AS scored, total(score) AS points, "
            f"sum(finish = 'length') AS cut FROM {_JOINED} WHERE {where} GROUP BY 1, 2, 3 ORDER BY 1, 2 DESC",
            *values,
        )

    def outlines(self, selection: Selection) -> list[Row]:
        """Oldest first, without their text."""
        self.log.flush()
        where, values = selection.where()
        sql = f"SELECT place, traffic.prompt, score, finish, kind FROM {_JOINED} WHERE {where} ORDER BY place"
        return self._database.query(sql, *values)

    def at(self, places: list[int]) -> Iterator[Row]:
        """In that order, a page at a time. Any that has been deleted meanwhile is left out."""
        for first in range(0, len(places), _PAGE):
            page = places[first : first + _PAGE]
            found = self._database.query(f"{_ROWS} WHERE place IN ({', '.join('?' * len(page))})", *page)
            by_place = {row["place"]: row for row in found}
            yield from (by_place[place] for place in page if place in by_place)

    def delete(self, model: str) -> int:
        places = [(row["place"],) for row in self.outlines(Selection(model))]
        for first in range(0, len(places), _PAGE):
            with self._database.write() as db:
                db.executemany("DELETE FROM traffic WHERE place = ?", places[first : first + _PAGE])
        return len(places)

    def keep_for(self, name: str, days: float) -> None:
        """Applies a new retention to what is recorded already, and has not expired."""
        self.log.flush()
        with self._database.write() as db:
            sql = "UPDATE traffic SET expires_at = created_at + ? WHERE name = ? AND expires_at >= ?"
            db.execute(sql, (days * 86400, name, time.time()))
        self.log.expire()
