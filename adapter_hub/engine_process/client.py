"""The hub's side of an engine's process: a `Backend` whose every call is a message."""

import itertools
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import psutil
from msgspec.structs import replace

from adapter_hub import progress
from adapter_hub.core.adapters import AdapterHandle, BaseInfo
from adapter_hub.core.jobs import Cancel, EngineStats, Job, Progress, Sink, Token
from adapter_hub.engine.engine import SHUTTING_DOWN
from adapter_hub.engine_process.channel import SharingChannel
from adapter_hub.engine_process.messages import (
    SECONDS_TO_END,
    Abort,
    Call,
    Forget,
    Method,
    Outputs,
    Pin,
    ReleaseUnquantized,
    Result,
    StageReport,
    Submit,
)
from adapter_hub.errors import DeviceLost, Unavailable
from adapter_hub.settings import Settings
from adapter_hub.text.vocabulary import Vocabulary

COMMAND = [sys.executable, "-P", "-m", "adapter_hub.engine_process.server"]


@dataclass(slots=True)
class _Running:
    job: Job  # held, since its adapter must outlast it
    sink: Sink
    latest: Progress = field(default_factory=Progress)  # that was sent whole


def _spawn(theirs: socket.socket) -> "subprocess.Popen[bytes]":
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",  # they would be drawn over the hub's own
    }
    return subprocess.Popen(
        [*COMMAND, str(theirs.fileno())],
        stdin=subprocess.DEVNULL,
        env=environment,
        pass_fds=[theirs.fileno()],
        start_new_session=True,  # Ctrl-C is for the hub, which lets requests drain first
    )


def _cause_of(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed, which usually means that the machine ran out of memory. Free some, and restart the hub."
    if code < 0:
        cure = "If it recurs, add --gpu-kernel torch, and run: adapter-hub doctor"
        return f"crashed ({signal.strsignal(-code)}). Restart the hub. {cure}"
    return "has ended, and the log says why. Restart the hub. If it recurs, add --no-engine-process."


class EngineClient:
    info: BaseInfo  # once it is ready

    def __init__(self, settings: Settings, base: str) -> None:
        """Starts loading at once; `ready` tells when that has ended."""
        self.asleep = False
        self.crashed: Future[None] = Future()  # raises DeviceLost if the process ends before `close`
        self.crashed.set_running_or_notify_cancel()
        self._error: Unavailable | None = None
        self._is_closing = False
        self._keys = itertools.count()
        self._stats = EngineStats()
        self._running: dict[int, _Running] = {}
        self._calls: dict[int, Future[Any]] = {}
        self._lock = threading.Lock()  # nothing enters those two once they were emptied for good
        self._sleep_lock = threading.Lock()
        self._stages: dict[int, tuple[progress.Stage, ExitStack]] = {}
        own, theirs = socket.socketpair()
        with theirs:
            self._process = _spawn(theirs)
        self._channel = SharingChannel(own)
        self.ready = self._call("start", settings, base)
        self._reader = threading.Thread(target=self._read_all, name="engine-outputs", daemon=True)
        self._reader.start()

    @property
    def failure(self) -> str | None:
        return self._error.message if self._error else None

    def submit(self, job: Job, sink: Sink) -> Cancel:
        key = next(self._keys)
        with self._lock:
            if self._error:
                raise self._error.copy()
            self._running[key] = _Running(job, sink)
        self._channel.send(Submit(key, job))
        return lambda: self._channel.send(Abort(key))

    def pin(self, adapters: Sequence[tuple[AdapterHandle, str | None]]) -> None:
        self._channel.send(Pin(adapters))

    def forget(self, digest: str) -> None:
        self._channel.send(Forget(digest))

    def stats(self) -> EngineStats:
        return self._stats

    def memory(self) -> int:
        """The process's resident bytes."""
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self._process.pid).memory_info().rss
        return 0

    def prepare_grammars(self, vocabulary: Vocabulary, end_ids: Collection[int]) -> None:
        """Blocks. The engine computes the masks, and setting that up for a first request would stall every stream."""
        self._call("prepare_grammars", vocabulary, end_ids).result()

    def sleep(self) -> None:
        with self._sleep_lock:
            self.asleep = True
            self._call("sleep").result()

    def wake(self) -> None:
        with self._sleep_lock:
            self._call("wake").result()
            self.asleep = False

    def load_unquantized(self) -> BaseInfo:
        return self._call("load_unquantized").result()

    def release_unquantized(self) -> None:
        self._channel.send(ReleaseUnquantized())

    def close(self) -> None:
        self._is_closing = True
        self._channel.stop_sending()
        self._reader.join(SECONDS_TO_END)
        self._process.kill()
        self._reader.join()

    def _call(self, method: Method, *arguments: Any) -> Future[Any]:
        key, result = next(self._keys), Future[Any]()
        result.set_running_or_notify_cancel()  # it cannot be taken back
        with self._lock:
            if self._error:
                result.set_exception(self._error.copy())
                return result
            self._calls[key] = result
        self._channel.send(Call(key, method, arguments))
        return result

    # On the thread that reads.

    def _read_all(self) -> None:
        try:
            while message := self._channel.receive():
                self._handle(message)
        finally:
            self._channel.stop_sending()  # which ends the process, if it has not ended already
            self._on_exit(self._process.wait())

    def _handle(self, message: object) -> None:
        match message:
            case Outputs():
                self._deliver(message)
            case Result(key, value, error):
                self._settle(self._calls.pop(key), value, error)
            case StageReport():
                self._show(message)
            case logging.LogRecord():
                logger = logging.getLogger(message.name)
                if logger.isEnabledFor(message.levelno):
                    logger.handle(message)

    def _deliver(self, outputs: Outputs) -> None:
        self._stats = outputs.stats
        for key, step in outputs.progress:
            running = self._running[key]
            if isinstance(step, int):
                running.sink(replace(running.latest, tokens=[Token(step)], scores=()))
                continue
            running.latest = step
            if step.finish:
                del self._running[key]
            running.sink(step)
        if outputs.failure:
            self._fail_jobs(outputs.failure)

    def _settle(self, call: Future[Any], value: Any, error: BaseException | None) -> None:
        if error:
            return call.set_exception(error)
        if call is self.ready:
            self.info = value
        call.set_result(value)

    def _show(self, report: StageReport) -> None:
        """Mirrors the engine's stage here, for the progress bars and /health."""
        if report.key not in self._stages:
            ending = ExitStack()
            self._stages[report.key] = ending.enter_context(progress.stage(report.name)), ending
        stage, ending = self._stages[report.key]
        stage.total, stage.done = report.total, report.done
        if report.has_ended:
            del self._stages[report.key]
            ending.close()

    def _fail_jobs(self, error: Unavailable) -> None:
        with self._lock:
            error = self._error = self._error or error
        while self._running:
            _, running = self._running.popitem()
            running.sink(Progress(finish="error", error=error.copy()))

    def _on_exit(self, code: int) -> None:
        crash = DeviceLost(f"The engine's process {_cause_of(code)}")
        error = Unavailable(SHUTTING_DOWN) if self._is_closing else crash
        self._fail_jobs(error)
        while self._calls:
            self._calls.popitem()[1].set_exception(error.copy())
        for _, ending in self._stages.values():
            ending.close()
        self._channel.close()
        if not self._is_closing:
            self.crashed.set_exception(crash)
