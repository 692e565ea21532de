"""Stored Responses API turns."""

import time
from typing import Any

import msgspec

from adapter_hub.catalog.database import Database
from adapter_hub.catalog.faults import row_errors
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

    def body(self, response_id: str) -> bytes:
        """As JSON: with log-probabilities it can be so large that decoding it would hold the GIL."""
        return self._column("CAST(body AS BLOB)", response_id)

    def items(self, response_id: str) -> list[Any]:
        """The conversation up to the response's end."""
        with row_errors(self._database.data_dir):
            return msgspec.json.decode(self._column("CAST(items AS BLOB)", response_id))

    def delete(self, response_id: str) -> None:
        self._column("id", response_id)
        with self._database.write() as db:
            db.execute("DELETE FROM responses WHERE id = ?", (response_id,))

    def _column(self, column: str, response_id: str) -> Any:
        sql = f"SELECT {column} FROM responses WHERE id = ? AND created_at >= ?"
        for (value,) in self._database.query(sql, response_id, self._oldest):
            return value
        raise NotFound(
            f"There is no stored response {response_id[:80]!r}. Responses are kept for {self._days:g} days, "
            "unless they were made with store: false."
        )
