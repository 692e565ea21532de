"""Which version of a name is current, and which was before."""

import time
from sqlite3 import Connection

from msgspec import Struct


class Move(Struct, frozen=True):
    """What a change did to a name. The two are equal if it went on serving the same version."""

    name: str
    previous: int | None
    current: int | None


def current_of(db: Connection, name: str | None) -> int | None:
    row = db.execute("SELECT current FROM adapters WHERE name = ?", (name,)).fetchone()
    return row and row[0]


def make_current(db: Connection, name: str, version: int | None, action: str) -> Move:
    if (previous := current_of(db, name)) != version:
        db.execute("UPDATE adapters SET current = ? WHERE name = ?", (version, name))
        db.execute("INSERT INTO history VALUES (NULL, ?, ?, ?, ?)", (name, version, action, time.time()))
    return Move(name, previous, version)


def rollback_target(db: Connection, name: str) -> int | None:
    """Undoes the last change that still stands, so that rolling back twice goes two versions back."""
    standing: list[int | None] = []
    for version, action in db.execute("SELECT version, action FROM history WHERE name = ? ORDER BY id", (name,)):
        if action != "rollback":
            standing.append(version)
        while standing and standing[-1] != version:
            standing.pop()
    others = {row[0] for row in db.execute("SELECT version FROM versions WHERE name = ?", (name,))}
    others.discard(current_of(db, name))
    return next((version for version in reversed(standing) if version in others), None)
