"""The SQLite file: its connections, transactions and migrations."""

import errno
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any

from filelock import FileLock

from adapter_hub.errors import DiskFull, StartupError

_BUSY_SECONDS = 120


def migrations() -> list[str]:
    scripts = sorted((entry.name, entry) for entry in files("adapter_hub.migrations").iterdir())
    return [entry.read_text() for name, entry in scripts if name.endswith(".sql")]


@contextmanager
def disk_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        if not full and getattr(error, "sqlite_errorcode", 0) & 0xFF not in (
            sqlite3.SQLITE_FULL,
            sqlite3.SQLITE_IOERR,
        ):
            raise
        raise DiskFull(
            f"The data folder's disk is full or failing ({error}), and nothing was changed. Free some space."
        ) from error


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    connection.row_factory = sqlite3.Row
    return connection


def _migrate(path: Path) -> None:
    scripts = migrations()
    with FileLock(path.with_suffix(".lock")), closing(_connect(path)) as connection:
        found = connection.execute("PRAGMA user_version").fetchone()[0]
        if found > len(scripts):
            raise StartupError(
                f"{path} has format {found}, from a newer adapter-hub; this one knows up to {len(scripts)}. "
                "It was left untouched. Upgrade adapter-hub, or choose another --data-dir."
            )
        connection.execute("PRAGMA journal_mode = WAL")
        for number, script in enumerate(scripts[found:], found + 1):
            connection.executescript(f"BEGIN IMMEDIATE; {script}; PRAGMA user_version = {number}; COMMIT;")


class Database:
    """One connection reads and one writes, so that a request's look-up never waits for a commit."""

    def __init__(self, data_dir: Path) -> None:
        path = data_dir / "catalog.sqlite3"
        try:
            data_dir.mkdir(parents=True, exist_ok=True)
            _migrate(path)
        except (OSError, sqlite3.Error) as error:
            raise StartupError(
                f"The catalog {path} cannot be opened ({error}). Restore a backup, or choose another --data-dir."
            ) from error
        self._reader, self._writer = _connect(path), _connect(path)
        self._writer.executescript("PRAGMA foreign_keys = ON; PRAGMA synchronous = FULL;")
        self._reading, self._writing = threading.Lock(), threading.Lock()

    @contextmanager
    def read(self) -> Iterator[sqlite3.Connection]:
        """All queries inside see one state."""
        with self._reading:
            self._reader.execute("BEGIN")
            try:
                yield self._reader
            finally:
                self._reader.rollback()

    def query(self, sql: str, *values: Any) -> list[sqlite3.Row]:
        with self.read() as connection:
            return connection.execute(sql, values).fetchall()

    @contextmanager
    def write(self) -> Iterator[sqlite3.Connection]:
        with self._writing, disk_errors():
            self._writer.execute("BEGIN IMMEDIATE")
            try:
                yield self._writer
                self._writer.commit()
            finally:
                self._writer.rollback()

    def close(self) -> None:
        with self._reading, self._writing:
            self._reader.close()
            self._writer.close()
