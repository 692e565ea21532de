"""Pickled messages over a socket pair, whose large parts cross only once.

A request's samples share one prompt and one `logit_bias`, and many requests share an adapter or a grammar. The other
side keeps its copy of each for as long as this side has the original. So they are still one object there, and still
cost their memory and their set-up once. An adapter's weights do not cross at all: its open file does.
"""

import dataclasses
import io
import logging
import pickle
import queue
import socket
import threading
import weakref
from collections import Counter
from collections.abc import Sized
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from msgspec import Struct

from adapter_hub.catalog.store import BlendedAdapter, StoredAdapter
from adapter_hub.core.images import PlacedImage
from adapter_hub.core.jobs import Job, Sampling
from adapter_hub.folders.write.blend import Recipe
from adapter_hub.text.structured.grammar import Grammar
from adapter_hub.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)
_SHARED_TYPES = (StoredAdapter, BlendedAdapter, Recipe, io.BufferedReader, Grammar, Vocabulary, PlacedImage)
_LARGE = 128  # items; a field of a job is shared from this size on
_copies: dict[int, Any] = {}  # of the other side's objects, by their id there


def _copy_of(key: int) -> Any:
    return _copies[key]


class _Keep(Struct):
    key: int
    value: Any


class _KeepFile(Struct):
    """The file's descriptor follows it."""

    key: int


class _Release(Struct):
    key: int


class _Reference:
    """Unpickles as the other side's copy."""

    def __init__(self, key: int) -> None:
        self._key = key

    def __reduce__(self) -> tuple[Any, ...]:
        return _copy_of, (self._key,)


class Channel:
    """`send` never blocks: a thread writes. One thread may call `receive`."""

    def __init__(self, own: socket.socket) -> None:
        self._socket = own
        self._connection = Connection(own.dup().detach())  # which marks where a message ends
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()  # safe to fill from a finalizer
        self._writer = threading.Thread(target=self._write_all, name="channel", daemon=True)
        self._writer.start()

    def send(self, message: object) -> None:
        self._outbox.put(message)

    def receive(self) -> Any:
        """The next message, or None once the other side is gone."""
        with suppress(EOFError, OSError):
            while True:
                match pickle.loads(self._connection.recv_bytes()):
                    case _Keep(key, value):
                        _copies[key] = value
                    case _KeepFile(key):
                        _, (descriptor,), _, _ = socket.recv_fds(self._socket, 1, 1)
                        _copies[key] = open(descriptor, "rb")  # noqa: SIM115 (its adapter holds it)
                    case _Release(key):
                        del _copies[key]
                    case message:
                        return message
        return None

    def stop_sending(self) -> None:
        """The other side receives what was sent so far, and then None."""
        self._outbox.put(None)

    def close(self) -> None:
        """Call it once `receive` has returned None."""
        self.stop_sending()
        self._writer.join()
        self._connection.close()
        self._socket.close()

    def _write_all(self) -> None:
        try:
            while self._write_next():
                pass
        except ConnectionError:
            pass  # the other side is gone, which `receive` reports
        except Exception:
            log.exception("A message between the hub and its engine could not be sent")
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def _write_next(self) -> bool:
        """A call for each message, so that none is still held while the next is awaited."""
        message = self._outbox.get()
        if message is not None:
            self._write(message)
        return message is not None

    def _write(self, message: object) -> None:
        self._connection.send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))


class SharingChannel(Channel):
    """The hub's end. The engine's sends only small things, and plain pickling is quicker."""

    def __init__(self, own: socket.socket) -> None:
        self._owners: Counter[int] = Counter()  # for each shared object; only the writer's thread touches it
        super().__init__(own)

    def share(self, value: object, owner: object) -> _Reference:
        """Has the other side keep a copy of `value` until `owner`, and every other owner, is collected."""
        key = id(value)
        if key not in self._owners and isinstance(value, io.BufferedReader):
            self._write(_KeepFile(key))
            socket.send_fds(self._socket, [b"."], [value.fileno()])
        elif key not in self._owners:
            self._write(_Keep(key, value))
        elif owner is value:
            return _Reference(key)
        self._owners[key] += 1
        # This runs before the id can be reused, so the release is queued ahead of whatever has that id next.
        weakref.finalize(owner, self.send, _Release(key)).atexit = False
        return _Reference(key)

    def _write(self, message: object) -> None:
        if isinstance(message, _Release):
            self._owners[message.key] -= 1
            if self._owners[message.key]:
                return
            del self._owners[message.key]
        pickled = io.BytesIO()
        _SharingPickler(pickled, self, message.value if isinstance(message, _Keep) else None).dump(message)
        self._connection.send_bytes(pickled.getbuffer())


class _SharingPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, channel: SharingChannel, copied: object) -> None:
        """`copied` is the shared object that this very message carries."""
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._channel, self._copied = channel, copied

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _SHARED_TYPES) and value is not self._copied:
            return self._channel.share(value, owner=value).__reduce__()
        if isinstance(value, Job | Sampling):
            return type(value), tuple(self._field(value, field.name) for field in dataclasses.fields(value))
        return NotImplemented

    def _field(self, owner: Job | Sampling, name: str) -> object:
        value = getattr(owner, name)
        is_large = isinstance(value, Sized) and len(value) >= _LARGE
        return self._channel.share(value, owner) if is_large else value
