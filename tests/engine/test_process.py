"""An engine in a process of its own, as a GPU's is, behind the real command."""

import gc
import json
import os
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from transformers import AutoProcessor

from adapter_hub.catalog.store import StoredAdapter
from adapter_hub.core.jobs import Job, Sampling
from adapter_hub.engine_process import channel
from adapter_hub.folders.files import CONFIG, WEIGHTS
from adapter_hub.folders.intake import hash_file
from tests.support import tiny, vision
from tests.support.hubs import COMMAND, EXACT, HELLO, PROBE, hub_process, running_hub, wait_for

pytestmark = pytest.mark.slow

FLAGS = ["--loader", "transformers", "--dtype", "float32", "--device", "cpu", "--kv-memory", "64MiB"]
ENDLESS = {"prompt": PROBE, "max_tokens": 400, "n": 64, "ignore_eos": True, "stream": True}


def engine_of(process):
    (engine,) = (one for one in psutil.Process(process.pid).children() if "engine_process" in " ".join(one.cmdline()))
    return engine


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def open_files(hub):
    paths = []
    for link in Path(f"/proc/{engine_of(hub.process).pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # closed meanwhile
            paths.append(os.readlink(link))
    return paths


def register(hub, adapters):
    hub.add("one", adapters[0], trained_precision="nf4")
    hub.add("two", adapters[1], trained_precision="nf4")


@pytest.fixture(scope="module")
def hub(base, adapters, tmp_path_factory):
    root = tmp_path_factory.mktemp("process")
    flags = ["--base", base, "--data-dir", root / "data", *FLAGS, "--log-format", "json", "--engine-process"]
    with hub_process(root / "log", "serve", *flags) as client:
        register(client, adapters)
        yield client


@pytest.fixture(scope="module")
def threaded(base, adapters, tmp_path_factory):
    with running_hub(base, tmp_path_factory.mktemp("thread"), quant="auto") as client:
        register(client, adapters)
        yield client


@pytest.fixture
def own_hub(base, tmp_path):
    flags = ["--base", base, "--data-dir", tmp_path / "data", *EXACT, "--engine-process"]
    with hub_process(tmp_path / "log", "serve", *flags) as client:
        yield client


def test_adapters_in_one_batch_on_both_precisions_equal_peft(hub, base, adapters):
    hub.add("wide", adapters[2], trained_precision="unquantized")
    trained = {"one": (adapters[0], "nf4"), "two": (adapters[1], "nf4"), "wide": (adapters[2], "none")}
    with ThreadPoolExecutor(3) as pool:
        served = list(pool.map(hub.scores, trained))
    for scores, (adapter, quant) in zip(served, trained.values(), strict=True):
        assert scores == pytest.approx(tiny.chosen_logprobs(tiny.reference(base, adapter, quant), PROBE), abs=2e-3)
    hub.ok("DELETE", "/admin/adapters/wide")
    wait_for(lambda: "Released the unquantized weights" in hub.log.read_text())


@pytest.mark.parametrize(
    "options",
    [
        {"n": 3, "temperature": 1, "seed": 5, "logprobs": True, "top_logprobs": 3},
        {"n": 2, "logit_bias": {str(token): -100 for token in range(20, 300)}},
        {"structured_outputs": {"regex": "[0-9]{3}-[a-c]{2}"}},
        {"lora": [{"id": 0, "scale": 0.5}, {"id": 1, "scale": 0.25}]},
        {"messages": [{"role": "user", "content": "hello world " * 80}], "n": 2},
    ],
)
def test_it_answers_as_a_thread_does(hub, threaded, options):
    def answers(client):
        choices = client.chat(**({} if "lora" in options else {"model": "two"}), **options)["choices"]
        logprobs = [token["logprob"] for one in choices for token in (one["logprobs"] or {}).get("content", ())]
        return [one["message"] for one in choices], logprobs

    (messages, logprobs), (wanted_messages, wanted_logprobs) = answers(hub), answers(threaded)
    assert messages == wanted_messages and logprobs == pytest.approx(wanted_logprobs, abs=1e-4)


def test_images_cross_to_the_tower(tmp_path):
    base = vision.make_base(tmp_path / "base", "qwen3_5")
    adapter, messages = vision.make_adapter(base, tmp_path / "seer", 1), [vision.asking("hello", vision.picture(1))]
    flags = ["--base", base, "--data-dir", tmp_path / "data", *EXACT, "--engine-process"]
    with hub_process(tmp_path / "log", "serve", *flags, "--adapter", f"seer={adapter}") as own:
        choices = own.chat(model="seer", messages=messages, n=2, logprobs=True, return_token_ids=True)["choices"]
    inputs = vision.own_inputs(AutoProcessor.from_pretrained(base), messages)
    for choice in choices:
        wanted = vision.reply_logprobs(vision.reference(base, adapter), inputs, choice["token_ids"])
        assert [token["logprob"] for token in choice["logprobs"]["content"]] == pytest.approx(wanted, abs=1e-3)


def test_a_damaged_file_is_refused_by_name(hub, adapters, tmp_path):
    folder = shutil.copytree(adapters[2], tmp_path / "adapter")
    tiny.edit_tensors(folder, lambda tensors: {key: 2 * one for key, one in tensors.items()})
    blobs = hub.log.parent / "data" / "blobs"
    before = set(blobs.iterdir())
    hub.add("damaged", folder, trained_precision="nf4")
    weights = max(set(blobs.iterdir()) - before, key=lambda path: path.stat().st_size)
    content = weights.read_bytes()
    weights.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    blend = {"blend": {"damaged": 0.5, "one": 0.5}}
    assert hub.refusal("/v1/chat/completions", 409, messages=HELLO, **blend)["code"] == "adapter_damaged"
    hub.ok("DELETE", "/admin/adapters/damaged")


def test_a_deleted_adapter_serves_its_running_request_and_then_leaves_nothing_open(hub, adapters):
    def holds_a_deleted_file():
        return any("/blobs/" in path and path.endswith("(deleted)") for path in open_files(hub))

    hub.add("brief", adapters[2], trained_precision="nf4")
    hub.ok("POST", "/sleep")
    assert hub.ok("GET", "/is_sleeping")["is_sleeping"] and hub.stats()["kv_total_bytes"] == 0
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(hub.text, model="brief")
        wait_for(lambda: hub.stats()["waiting"] == 1)
        hub.ok("DELETE", "/admin/adapters/brief")
        assert holds_a_deleted_file()
        hub.ok("POST", "/wake_up")
        text = waiting.result()
    wait_for(lambda: not holds_a_deleted_file())
    hub.add("again", adapters[2], trained_precision="nf4")
    assert text == hub.text(model="again") != hub.text(model="base")


def test_a_client_that_leaves_stops_its_jobs(hub):
    before = hub.stats()["generated_tokens"]
    with hub.stream("POST", "/v1/completions", json=ENDLESS) as response:
        next(response.iter_lines())
    wait_for(lambda: not hub.stats()["running"] and not hub.stats()["waiting"])
    assert hub.stats()["generated_tokens"] - before < 64 * 400


def test_its_stages_and_log_are_the_hubs(hub):
    lines = [json.loads(line) for line in hub.log.read_text().splitlines() if line.startswith("{")]
    assert {"Importing torch", "Loading the tokenizer"} <= {line["event"] for line in lines}
    assert not any("message" in line for line in lines)


def test_its_memory_is_counted(hub):
    both = sum(one.memory_info().rss for one in (psutil.Process(hub.process.pid), engine_of(hub.process)))
    assert hub.ok("GET", "/admin/status")["process_memory"] == pytest.approx(both, rel=0.1)


def test_a_crash_ends_each_request_with_its_cause_and_then_the_hub(own_hub):
    with own_hub.stream("POST", "/v1/completions", json=ENDLESS) as response:
        lines = response.iter_lines()
        next(lines)
        engine_of(own_hub.process).kill()
        assert any("device_lost" in line and "ran out of memory" in line for line in lines)
    assert own_hub.process.wait(60) != 0
    assert "The engine's process was killed" in own_hub.log.read_text()


def test_requests_drain_when_every_process_is_signalled(own_hub):
    engine = engine_of(own_hub.process)
    with own_hub.stream("POST", "/v1/completions", json=ENDLESS | {"n": 4}) as response:
        lines = response.iter_lines()
        next(lines)
        for process in (engine, own_hub.process):
            process.send_signal(signal.SIGTERM)
        assert sum('"finish_reason":"length"' in line for line in lines) == 4
    assert own_hub.process.wait(60) == 0 and has_ended(engine)


def test_a_gpu_gets_a_process_by_default_which_ends_with_a_killed_hub(base, tmp_path):
    (tmp_path / "driver.c").write_text("int cuInit(unsigned flags) { return 0; }")
    subprocess.run(["cc", "-shared", tmp_path / "driver.c", "-o", tmp_path / "libcuda.so.1"], check=True)
    command = [*COMMAND, "serve", "--base", base, "--data-dir", tmp_path / "data", "--port", "0"]
    with subprocess.Popen(command, env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}) as process:
        try:
            children = psutil.Process(process.pid).children
            wait_for(lambda: any("engine_process" in " ".join(one.cmdline()) for one in children()))
            engine = engine_of(process)
        finally:
            process.kill()
    wait_for(lambda: has_ended(engine))


