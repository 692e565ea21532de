"""Removes a name's old versions, so that a loop that pushes for ever fills no disk."""

from collections.abc import Container
from sqlite3 import Connection

_HISTORY_KEPT = 100
_OLD_AND_UNNAMED = """
    SELECT version, digest FROM (SELECT * FROM versions WHERE name = ?1 ORDER BY version DESC LIMIT -1 OFFSET ?2) AS old
    WHERE version IS NOT (SELECT current FROM adapters WHERE name = ?1)
    AND NOT EXISTS (SELECT 1 FROM alias_targets WHERE name = ?1 AND version = old.version)
    AND NOT EXISTS (SELECT 1 FROM eval_runs WHERE status = 'running' AND instr(plan, old.digest))
"""
_OLD_HISTORY = """
    DELETE FROM history WHERE name = ?1
    AND id <= (SELECT id FROM history WHERE name = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2)
    AND NOT EXISTS (SELECT 1 FROM versions WHERE name = ?1 AND version = history.version)
"""


def removable(db: Connection, name: str, keep: int, in_use: Container[str]) -> list[int]:
    """All but the newest `keep`, and those that are current, aliased, being evaluated, or have a digest `in_use`."""
    return [version for version, digest in db.execute(_OLD_AND_UNNAMED, (name, keep)) if digest not in in_use]


def prune(db: Connection, name: str, keep: int, in_use: Container[str]) -> list[int]:
    removed = sorted(removable(db, name, keep, in_use))
    db.executemany("DELETE FROM versions WHERE name = ? AND version = ?", [(name, version) for version in removed])
    db.execute(_OLD_HISTORY, (name, _HISTORY_KEPT))
    return removed
