"""Chooses an instruction set, and compiles C for it on first use."""

import ctypes
import os
import platform
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs
import torch
from blake3 import blake3

FOLDER = Path(__file__).parent
FLAGS = ["-O3", "-ffp-contract=off", "-fsigned-char", "-shared", "-fPIC"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw"]
# Named instruction sets, never -march=native: a home folder can be shared between different CPUs. Fastest first.
EXTRA_FLAGS = {
    "avx512-zen": [*_AVX512, "-mavx512vnni", "-DWINOGRAD"],
    "avx512-vnni": [*_AVX512, "-mavx512vnni"],
    "avx512": _AVX512,
    "avx2-vnni": [*_AVX2, "-mavxvnni"],
    "avx2": _AVX2,
    "neon-dotprod": ["-march=armv8.2-a+dotprod"],
    "neon": [],
}
_X86_WIDTHS = {"AVX512": ("avx512", "avx2"), "AVX2": ("avx2",)}  # torch's AVX512 includes BW
# What a set needs besides its width, as /proc/cpuinfo names it. Only AMD's cores have SSE4a.
_NEEDS = {
    "avx512-zen": {"avx512_vnni", "sse4a"},
    "avx512-vnni": {"avx512_vnni"},
    "avx2-vnni": {"avx_vnni"},
    "neon-dotprod": {"asimddp"},
}


class KernelUnavailable(Exception):
    pass


def _compiler() -> str:
    return os.environ.get("CC", "cc")


def _system() -> tuple[str, str]:
    return sys.platform, platform.machine()


def _is_macos() -> bool:
    return _system()[0] == "darwin"


def _widths() -> tuple[str, ...]:
    """The vector widths that this machine has, widest first."""
    if _system() in (("linux", "aarch64"), ("darwin", "arm64")):
        return ("neon",)
    if _system()[0] == "linux":
        return _X86_WIDTHS.get(torch.backends.cpu.get_cpu_capability(), ())
    return ()


def _cpu_flags() -> set[str]:
    if _is_macos():
        return {"asimddp"}  # every Apple silicon Mac has it
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((set(line.split()) for line in lines if line.startswith(("flags", "Features"))), set())
    return set()


def _compiler_takes(flags: list[str]) -> bool:
    with suppress(OSError, subprocess.TimeoutExpired):
        command = [_compiler(), *flags, "-E", "-x", "c", os.devnull]
        return subprocess.run(command, capture_output=True, timeout=60).returncode == 0
    return False


def instruction_set(wanted: str) -> str:
    """The widest that this CPU has, or the width that is wanted; with integer dot products where there are any."""
    supported = _widths()
    if not supported:
        raise KernelUnavailable("it needs Linux on a CPU with AVX2, or Linux or macOS on 64-bit ARM")
    if wanted != "auto" and wanted not in supported:
        raise KernelUnavailable(f"this CPU does not have {wanted}, only {' and '.join(supported)}")
    width = supported[0] if wanted == "auto" else wanted
    flags = _cpu_flags()
    for extended, needs in _NEEDS.items():
        is_here = extended.startswith(f"{width}-") and needs <= flags
        if is_here and _compiler_takes(EXTRA_FLAGS[extended]):  # AVX-VNNI needs GCC 11
            return extended
    return width


def fallbacks(instructions: str) -> list[str]:
    """The set itself, and then the plainer ones that any CPU with it has."""
    width = instructions.partition("-")[0]
    return list(dict.fromkeys([instructions, width, "neon" if width == "neon" else "avx2"]))


def build_id(instructions: str, source: Path = FOLDER / "decoder.c") -> str:
    """Changes whenever the code does, and so whenever the layout of packed weights does."""
    paths = sorted({*FOLDER.glob("*.[ch]"), *source.parent.glob("*.[ch]")})
    flags = repr(FLAGS + EXTRA_FLAGS[instructions]).encode()
    return f"{instructions}-{blake3(b''.join(path.read_bytes() for path in paths) + flags).hexdigest(8)}"


def thread_flags() -> list[str]:
    """With OpenMP, the kernel shares torch's threads. Without it, team.h keeps its own."""
    # On macOS torch brings LLVM's runtime, which aborts a process that loads a second copy.
    has_openmp = not _is_macos() and _compiler_takes(["-fopenmp", "-include", "omp.h"])
    return ["-fopenmp"] if has_openmp else ["-pthread"]


def _cure() -> str:
    return "run `xcode-select --install` to get it" if _is_macos() else "install gcc to get it"


def _compile(source: Path, instructions: str, library: Path) -> None:
    flags = [*FLAGS, *EXTRA_FLAGS[instructions], *thread_flags(), "-w"]  # warnings would bury an error
    command = [_compiler(), *flags, str(source), "-o", str(library), "-lm"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    if result.returncode:
        # A Mac without the developer tools has a `cc` all the same, which fails.
        cure = f"; {_cure()}" if _is_macos() else ""
        raise KernelUnavailable(f"{command[0]} failed: {result.stderr.strip()[-300:]}{cure}")


def _load(library: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(library))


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
        return _load(library)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            _compile(source, instructions, built := Path(scratch, library.name))
            with suppress(OSError):
                _keep(built, library)
                return _load(library)
            return _load(built)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KernelUnavailable(f"it could not be built ({error}); {_cure()}") from error
