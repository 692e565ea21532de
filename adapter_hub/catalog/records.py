"""Reading the catalog."""

import json
from dataclasses import dataclass
from functools import lru_cache
from sqlite3 import Connection
from typing import Any

import msgspec

from adapter_hub.catalog.database import Database
from adapter_hub.catalog.names import BASE, look_up, not_found
from adapter_hub.core.models import ModelSettings
from adapter_hub.errors import ModelNotFound
from adapter_hub.folders.fit import Layout

_VERSIONS = """
    SELECT name, version, digest, step, layout, trained_on, size, versions.created_at, settings
    FROM versions JOIN adapters USING (name) JOIN contents USING (digest)
"""


@dataclass(frozen=True)
class Version:
    name: str
    version: int
    digest: str
    step: int | None
    layout: str
    trained_on: str | None
    size: int
    created_at: float
    settings: ModelSettings


def decode_settings(text: str | None) -> ModelSettings:
    return msgspec.json.decode(text or "{}", type=ModelSettings)


def _versions(db: Connection, condition: str, *values: Any) -> list[Version]:
    rows = db.execute(f"{_VERSIONS} WHERE {condition} ORDER BY name, version", values)
    return [Version(*row[:-1], decode_settings(row["settings"])) for row in rows]  # type: ignore[call-arg]


def known_names(db: Connection) -> list[str]:
    return [row[0] for row in db.execute("SELECT name FROM adapters UNION SELECT alias FROM aliases")] + [BASE]


def find_adapter(db: Connection, reference: str) -> tuple[str, int | None]:
    name, version = look_up(db, reference) or (None, None)
    if name is None:
        raise not_found(reference, known_names(db))
    return name, version


class Records:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.layout = lru_cache(maxsize=256)(self._read_layout)

    def resolve(self, reference: str) -> tuple[Version, dict[str, str]] | str | None:
        """A version with its files, BASE for an alias of the base, or None for an unknown name."""
        with self._database.read() as db:
            if (found := look_up(db, reference)) is None:
                return None
            name, number = found
            if name is None:
                return BASE
            versions = _versions(db, "name = ? AND version = coalesce(?, current)", name, number)
            if not versions:
                raise ModelNotFound(
                    f"{name} has no current version. Ask for one as {name}@N, or run: adapter-hub promote {name}@N",
                    "model",
                )
            blobs = dict(db.execute("SELECT name, blob FROM files WHERE digest = ?", (versions[0].digest,)))
            return versions[0], blobs

    def find(self, reference: str) -> Version | str | None:
        """As `resolve`, but None for anything that cannot be served."""
        try:
            found = self.resolve(reference)
        except ModelNotFound:
            return None
        return found[0] if isinstance(found, tuple) else found

    def names(self) -> list[str]:
        with self._database.read() as db:
            return known_names(db)

    def current_versions(self) -> list[Version]:
        with self._database.read() as db:
            return _versions(db, "version = current")

    def pinned_versions(self) -> list[Version]:
        with self._database.read() as db:
            return _versions(db, "version = current AND settings LIKE '%\"pinned\":true%'")

    def versions_of(self, name: str) -> list[Version]:
        with self._database.read() as db:
            return _versions(db, "name = ?", name)

    def aliases(self) -> dict[str, str]:
        rows = self._database.query("SELECT * FROM aliases ORDER BY alias")
        return {alias: (name or BASE) + (f"@{version}" if version else "") for alias, name, version in rows}

    def has_content(self, digest: str) -> bool:
        return bool(self._database.query("SELECT 1 FROM contents WHERE digest = ?", digest))

    def base_settings(self, base: str) -> ModelSettings:
        rows = self._database.query("SELECT settings FROM base_settings WHERE base = ?", base)
        return decode_settings(rows[0][0] if rows else None)

    def _read_layout(self, layout: str) -> Layout:
        rows = self._database.query("SELECT needs FROM layouts WHERE id = ?", layout)
        if not rows:
            raise ModelNotFound("That adapter has just been deleted.", "model")
        return msgspec.json.decode(rows[0][0], type=Layout)

    def describe(self, reference: str | None = None) -> list[dict[str, Any]]:
        """Every adapter in brief, or one in full: with its reports and history, and the version that was named."""
        with self._database.read() as db:
            only, chosen = find_adapter(db, reference) if reference is not None else (None, None)
            where, values = ("WHERE name = ?", [only]) if only else ("", [])
            adapters = {
                row["name"]: {
                    "name": row["name"],
                    "current": row["current"],
                    "version": chosen or row["current"],
                    "digest": None,
                    "settings": msgspec.to_builtins(decode_settings(row["settings"])),
                    "created_at": row["created_at"],
                    "versions": [],
                    "aliases": {},
                }
                for row in db.execute(f"SELECT * FROM adapters {where} ORDER BY name", values)
            }
            for row in db.execute(f"SELECT * FROM versions JOIN contents USING (digest) {where} ORDER BY 1, 2", values):
                version = dict(row)
                adapter, report = adapters[version.pop("name")], version.pop("report")
                proof = {"report": json.loads(report)} if only else {}
                adapter["versions"].append(version | proof)
                if version["version"] == adapter["version"]:
                    adapter |= {"digest": version["digest"]} | proof
            for alias, name, number in db.execute(f"SELECT * FROM aliases {where} ORDER BY alias", values):
                if name:
                    adapters[name]["aliases"][alias] = number
            if only:
                rows = db.execute("SELECT version, action, at FROM history WHERE name = ? ORDER BY id", values)
                adapters[only]["history"] = [dict(row) for row in rows]
            return list(adapters.values())
