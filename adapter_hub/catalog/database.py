"""The SQLite file: its connections, transactions and migrations."""

import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib.resources import files
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from adapter_hub.catalog.faults import row_errors
from adapter_hub.errors import StartupError

DATABASE = "catalog.sqlite3"
_BUSY_SECONDS = 120
_READERS = 3


def migrations() -> list[str]:
    scripts = sorted((entry.name, entry) for entry in files("adapter_hub.migrations").iterdir())
    return [entry.read_text() for name, entry in scripts if name.endswith(".sql")]


def connect(path: Path, create: bool = False) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?mode={'rwc' if create else 'rw'}"
    connection = sqlite3.connect(uri, _BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True)
    connection.row_factory = sqlite3.Row
    return connection


def format_of(connection: sqlite3.Connection, path: Path) -> int:
    """0 for an empty file."""
    found, known = connection.execute("PRAGMA user_version").fetchone()[0], len(migrations())
    if found > known:
        raise StartupError(
            f"{path} has format {found}, from a newer adapter-hub; this one knows up to {known}. "
            "It was left untouched. Upgrade adapter-hub, or choose another --data-dir."
        )
    return found


def migrate(path: Path) -> None:
    with closing(connect(path, create=True)) as connection:
        found = format_of(connection, path)
        connection.execute("PRAGMA journal_mode = WAL")
        for number, script in enumerate(migrations()[found:], found + 1):
            connection.executescript(f"BEGIN IMMEDIATE; {script}; PRAGMA user_version = {number}; COMMIT;")


class Database:
    """One connection writes, and others read, so that no read waits for a commit. All of it blocks."""

    def __init__(self, data_dir: Path, prepare_writer: Callable[[sqlite3.Connection], None]) -> None:
        self.data_dir, path = data_dir, data_dir / DATABASE
        migrate(path)
        self._writer, self._writing = connect(path), threading.Lock()
        self._writer.executescript("PRAGMA foreign_keys = ON; PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY;")
        prepare_writer(self._writer)
        self._readers, self._look_ups = _Pool(path, _READERS), _Pool(path, 1)

    @contextmanager
    def read(self, *, brief: bool = False) -> Iterator[sqlite3.Connection]:
        """All queries inside see one state. A request's `brief` look-up never queues behind a scan."""
        with (self._look_ups if brief else self._readers).borrow() as connection, row_errors(self.data_dir):
            connection.execute("BEGIN")
            try:
                yield connection
            finally:
                connection.rollback()

    def query(self, sql: str, *values: Any, brief: bool = False) -> list[sqlite3.Row]:
        with self.read(brief=brief) as connection:
            return connection.execute(sql, values).fetchall()

    @contextmanager
    def write(self) -> Iterator[sqlite3.Connection]:
        with self._writing, row_errors(self.data_dir):
            self._writer.execute("BEGIN IMMEDIATE")
            try:
                yield self._writer
                self._writer.commit()
            finally:
                self._writer.rollback()

    def close(self) -> None:
        self._readers.close()
        self._look_ups.close()
        with self._writing:
            self._writer.close()


class _Pool:
    def __init__(self, path: Path, size: int) -> None:
        self._size = size
        self._idle: SimpleQueue[sqlite3.Connection] = SimpleQueue()
        for _ in range(size):
            connection = connect(path)
            connection.execute("PRAGMA user_version")  # opens its files now, while that can be done
            self._idle.put(connection)

    @contextmanager
    def borrow(self) -> Iterator[sqlite3.Connection]:
        connection = self._idle.get()
        try:
            yield connection
        finally:
            self._idle.put(connection)

    def close(self) -> None:
        """Waits for reads in progress. A later one fails, and does not wait for ever."""
        for connection in [self._idle.get() for _ in range(self._size)]:
            connection.close()
            self._idle.put(connection)
