"""Archives and forms: each is known by its content, and a refusal says what it is instead."""

import gzip
import json

import httpx
import pytest

from tests.folders.edits import (
    WEIGHTS,
    tarred,
    zipped,
)


@pytest.mark.parametrize("form", ["zip", "windows zip", "tar", "tar.gz", "files", "form with a zip"])
def test_uploads(hub, name, folder, expected, form):
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    litter = {"__MACOSX/top/adapter_config.json": b"\0", "top/": b""}
    archive = zipped({f"top/{member}": content for member, content in files.items()} | litter)
    options = {
        "zip": {"content": iter([archive[:1], archive[1:]])},
        "windows zip": {"content": zipped({f"top\\{member}": content for member, content in files.items()})},
        "tar": {"content": tarred(folder, "w")},
        "tar.gz": {"content": tarred(folder, "w:gz")},
        "files": {"files": [("file", pair) for pair in files.items()]},
        "form with a zip": {"files": {"file": ("mine.zip", archive)}},
    }[form]
    response = hub.post("/admin/adapters", params={"name": name, "think": "empty", "temperature": 0.2}, **options)
    assert response.status_code == 201, response.text
    assert response.json()["settings"]["temperature"] == 0.2 and hub.scores(name) == expected[0]


def test_archives_cannot_escape_or_expand_past_the_limit(hub, folder, tmp_path):
    def upload(**options):
        response = hub.post("/admin/adapters", params={"name": "hostile"}, **options)
        return response.status_code, response.json()["error"]["message"]

    outside = tmp_path / "escaped" / "adapter_config.json"
    for member in ("../" * 12 + str(outside), str(outside), "..\\..\\adapter_config.json", "C:/adapter_config.json"):
        assert "outside the upload" in upload(content=zipped({member: b"{}"}))[1]
    assert "outside the upload" in upload(files={"file": ("../../adapter_config.json", b"{}")})[1]
    (folder / "chat_template.jinja").symlink_to(tmp_path / "secret")
    assert "is a link" in upload(content=tarred(folder, "w"))[1]
    assert upload(content=zipped({WEIGHTS: bytes(9 << 20)}))[0] == upload(content=b"PK" + bytes(9 << 20))[0] == 413
    assert "cut short or damaged" in upload(content=b"GGUF" + bytes(99))[1]
    assert "not a whole" in upload(content=zipped({WEIGHTS: b"abc"})[:-9])[1]
    assert not outside.parent.exists() and not any((hub.data_dir / "tmp").iterdir())


def test_curl_style_json_is_not_taken_for_an_upload(hub, name, adapters):
    body = json.dumps({"name": name, "path": str(adapters[0])})
    headers = {"content-type": "application/x-www-form-urlencoded"}
    assert httpx.post(f"{hub.url}/admin/adapters", content=body, headers=headers, trust_env=False).status_code == 201


def upload(hub, name, files, **fields):
    parts = [("file", pair) for pair in files]
    return hub.post("/admin/adapters", data={"settings": json.dumps({"name": name} | fields)}, files=parts)


def contents(folder, prefix=""):
    return {prefix + path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("called", ["RUN.ZIP", "run-14:30.zip", "a:b", "download", "weights.bin"])
def test_an_archive_is_known_by_its_content(hub, name, folder, expected, called):
    response = upload(hub, name, [(called, zipped(contents(folder, "run 14:30/")))])
    assert response.status_code == 201 and hub.scores(name) == expected[0]


def test_a_dropped_folder_is_not_taken_for_the_archives_in_it(hub, name, run, expected):
    files = {path.relative_to(run.parent).as_posix(): path.read_bytes() for path in run.rglob("*") if path.is_file()}
    files |= {"run/backup.zip": zipped({"a": b""}), "run/training_args.bin": zipped({"data.pkl": b""})}
    record = upload(hub, name, files.items(), checkpoints="best").json()
    assert hub.scores(name) == expected[1] and record["report"]["files"]["unused"] == ["../backup.zip"]


def test_what_is_not_an_adapter_is_told_what_it_is(hub, name, folder):
    whole = zipped(contents(folder))
    flags = whole.index(b"PK\x01\x02") + 8  # in the first entry of the directory; its method follows
    cases = [
        ([("notes.txt", b"hello")], "notes.txt is not a zip or tar archive"),
        ([("run.zip", b"<html>Sign in</html>")], "run.zip is not a zip or tar archive"),
        ([("run.zip", b"")], "run.zip is empty"),
        ([("run.zip", whole[: len(whole) // 2])], "cut short"),
        ([("run.tgz", tarred(folder, "w:gz")[:5000])], "cut short"),
        ([("notes.gz", gzip.compress(b"hello"))], "not a whole zip or tar"),
        ([("run.zip", whole[:flags] + b"\x01" + whole[flags + 1 :])], "without a password"),
        ([("run.zip", whole[: flags + 2] + b"\x09" + whole[flags + 3 :])], "kind of compression"),
        ([("run", b"7z\xbc\xaf\x27\x1c")], "a 7z archive"),
        ([("a.zip", whole), ("B.ZIP", whole)], "(a.zip, B.ZIP). Add one archive at a time"),
        ([("a.zip", whole), ("a.zip", whole)], "one archive or folder at a time"),
        ([("outer.zip", zipped({"inner.zip": whole}))], "only inner.zip. Add one archive"),
        ([("photos.zip", zipped({"cat.png": b""}))], "it holds only cat.png"),
        ([(WEIGHTS, (folder / WEIGHTS).read_bytes())], "without their adapter_config.json"),
        ([("adapter_config.json", b"{}")], f"no {WEIGHTS} beside it"),
        ([("model.safetensors", b"12345678{}")], "full or merged model weights"),
    ]
    for files, cause in cases:
        response = upload(hub, name, files)
        message = response.json()["error"]["message"]
        assert response.status_code == 422 and cause in message and "[" not in message, message


def test_a_file_as_the_whole_body_is_judged_too(hub, name):
    response = hub.post("/admin/adapters", params={"name": name}, content=b"hello")
    assert "The upload is not a zip or tar archive" in response.json()["error"]["message"]


def test_a_zip_of_two_adapters_names_them_as_the_subfolder_takes_them(hub, name, adapters, expected):
    files = [("both.zip", zipped(contents(adapters[0], "top/one/") | contents(adapters[1], "top/two/")))]
    for fields in ({}, {"subfolder": "top"}, {"subfolder": "two"}):
        error = upload(hub, name, files, **fields).json()["error"]
        assert error["param"] == "subfolder" and "top/one, top/two." in error["message"]
    assert upload(hub, name, files, subfolder="top/two").status_code == 201 and hub.scores(name) == expected[1]
