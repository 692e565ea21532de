"""Chooses an instruction set, and compiles C for it on first use."""

import ctypes
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs
import torch
from blake3 import blake3

FOLDER = Path(__file__).parent
FLAGS = ["-O3", "-ffp-contract=off", "-fopenmp", "-shared", "-fPIC", "-mavx2", "-mfma", "-mf16c"]
# Named instruction sets, never -march=native: a home folder can be shared between different CPUs. Fastest first.
EXTRA_FLAGS = {
    "avx512-vnni": ["-mavx512f", "-mavx512bw", "-mavx512vnni"],
    "avx512": ["-mavx512f", "-mavx512bw"],
    "avx2-vnni": ["-mavxvnni"],
    "avx2": [],
}
_WIDTHS = {"AVX512": ("avx512", "avx2"), "AVX2": ("avx2",)}  # torch's AVX512 includes BW
_VNNI_FLAGS = {"avx512": "avx512_vnni", "avx2": "avx_vnni"}  # as /proc/cpuinfo names them


class KernelUnavailable(Exception):
    pass


def _compiler() -> str:
    return os.environ.get("CC", "cc")


def _cpu_flags() -> set[str]:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((set(line.split()) for line in lines if line.startswith("flags")), set())
    return set()


def _compiler_knows(instructions: str) -> bool:
    """AVX-VNNI needs GCC 11."""
    with suppress(OSError, subprocess.TimeoutExpired):
        command = [_compiler(), *EXTRA_FLAGS[instructions], "-E", "-x", "c", os.devnull]
        return subprocess.run(command, capture_output=True, timeout=60).returncode == 0
    return False


def instruction_set(wanted: str) -> str:
    """The widest that this CPU has, or the width that is wanted; with VNNI where there is one."""
    supported = _WIDTHS.get(torch.backends.cpu.get_cpu_capability(), ()) if sys.platform == "linux" else ()
    if not supported:
        raise KernelUnavailable("it needs Linux on a CPU with AVX2")
    if wanted != "auto" and wanted not in supported:
        raise KernelUnavailable(f"this CPU does not have {wanted}")
    width = supported[0] if wanted == "auto" else wanted
    with_vnni = f"{width}-vnni"
    return with_vnni if _VNNI_FLAGS[width] in _cpu_flags() and _compiler_knows(with_vnni) else width


def fallbacks(instructions: str) -> list[str]:
    """The set itself, and then the plainer ones that any CPU with it has."""
    return list(dict.fromkeys([instructions, instructions.removesuffix("-vnni"), "avx2"]))


def build_id(instructions: str, source: Path = FOLDER / "decoder.c") -> str:
    """Changes whenever the code does, and so whenever the layout of packed weights does."""
    paths = sorted({*FOLDER.glob("*.[ch]"), *source.parent.glob("*.[ch]")})
    flags = repr(FLAGS + EXTRA_FLAGS[instructions]).encode()
    return f"{instructions}-{blake3(b''.join(path.read_bytes() for path in paths) + flags).hexdigest(8)}"


def _compile(source: Path, instructions: str, library: Path) -> None:
    command = [_compiler(), *FLAGS, *EXTRA_FLAGS[instructions], str(source), "-o", str(library), "-lm"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    if result.returncode:
        raise KernelUnavailable(f"{command[0]} failed: {result.stderr.strip()[-300:]}")


def _keep(built: Path, library: Path) -> None:
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        copy = Path(scratch, library.name)
        copy.write_bytes(built.read_bytes())
        copy.replace(library)


def build_library(source: Path, instructions: str) -> ctypes.CDLL:
    """From the user's cache folder. Where that cannot be written, it is built again at each start."""
    library = platformdirs.user_cache_path("adapter-hub") / f"{source.stem}-{build_id(instructions, source)}.so"
    with suppress(OSError):
        return ctypes.CDLL(str(library))
    try:
        with tempfile.TemporaryDirectory() as scratch:
            _compile(source, instructions, built := Path(scratch, library.name))
            with suppress(OSError):
                _keep(built, library)
                return ctypes.CDLL(str(library))
            return ctypes.CDLL(str(built))
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KernelUnavailable(f"it could not be built ({error}); install gcc to get it") from error
