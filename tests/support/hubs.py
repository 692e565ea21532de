"""Real hubs on loopback sockets: in a thread of this process, or as the real command."""

import asyncio
import json
import re
import ssl
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import openai
from msgspec.structs import replace

from adapter_hub.core.jobs import Token
from adapter_hub.engine.engine import Engine
from adapter_hub.model.startup import open_runner
from adapter_hub.serve import Server
from adapter_hub.settings import MIB, Settings

COMMAND = [sys.executable, "-m", "adapter_hub"]
EXACT = ["--loader", "transformers", "--quant", "none", "--dtype", "float32", "--device", "cpu"]
HELLO = [{"role": "user", "content": "hello world"}]
PROBE = [20, 300, 41, 77, 150, 33, 290, 95, 61, 200]
TLS = ssl.create_default_context()  # each client would otherwise read every certificate again


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def events_in(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
    lines = [line for frame in response.text.split("\n\n") for line in frame.split("\n")]
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


class HubClient(httpx.Client):
    def __init__(self, url, key=None):
        headers = {"authorization": f"Bearer {key}"} if key else {}
        super().__init__(base_url=url, timeout=120, trust_env=False, headers=headers, verify=TLS)
        self.url = url
        sdk_http = openai.DefaultHttpxClient(verify=TLS)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0, http_client=sdk_http)

    def ok(self, method, path, /, **body):
        response = self.request(method, path, json=body or None)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def refusal(self, path, status, method="POST", /, **body):
        response = self.request(method, path, json=body or None)
        assert response.status_code == status, response.text
        return response.json()["error"]

    def add(self, name, path, **more):
        return self.ok("POST", "/admin/adapters", name=name, path=str(path), **more)

    def chat(self, **body):
        return self.ok("POST", "/v1/chat/completions", **{"messages": HELLO, "max_tokens": 8, "temperature": 0} | body)

    def text(self, **body):
        return self.chat(**body)["choices"][0]["message"]["content"]

    def prompt(self, **body):
        return self.ok("POST", "/apply-template", **{"messages": HELLO} | body)

    def scores(self, model, ids=PROBE):
        reply = self.ok("POST", "/v1/completions", model=model, prompt=ids, max_tokens=0, echo=True, logprobs=0)
        return reply["choices"][0]["logprobs"]["token_logprobs"][1:]

    def stats(self):
        return self.ok("GET", "/admin/status")["bases"][0]["stats"]

    def cli(self, *arguments, expect=0, **options):
        command = [*COMMAND, *map(str, arguments), "--url", self.url]
        result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
        assert result.returncode == expect, result.stdout + result.stderr
        return result


class Puppet:
    """A real runner whose next tokens, pace and failures a test can dictate."""

    def __init__(self, runner):
        self._runner = runner
        self.script = self.before_step = None

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def launch(self, chunks):
        if self.before_step:
            self.before_step(chunks)
        launched = self._runner.launch(chunks)
        if not self.script:
            return launched
        dictated = [[self._token_after(position, chunk) for position in chunk.sampled] for chunk in chunks]

        def collect():
            return [replace(one, tokens=tokens) for one, tokens in zip(launched.collect(), dictated, strict=True)]

        return SimpleNamespace(collect=collect)

    def _token_after(self, position, chunk):
        return Token(self.script[min(position + 1 - len(chunk.job.prompt), len(self.script) - 1)])


@contextmanager
def running_hub(base, data_dir, key=None, loading=None, **options):
    """With `loading`, an event, the base loads only once that is set."""
    exact = {"loader": "transformers", "quant": "none", "dtype": "float32", "device": "cpu"}
    settings = Settings((base,), **exact | {"port": 0, "data_dir": data_dir, "kv_memory": 64 * MIB} | options)
    server, loop, puppets, failures = Server(settings, lambda _: open_backends()), asyncio.new_event_loop(), [], []

    def build():
        if loading:
            loading.wait()
        puppets.append(Puppet(open_runner(settings, base, base)))
        return puppets[0]

    async def open_backends():
        engine = Engine(build, settings.adapter_memory, settings.max_adapters)
        await asyncio.wrap_future(engine.ready)
        return [engine]

    def main():
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(server.run())
        except Exception as error:
            failures.append(error)

    (thread := threading.Thread(target=main, daemon=True)).start()
    try:
        wait_for(lambda: loading or failures or server.service.ready.is_set())
        if failures:
            raise failures.pop()
        with HubClient(server.url.replace("0.0.0.0", "127.0.0.1"), key) as client:
            client.server, client.data_dir, client.puppet = server, data_dir, puppets[0] if puppets else None
            client.stop = lambda: loop.call_soon_threadsafe(server.stopping.set)
            yield client
    finally:
        if thread.is_alive():
            loop.call_soon_threadsafe(server.stopping.set)
        thread.join(60)
    assert not thread.is_alive() and not failures


@contextmanager
def saying(hub, text, end="<|im_end|>"):
    """Makes the model write `text`, and then end its turn."""
    hub.puppet.script = hub.ok("POST", "/tokenize", content=text + end)["tokens"]
    try:
        yield
    finally:
        hub.puppet.script = None


@contextmanager
def hub_process(log, *arguments, until="URL ", command=COMMAND, **options):
    with open(log, "w") as output:
        process = subprocess.Popen(
            [*command, *map(str, arguments), "--port", "0"], stdout=output, stderr=output, **options
        )
    try:
        wait_for(lambda: until in log.read_text() or process.poll() is not None, 900)
        assert process.poll() is None, log.read_text()
        with HubClient(re.search(r"URL +(\S+)", log.read_text())[1]) as client:
            client.process, client.log = process, log
            yield client
    finally:
        process.terminate()
        try:
            process.wait(90)
        finally:
            process.kill()
