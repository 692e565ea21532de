"""What is served changes only when the caller means it, and the reply says what happened."""

import io
import json
import shutil
import socket
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.hubs import running_hub, wait_for


@pytest.fixture(scope="module")
def hub(base, tmp_path_factory):
    """Shared: each test has names of its own."""
    with running_hub(base, tmp_path_factory.mktemp("guards")) as client:
        yield client


def state_of(hub):
    adapters = hub.ok("GET", "/admin/adapters")["data"]
    kept = [(a["name"], a["current"], a["settings"], a["version_count"]) for a in adapters]
    return kept, hub.ok("GET", "/admin/aliases"), hub.ok("GET", "/admin/adapters/base")


def test_each_change_is_refused_on_each_stale_belief_and_made_on_true_ones(hub, adapters):
    one, two = (hub.add("g", path, system="Old.")["digest"] for path in adapters[:2])
    hub.ok("PUT", "/admin/aliases/live", target="g@1")
    path, new = "/admin/adapters/g", {"name": "g", "path": str(adapters[2])}
    changes = [  # each field of the guard: what is true, and what is not
        ("POST", f"{path}/rollback", {}, {"current": (2, 1), "digest": (one, two)}),
        ("POST", f"{path}@2/promote", {}, {"current_digest": (one[:12], two), "digest": (two, one)}),
        ("POST", "/admin/adapters", new, {"current": (2, None), "version_count": (2, 0)}),
        ("PATCH", path, {"system": "New."}, {"settings": ({"system": "Old.", "stop": None}, {"system": None})}),
        ("PATCH", "/admin/adapters/base", {"top_k": 3}, {"settings": ({"top_k": None}, {"top_k": 5})}),
        ("PUT", "/admin/aliases/live", {"target": "g@2"}, {"target": ("g@1", None), "digest": (two, one)}),
        ("PUT", "/admin/aliases/free", {"target": "g"}, {"target": (None, "g")}),
        ("DELETE", "/admin/aliases/live", {}, {"target": ("g@2", "g@1")}),
        ("DELETE", f"{path}@1", {}, {"digest": (one, two)}),
        ("DELETE", path, {}, {"version_count": (2, 3), "current": (3, 2)}),
    ]
    for method, url, body, beliefs in changes:
        before, true = state_of(hub), {field: pair[0] for field, pair in beliefs.items()}
        for field, (_, stale) in beliefs.items():
            error = hub.refusal(url, 409, method, **body, expect=true | {field: stale})
            assert (error["code"], error["param"]) == ("stale", f"expect.{field}")
            in_query = hub.request(method, url, json=body, params={"expect": json.dumps({field: stale})})
            assert in_query.status_code == 409 and state_of(hub) == before
        hub.ok(method, url, **body, expect=true)
        assert state_of(hub) != before


def test_a_guard_that_cannot_be_checked_is_refused_not_ignored(hub, adapters):
    hub.add("odd", adapters[0])
    for expect in ({"target": "odd"}, {"curent": 1}, {"digest": "abc"}, {"settings": {"sistem": "x"}}, 1):
        hub.refusal("/admin/adapters/odd", 400, "DELETE", expect=expect)
    hub.refusal("/admin/aliases/other", 400, "PUT", target="odd", expect={"current": 1})


def test_of_simultaneous_rollbacks_from_one_version_one_is_made(hub, adapters):
    for path in adapters:
        record = hub.add("twice", path)
    assert record["rollback_to"] == 2
    with ThreadPoolExecutor(8) as pool:
        body = {"expect": {"current": 3}}
        replies = list(pool.map(lambda _: hub.post("/admin/adapters/twice/rollback", json=body), range(8)))
    assert sorted(reply.status_code for reply in replies) == [200] + [409] * 7
    assert hub.ok("GET", "/admin/adapters/twice")["current"] == 2


