"""The rows that say what a digest is made of, whatever names it has."""

from sqlite3 import Connection

import msgspec
from blake3 import blake3

from adapter_hub.folders.fit import Layout


def add_content(
    db: Connection, digest: str, blobs: dict[str, str], layout: Layout, trained_on: str | None, size: int
) -> None:
    needs = msgspec.json.encode(layout)
    layout_id = blake3(needs).hexdigest(16)
    db.execute("INSERT OR IGNORE INTO layouts VALUES (?, ?)", (layout_id, needs.decode()))
    db.execute("INSERT OR IGNORE INTO contents VALUES (?, ?, ?, ?)", (digest, layout_id, trained_on, size))
    db.executemany("INSERT OR IGNORE INTO files VALUES (?, ?, ?)", [(digest, *file) for file in blobs.items()])


def drop_unused_contents(db: Connection) -> list[str]:
    """Returns their digests. A trigger makes their files disposable."""
    unused = "FROM contents WHERE digest NOT IN (SELECT digest FROM versions)"
    digests = [row[0] for row in db.execute(f"SELECT digest {unused}")]
    db.execute(f"DELETE {unused}")
    db.execute("DELETE FROM layouts WHERE id NOT IN (SELECT layout FROM contents)")
    return digests
