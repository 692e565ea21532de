import shutil
from contextlib import closing

import pytest

from adapter_hub.catalog.backup import back_up
from adapter_hub.catalog.catalog import Catalog
from adapter_hub.errors import BadRequest, NotFound
from tests.catalog.damage import FORMAT_1, files_of, rows_of
from tests.support import crash


def test_a_backup_is_of_one_moment_whatever_is_registered_and_deleted_meanwhile(adapters, tmp_path, monkeypatch):
    with closing(Catalog(data := tmp_path / "data")) as catalog:
        for name, path in zip("ab", adapters, strict=False):
            crash.register(catalog, name, path)
        rows, files, copy = rows_of(data), files_of(data), shutil.copyfile

        def change_everything_first(source, target):
            monkeypatch.undo()
            catalog.delete("a")
            catalog.delete("b")
            crash.register(catalog, "c", adapters[2])
            return copy(source, target)

        monkeypatch.setattr(shutil, "copyfile", change_everything_first)
        made = back_up(data, tmp_path / "copy")
        assert (made.versions, made.damaged) == (2, [])
        assert (rows_of(tmp_path / "copy"), files_of(tmp_path / "copy")) == (rows, files)
        catalog.set_alias("next", "c")
        assert len(files_of(data)) == 2  # what was deleted meanwhile has gone by now

    shutil.copytree(tmp_path / "copy", data, dirs_exist_ok=True)
    with closing(Catalog(data)) as restored:
        assert restored.records.names() == ["a", "b", "base"]


def test_a_backup_leaves_format_1_as_it_is_and_names_damage(tmp_path):
    data = shutil.copytree(FORMAT_1, tmp_path / "data")
    next((data / "blobs").iterdir()).unlink()
    assert "is damaged" in back_up(data, tmp_path / "copy").damaged[0]
    assert (data / "catalog.sqlite3").read_bytes() == (FORMAT_1 / "catalog.sqlite3").read_bytes()
    with pytest.raises(BadRequest, match="left alone"):
        back_up(data, tmp_path / "copy")
    with pytest.raises(NotFound, match="not a hub's data folder"):
        back_up(tmp_path / "typo", tmp_path / "other")
