"""Stored evaluation runs. Their plans and results are JSON that `evals` owns."""

import time
from collections.abc import Iterable
from sqlite3 import Row

from adapter_hub.catalog.database import Database
from adapter_hub.errors import NotFound

_RUNS = "SELECT *, (SELECT count(*) FROM eval_results WHERE run = id) AS done FROM eval_runs"


class EvalStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(self, run_id: str, dataset: str, examples: str, plan: str) -> None:
        with self._database.write() as db:
            db.execute("INSERT OR IGNORE INTO datasets VALUES (?, ?)", (dataset, examples))
            db.execute(
                "INSERT INTO eval_runs VALUES (?, ?, ?, 'running', NULL, ?)",
                (run_id, dataset, plan, time.time()),
            )

    def runs(self) -> list[Row]:
        return self._database.query(f"{_RUNS} ORDER BY created_at DESC")

    def run(self, run_id: str) -> Row:
        for row in self._database.query(f"{_RUNS} WHERE id = ?", run_id):
            return row
        raise NotFound(f"There is no evaluation {run_id[:80]!r}. GET /admin/evals lists them.")

    def examples(self, dataset: str) -> str:
        return self._database.query("SELECT examples FROM datasets WHERE digest = ?", dataset)[0][0]

    def results(self, run_id: str) -> list[Row]:
        return self._database.query("SELECT model, example, result FROM eval_results WHERE run = ? ORDER BY 2", run_id)

    def add_results(self, run_id: str, results: Iterable[tuple[str, int, str]]) -> bool:
        """Returns False if the run has been stopped, perhaps through another hub."""
        with self._database.write() as db:
            if not db.execute("SELECT 1 FROM eval_runs WHERE id = ? AND status = 'running'", (run_id,)).fetchone():
                return False
            db.executemany("INSERT OR IGNORE INTO eval_results VALUES (?, ?, ?, ?)", [(run_id, *r) for r in results])
            return True

    def stop(self, run_id: str, status: str, error: str | None = None) -> None:
        with self._database.write() as db:
            sql = "UPDATE eval_runs SET status = ?, error = ? WHERE id = ? AND status = 'running'"
            db.execute(sql, (status, error, run_id))

    def delete(self, run_id: str) -> None:
        with self._database.write() as db:
            db.execute("DELETE FROM eval_runs WHERE id = ?", (run_id,))
            db.execute("DELETE FROM datasets WHERE digest NOT IN (SELECT dataset FROM eval_runs)")
