"""An ARM machine for the native kernel: it is cross-compiled with the hub's own flags, and runs under qemu-user.

Python stays here. Each ctypes call goes to arm_guest.c, which knows none of the kernel's functions or structs.
"""

import atexit
import ctypes
import os
import re
import shutil
import struct
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import pytest

from adapter_hub.model.kernels.native import building

GCC, CLANG = "aarch64-linux-gnu-gcc", "aarch64-linux-gnu-clang"
# Two builds cover both compilers, both kinds of threads and both instruction sets.
MACHINES = {
    "neon-dotprod": {"compiler": GCC, "system": ("linux", "aarch64"), "cpu": "neoverse-n1"},  # Graviton 2
    "neon": {"compiler": CLANG, "system": ("darwin", "arm64"), "cpu": "cortex-a72"},  # which has no sdot
}
_REQUEST = struct.Struct("1024s64s17Q64s")
_ROOM = 16 << 30  # for this process's mappings to grow into


def require_tools():
    missing = [tool for tool in (GCC, "clang", "qemu-aarch64") if not shutil.which(tool)]
    if missing and not os.environ.get("CI"):
        pytest.skip(f"emulating ARM needs {', '.join(missing)}: see .ci/run")


@cache
def _folder():
    """Holds the guest, and clang under a name that makes it a cross-compiler."""
    folder = Path(tempfile.mkdtemp(prefix="adapter-hub-arm-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    (folder / CLANG).symlink_to(shutil.which("clang"))
    source = Path(__file__).with_name("arm_guest.c")
    subprocess.run([GCC, "-O2", "-rdynamic", source, "-o", folder / "guest"], check=True)
    return folder


def _mappings(process):
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    # These lie near the same place in every process, and no argument points into them.
    lines = [line for line in lines if not re.search(r"\[(stack|v\w+)\]", line)]
    return [[int(address, 16) for address in line.split()[0].split("-")] for line in lines]


def _is_clear_of_us(process):
    """Whether every address that this process may use is free in that one. Each is laid out at random."""
    ours, theirs = _mappings("self"), _mappings(process)
    return not any(start - _ROOM < to and since < end + _ROOM for start, end in ours for since, to in theirs)


class Guest:
    def __init__(self, cpu):
        self._lock = threading.Lock()
        for _ in range(20):
            self._start(cpu)
            if _is_clear_of_us(self._process.pid):
                atexit.register(self._process.communicate)
                return
            self._process.communicate()
        raise RuntimeError("qemu's addresses keep meeting this process's: is address randomization off?")

    def _start(self, cpu):
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu, _folder() / "guest"]
            self._process = subprocess.Popen(
                [*command, str(memory.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[memory.fileno()],
                env={"PATH": os.environ["PATH"], "OMP_WAIT_POLICY": "passive"},
            )
        self._reply()

    def _reply(self):
        reply = self._process.stdout.read(8)
        if not reply:
            raise RuntimeError(f"The ARM process ended with status {self._process.wait()}.")
        return int.from_bytes(reply, "little", signed=True)

    def ask(self, library="", name="", function=0, integers=(), floats=b""):
        words = [value % 2**64 for value in (function, *integers, *[0] * (16 - len(integers)))]
        with self._lock:
            self._process.stdin.write(_REQUEST.pack(library.encode(), name.encode(), *words, floats))
            self._process.stdin.flush()
            return self._reply()


class Function:
    """Stands in for a function of a ctypes library."""

    def __init__(self, guest, address):
        self._guest, self.argtypes, self.restype = guest, (), ctypes.c_int
        self._as_parameter_ = ctypes.c_void_p(address)  # for ctypes.cast

    def __call__(self, *arguments):
        converted = []  # by ctypes itself, on their way to a callback
        ctypes.CFUNCTYPE(None, *self.argtypes)(lambda *values: converted.extend(values))(*arguments)
        integers, floats = [], b""
        for kind, value in zip(self.argtypes, converted, strict=True):
            if kind in (ctypes.c_float, ctypes.c_double):
                floats += bytes(kind(value)).ljust(8, b"\0")
            else:
                integers.append(value if isinstance(value, int) else ctypes.cast(value, ctypes.c_void_p).value or 0)
        result = self._guest.ask(function=self._as_parameter_.value, integers=integers, floats=floats)
        return self.restype(result).value if self.restype else None


class Library:
    """Stands in for a ctypes.CDLL."""

    def __init__(self, guest, path):
        path.stat()  # raises OSError, as ctypes does
        self._guest, self._path = guest, str(path)
        guest.ask(self._path)  # loads it while the file is sure to exist

    def __getattr__(self, name):
        address = self._guest.ask(self._path, name)
        if not address:
            raise AttributeError(name)
        setattr(self, name, Function(self._guest, address))
        return getattr(self, name)


guest_with = cache(Guest)


@contextmanager
def arm_machine(instructions):
    """Makes the hub choose, build and run its kernel as on an ARM machine whose best instruction set is this one."""
    require_tools()
    machine = MACHINES[instructions]
    guest = guest_with(machine["cpu"])
    with (
        mock.patch.dict(os.environ, PATH=f"{_folder()}:{os.environ['PATH']}", CC=machine["compiler"]),
        mock.patch.multiple(
            building,
            _system=lambda: machine["system"],
            _cpu_flags=lambda: {"asimddp"} if instructions == "neon-dotprod" else set(),
            _load=lambda path: Library(guest, path),
        ),
    ):
        yield
