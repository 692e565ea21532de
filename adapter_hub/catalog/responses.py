"""Stored Responses API turns."""

import time
from typing import Any

import msgspec

from adapter_hub.catalog.database import Database
from adapter_hub.errors import NotFound


class ResponseStore:
    def __init__(self, database: Database, days: float) -> None:
        self._database, self._days = database, days

    @property
    def _oldest(self) -> float:
        return time.time() - self._days * 86400

    def save(self, body: dict[str, Any], items: list[Any]) -> None:
        row = (body["id"], msgspec.json.encode(body).decode(), msgspec.json.encode(items).decode(), time.time())
        with self._database.write() as db:
            db.execute("INSERT INTO responses VALUES (?, ?, ?, ?)", row)
        self.expire()

    def expire(self) -> None:
        with self._database.write() as db:
            db.execute("DELETE FROM responses WHERE created_at < ?", (self._oldest,))

    def load(self, response_id: str) -> tuple[dict[str, Any], list[Any]]:
        """A response's body, and the conversation up to its end."""
        sql = "SELECT body, items FROM responses WHERE id = ? AND created_at >= ?"
        for body, items in self._database.query(sql, response_id, self._oldest):
            return msgspec.json.decode(body), msgspec.json.decode(items)
        raise NotFound(
            f"There is no stored response {response_id[:80]!r}. Responses are kept for {self._days:g} days, "
            "unless they were made with store: false."
        )

    def delete(self, response_id: str) -> None:
        self.load(response_id)
        with self._database.write() as db:
            db.execute("DELETE FROM responses WHERE id = ?", (response_id,))