def test_a_base_that_cannot_load_is_refused_as_in_a_thread(tmp_path):
    command = [*COMMAND, "serve", "--base", tmp_path / "missing", "--data-dir", tmp_path / "data", "--port", "0"]
    thread, process = (
        subprocess.run([*command, flag], capture_output=True, text=True, timeout=120)
        for flag in ("--no-engine-process", "--engine-process")
    )
    assert process.returncode == thread.returncode != 0 and process.stderr == thread.stderr


def test_what_jobs_share_crosses_once_and_goes_with_the_last_of_them():
    ours, theirs = socket.socketpair()
    sender, receiver = channel.SharingChannel(ours), channel.Channel(theirs)
    first = Job(list(range(5000)), 1, sampling=Sampling(logit_bias=dict.fromkeys(range(5000), 1.0)))
    second = replace(first, sampling=replace(first.sampling, seed=1))

    def crossed(message):
        sender.send(message)
        return receiver.receive()

    copy = crossed(first)
    assert copy == first and crossed(second) == second
    del first
    other = crossed(second)
    assert other.prompt is copy.prompt and other.sampling.logit_bias is copy.sampling.logit_bias
    del second
    gc.collect()
    wait_for(lambda: crossed("anything") and not channel._copies)
    sender.close()
    assert receiver.receive() is None
    receiver.close()


def test_an_adapter_crosses_while_another_thread_fills_its_caches(adapters, monkeypatch):
    paths = {name: adapters[0] / name for name in (CONFIG, WEIGHTS)}
    adapter = StoredAdapter("digest", {name: hash_file(path) for name, path in paths.items()}, paths)
    send_fds = socket.send_fds
    monkeypatch.setattr(socket, "send_fds", lambda *arguments: (adapter.invocation, send_fds(*arguments)))
    ours, theirs = socket.socketpair()
    sender, receiver = channel.SharingChannel(ours), channel.Channel(theirs)
    sender.send(adapter)
    assert receiver.receive().read_weights().tobytes() == paths[WEIGHTS].read_bytes()
    sender.close()
    receiver.close()
