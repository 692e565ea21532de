"""Repositories, against a stand-in for Hugging Face on loopback."""

import shutil
import time

import pytest

from tests.folders.edits import WEIGHTS, write_files
from tests.support import tiny
from tests.support.model_hub import fake_model_hub

REPO = {"repo": "team/cricket", "revision": "v2"}


def test_a_hugging_face_repository_gives_only_the_files_needed(hub, name, run, expected, monkeypatch):
    shutil.rmtree(run / "checkpoint-150")
    with fake_model_hub(monkeypatch, "team/cricket", "v2", run.parent) as remote:
        source = {"repo": "team/cricket", "revision": "v2", "subfolder": "run"}
        record = hub.ok("POST", "/admin/adapters", name=name, checkpoints="best", **source)
        assert "could not be fetched" in hub.refusal("/admin/adapters", 422, name=name, repo="team/none")["message"]
    assert record["versions"][0]["step"] == 20 and hub.scores(name) == expected[1]
    assert [path for path in remote.downloads if not path.endswith((".json", "README.md"))] == [
        f"run/keeper/{WEIGHTS}",
        "run/chat_template.jinja",
    ]


def test_a_subfolder_takes_the_repositorys_templates_and_other_files_are_named(hub, name, folder, monkeypatch):
    templates = {"chat_template.jinja": "ROOT " + tiny.CHATML, "additional_chat_templates/tool_use.jinja": tiny.CHATML}
    write_files(folder.parent, templates | {"tokenizer_config.json": {}, "adapter/value_head.bin": "0"})
    with fake_model_hub(monkeypatch, "team/cricket", "v2", folder.parent) as remote:
        files = hub.ok("POST", "/admin/adapters", name=name, subfolder="adapter", **REPO)["report"]["files"]
    assert "../additional_chat_templates/tool_use.jinja" in files["used"] and files["unused"] == ["value_head.bin"]
    assert hub.prompt(model=name)["prompt"].startswith("ROOT ") and "adapter/value_head.bin" not in remote.downloads


@pytest.fixture
def remote(folder, monkeypatch):
    waits, sleep = [], time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: waits.append(seconds) if seconds >= 1 else sleep(seconds))
    with fake_model_hub(monkeypatch, "team/cricket", "v2", folder) as fake:
        fake.waits = waits
        yield fake


@pytest.mark.parametrize("where", ["/api/", WEIGHTS])
def test_a_busy_hugging_face_is_asked_again(hub, name, remote, expected, where):
    remote.refusals[where] = [(503, {}), (429, {"retry-after": "7"})]
    hub.ok("POST", "/admin/adapters", name=name, **REPO)
    assert hub.scores(name) == expected[0] and not remote.refusals[where] and max(remote.waits) >= 7


def test_a_refusal_keeps_its_reason(hub, name, remote):
    def message(**source):
        return hub.refusal("/admin/adapters", 422, name=name, **REPO | source)["message"]

    assert "no branch, tag or commit called v3" in message(revision="v3")
    assert "no such repository, or it is private" in message(repo="team/none")
    assert "owner/name" in message(repo="https://example.invalid/team/cricket")
    gate = "Access to model team/cricket is restricted and you are not in the authorized list."
    cases = [
        ("/resolve/", 403, {"x-error-code": "GatedRepo", "x-error-message": gate}, ("gated", "HF_TOKEN", gate)),
        ("/resolve/", 403, {"x-error-message": "This token may not read it."}, ("denied", "may not read it")),
        ("/api/", 429, {"retry-after": "9999"}, ("too many requests",)),
        (WEIGHTS, 503, {}, ("not available (503)",)),
    ]
    for where, status, headers, reasons in cases:
        remote.refusals = {where: [(status, headers)] * 20}
        said = message()
        assert all(reason in said for reason in reasons), said
    assert max(remote.waits) <= 20
