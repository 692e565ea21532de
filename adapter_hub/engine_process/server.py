"""The engine's process: python -m adapter_hub.engine_process.server DESCRIPTOR"""

import copy
import gc
import logging
import signal
import socket
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial

from adapter_hub import progress
from adapter_hub.core.adapters import BaseInfo
from adapter_hub.core.jobs import Cancel, Job, Progress, Sink
from adapter_hub.engine.engine import Engine
from adapter_hub.engine_process.channel import Channel
from adapter_hub.engine_process.messages import (
    SECONDS_TO_END,
    Abort,
    Call,
    Forget,
    Outputs,
    Pin,
    ReleaseUnquantized,
    Result,
    StageReport,
    Submit,
)
from adapter_hub.errors import HubError
from adapter_hub.local_engine import EngineLoader, start_engine
from adapter_hub.logs import quiet_libraries
from adapter_hub.settings import Settings
from adapter_hub.text.structured import grammar
from adapter_hub.text.vocabulary import Vocabulary

log = logging.getLogger("adapter_hub.engine_process")  # not __name__, which is __main__
_REPORT_SECONDS = 0.1


class EngineServer:
    """Does what the hub's messages ask of an `Engine`, and sends back each step's outputs as one message."""

    _engine: Engine  # these two exist once `start` is called
    _loader: EngineLoader

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._cancels: dict[int, Cancel] = {}
        self._cancels_lock = threading.Lock()  # a job may end before `submit` has returned
        self._unsent: list[tuple[int, Progress | int]] = []  # only the device thread touches it

    def handle(self, message: object) -> None:
        match message:
            case Submit(key, job):
                self._submit(key, job)
            case Abort(key):
                self._cancels.get(key, lambda: None)()
            case Pin(adapters):
                self._engine.pin(adapters)
            case Forget(digest):
                self._engine.forget(digest)
            case ReleaseUnquantized():
                self._loader.release_unquantized()
            case Call():
                threading.Thread(target=self._answer, args=(message,), name=message.method, daemon=True).start()

    def close(self) -> None:
        """The step in flight ends, and every job gets an error. Loading is left to end with the process."""
        if hasattr(self, "_engine"):
            self._engine.close()

    def _submit(self, key: int, job: Job) -> None:
        try:
            with self._cancels_lock:
                self._cancels[key] = self._engine.submit(job, self._sink_for(key, job))
        except HubError:
            pass  # the engine has stopped, and the hub ends every job when it hears of that

    def _sink_for(self, key: int, job: Job) -> Sink:
        reports = job.top_logprobs is not None or bool(job.watch_ids)
        sends_bare_ids = False  # from its first token on, when its waits and its cached prefix are known

        def sink(step: Progress) -> None:
            nonlocal sends_bare_ids
            if sends_bare_ids and len(step.tokens) == 1 and not step.finish:
                return self._unsent.append((key, step.tokens[0].id))
            self._unsent.append((key, step))
            sends_bare_ids = bool(step.tokens) and not reports
            if step.finish:
                with self._cancels_lock:
                    del self._cancels[key]

        return sink

    def _send_outputs(self, engine: Engine) -> None:
        unsent, self._unsent = self._unsent, []
        self._channel.send(Outputs(unsent, engine.stats(), engine.error))

    def _answer(self, call: Call) -> None:
        try:
            result = Result(call.key, getattr(self, call.method)(*call.arguments))
        except HubError as error:
            result = Result(call.key, error=error)
        except BaseException as error:  # which the hub might not be able to unpickle
            log.error("The engine failed in %s", call.method, exc_info=error)
            result = Result(call.key, error=HubError(f"The engine failed in {call.method}: {error!r}."))
        self._channel.send(result)

    # What a `Call` can name.

    def start(self, settings: Settings, base: str) -> BaseInfo:
        gc.set_threshold(100_000)  # imports make millions of objects, and little garbage
        self._engine = start_engine(settings, base, self._send_outputs)
        self._loader = EngineLoader(self._engine, settings)
        self._engine.ready.result()
        gc.collect()
        gc.freeze()  # a full collection over torch's and transformers' objects would stall every stream
        gc.set_threshold(10_000)
        sys.setswitchinterval(0.001)  # the device thread takes the GIL back from readers several times a step
        return self._engine.info

    def prepare_grammars(self, vocabulary: Vocabulary, end_ids: Collection[int]) -> None:
        grammar.prepare(vocabulary, end_ids)

    def sleep(self) -> None:
        self._engine.sleep()

    def wake(self) -> None:
        self._engine.wake()

    def load_unquantized(self) -> BaseInfo:
        return self._loader.load_unquantized()


class _LogToHub(logging.Handler):
    """The hub writes the lines, in its own format and above its progress bars."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(copy.copy(record))  # with any traceback, which cannot be pickled
        self._channel.send(logging.makeLogRecord(vars(record) | {"msg": text, "args": None, "exc_info": None}))


@contextmanager
def _reported(channel: Channel, stage: progress.Stage) -> Iterator[None]:
    def report(has_ended: bool = False) -> None:
        channel.send(StageReport(id(stage), stage.name, stage.total, stage.done, has_ended))

    def keep_reporting() -> None:
        while not ended.wait(_REPORT_SECONDS):
            report()

    ended = threading.Event()
    reporter = threading.Thread(target=keep_reporting, name="stage", daemon=True)
    report()
    reporter.start()
    try:
        yield
    finally:
        ended.set()
        reporter.join()
        report(has_ended=True)


def main() -> None:
    # systemd signals every process of a service, but requests must drain first. This one ends when its hub does.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    quiet_libraries()
    own = socket.socket(fileno=int(sys.argv[-1]))
    own.set_inheritable(False)  # or a compiler that outlived this process would hide its end from the hub
    channel = Channel(own)
    logger = logging.getLogger("adapter_hub")
    logger.handlers, logger.propagate = [_LogToHub(channel)], False
    logger.setLevel(logging.INFO)
    server = EngineServer(channel)
    with progress.shown_by(partial(_reported, channel)):
        while message := channel.receive():
            server.handle(message)
            del message  # which may hold an adapter's file open
    signal.alarm(SECONDS_TO_END)  # so that nothing that hangs from here on can keep the GPU
    server.close()
    channel.close()


if __name__ == "__main__":
    main()
