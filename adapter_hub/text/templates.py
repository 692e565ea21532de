"""Finding an adapter's chat template, and rendering it out of harm's way."""

import json
import queue
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from adapter_hub.errors import BadRequest
from adapter_hub.folders.files import NAMED_TEMPLATES

_WORKER = Path(__file__).with_name("template_worker.py")
_WORKERS = 2  # so that one runaway render does not stop the others
_MANY_MESSAGES = 100


class TemplateFailed(BadRequest):
    code = "template_failed"


class RunawayTemplate(TemplateFailed):
    pass


def find_templates(files: Mapping[str, bytes]) -> dict[str, str]:
    """By name: mostly `default`, and sometimes `tool_use`. As in transformers, files win over a config."""
    separate = {
        Path(name).stem if "/" in name else "default": content.decode()
        for name, content in files.items()
        if name == "chat_template.jinja" or name.startswith(f"{NAMED_TEMPLATES}/")
    }
    return separate if "default" in separate else _configured_templates(files) | separate


def _configured_templates(files: Mapping[str, bytes]) -> dict[str, str]:
    for name in ("chat_template.json", "tokenizer_config.json"):  # the first is a processor's, and knows images
        found = json.loads(files.get(name, b"{}")).get("chat_template")
        if isinstance(found, list):
            found = {entry.get("name"): entry.get("template") for entry in found if isinstance(entry, dict)}
        named = found if isinstance(found, dict) else {"default": found}
        if sources := {str(key): source for key, source in named.items() if source and isinstance(source, str)}:
            return sources
    return {}


class Renderer:
    def __init__(self) -> None:
        self._idle: queue.LifoQueue[subprocess.Popen[bytes] | None] = queue.LifoQueue()
        for _ in range(_WORKERS):
            self._idle.put(None)

    def start(self) -> None:
        """Starts the workers now, so that no request waits for one."""
        for worker in [self._idle.get() for _ in range(_WORKERS)]:
            self._idle.put(_alive(worker))

    def _ask(self, source: str, variables: dict[str, Any] | None) -> dict[str, str]:
        request = json.dumps([source, variables]).encode() + b"\n"
        worker = self._idle.get()
        try:
            worker = _alive(worker)
            assert worker.stdin and worker.stdout
            line = b""
            with suppress(BrokenPipeError):
                worker.stdin.write(request)
                worker.stdin.flush()
                line = worker.stdout.readline()
            if not line:
                _stop(worker)
        finally:
            self._idle.put(worker)
        return json.loads(line) if line else {"runaway": "it runs for too long"}

    def survives(self, grammar: str) -> bool:
        """Whether compiling `grammar` leaves a process alive, in little time."""
        return not self._ask(grammar, None)

    def render(self, source: str, variables: dict[str, Any]) -> str:
        answer = self._ask(source, variables)
        if "runaway" in answer:
            count = len(variables["messages"])  # some real templates are quadratic in them
            cure = f"Send fewer than these {count} messages, or replace" if count > _MANY_MESSAGES else "Replace"
            raise RunawayTemplate(f"The chat template was stopped: {answer['runaway']}. {cure} the template.")
        if "error" in answer:
            raise TemplateFailed(f"The chat template failed on these messages: {answer['error']}", "messages")
        return answer["text"]

    def close(self) -> None:
        for worker in [self._idle.get() for _ in range(_WORKERS)]:
            if worker:
                _stop(worker)
            self._idle.put(None)


def _alive(worker: "subprocess.Popen[bytes] | None") -> "subprocess.Popen[bytes]":
    if worker and worker.poll() is None:
        return worker
    return subprocess.Popen([sys.executable, "-P", _WORKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _stop(worker: "subprocess.Popen[bytes]") -> None:
    worker.kill()
    worker.wait()
    for pipe in (worker.stdin, worker.stdout):
        with suppress(BrokenPipeError):
            if pipe:
                pipe.close()