def test_replies_say_which_version_replaced_which(hub, adapters):
    def moved(record):
        return record["previous"], record["current"], record.get("added")

    added = [moved(hub.add("said", adapters[which])) for which in (0, 1, 1, 0)]
    assert added == [(None, 1, [1]), (1, 2, [2]), (2, 2, []), (2, 1, [])]
    assert moved(hub.add("said", adapters[2], current=False)) == (1, 1, [3])
    assert moved(hub.ok("POST", "/admin/adapters/said/promote")) == (1, 3, None)
    assert moved(hub.ok("POST", "/admin/adapters/said/rollback")) == (3, 1, None)
    previous = [hub.ok("PUT", "/admin/aliases/who", target=target)["previous"] for target in ("said@2", "base", "said")]
    assert previous == [None, "said@2", "base"]


def test_reset_restores_every_default_but_what_comes_with_it(hub, adapters):
    defaults = hub.add("plain", adapters[0])["settings"]
    hub.ok("PATCH", "/admin/adapters/plain", think="empty", stop=["x"], top_p=0.5)
    assert hub.ok("PATCH", "/admin/adapters/plain", reset=True, top_k=4)["settings"] == defaults | {"top_k": 4}


def test_an_upload_whose_client_leaves_is_not_stored(hub, adapters, tmp_path):
    hub.add("left", adapters[0])
    archive = Path(shutil.make_archive(tmp_path / "second", "zip", adapters[1])).read_bytes()
    head = f"POST /admin/adapters?name=left HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(archive)}\r\n\r\n"
    proving, may_go_on, before = threading.Event(), threading.Event(), state_of(hub)
    hub.puppet.before_step = lambda _: (proving.set(), may_go_on.wait(60))
    try:
        for count, sent in enumerate((archive[:-100], archive), 1):
            with socket.create_connection(("127.0.0.1", hub.base_url.port)) as connection:
                connection.sendall(head.encode() + sent)
                assert sent != archive or proving.wait(60)
            hub.get("/health")  # by its reply, the hub has seen the other connection close
            if sent == archive:
                may_go_on.set()
            wait_for(lambda count=count: f'route="/admin/adapters",status="499"}} {count}' in hub.get("/metrics").text)
            assert state_of(hub) == before
    finally:
        hub.puppet.before_step = None
        may_go_on.set()


def test_an_export_names_its_version(hub, adapters):
    for path in adapters[:2]:
        hub.add("team/x:1", path)
    for tag, version in (("", 2), ("@1", 1)):
        response = hub.get(f"/admin/adapters/team/x:1{tag}/export")
        assert response.headers["content-disposition"] == f'attachment; filename="team-x-1@{version}.zip"'
        weights = zipfile.ZipFile(io.BytesIO(response.content)).read("adapter_model.safetensors")
        assert weights == (adapters[version - 1] / "adapter_model.safetensors").read_bytes()


def test_settings_leave_with_an_export_and_come_back_to_a_new_name_only(hub, adapters):
    settings = hub.add("out", adapters[0], system="Be brief.", stop=["x"])["settings"]
    hub.add("kept", adapters[0], system="Mine.")
    archive = hub.get("/admin/adapters/out/export").content
    new, kept = (hub.post(f"/admin/adapters?name={name}", content=archive).json() for name in ("in", "kept"))
    assert new["settings"] == settings and (kept["settings"]["system"], kept["added"]) == ("Mine.", [])
    assert 'system="Be brief."' in " ".join(kept["report"]["warnings"])
    assert "zip" in hub.post("/admin/adapters?name=in", content=b"some notes").json()["error"]["message"]


def test_vllms_load_replaces_a_served_name_unless_told_not_to(hub, adapters):
    def load(which, **more):
        body = {"lora_name": "vllm", "lora_path": str(adapters[which])} | more
        status = hub.post("/v1/load_lora_adapter", json=body).status_code
        return status, hub.ok("GET", "/admin/adapters/vllm")["current"]

    assert [load(0, load_inplace=False), load(1, load_inplace=False)] == [(200, 1), (400, 1)]
    assert [load(1), load(2, load_inplace=True), load(0, lora_path=None)] == [(200, 2), (200, 3), (200, 3)]
    hub.post("/v1/unload_lora_adapter", json={"lora_name": "vllm"})
    assert load(0, load_inplace=False) == (200, 1)
