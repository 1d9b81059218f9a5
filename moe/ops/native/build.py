"""Compiles the C++ beside this file into the cache, once for each compiler, CPU and jaxlib."""

import contextlib
import hashlib
import os
import platform
import shlex
import subprocess
import threading
from pathlib import Path

import jax
import jaxlib
from filelock import FileLock

from moe.files import cache_folder

SOURCES = Path(__file__).parent
THIS_CPU = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
# No fast-math: sums keep their order, and a NaN stays one.
_FLAGS = ("-std=c++17", "-O2", "-DNDEBUG", "-ffp-contract=fast", "-fPIC", "-fvisibility=hidden", "-pthread")


class BuildError(Exception):
    """Says what went wrong, and the remedy."""


def _compile(*arguments: str | Path) -> bytes:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    own_flags = shlex.split(os.environ.get("MOE_CXXFLAGS", THIS_CPU))
    try:
        done = subprocess.run([*compiler, *_FLAGS, *own_flags, *arguments], capture_output=True)
    except OSError as error:
        raise BuildError(
            f"there is no C++ compiler ({compiler[0]}: {error.strerror}). Install g++ or clang++, or name one in CXX"
        ) from error
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        cause = next((line for line in lines if "error" in line), f"exit code {done.returncode}")
        raise BuildError(f"{compiler[0]} failed ({cause}). Name a compiler for C++17 in CXX, such as g++ or clang++")
    return done.stdout


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def _key() -> str:
    # The compiler's macros give its version and every instruction set that it will use on this CPU.
    macros = _compile("-dM", "-E", "-x", "c++", os.devnull)
    settings = [jaxlib.__version__, *_FLAGS, os.environ.get("MOE_CXXFLAGS"), platform.libc_ver()]
    sources = sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cc")])
    return _digest(macros, repr(settings).encode(), *map(Path.read_bytes, sources))


def _whole_library(folder: Path) -> Path | None:
    """Returns the library whose name is its content's digest. One that was cut short would crash the process."""
    return next((path for path in folder.glob("*.so") if path.stem == _digest(path.read_bytes())), None)


def build() -> Path:
    """Returns the shared library for this machine, which is compiled unless the cache has it."""
    folder = cache_folder() / "native" / _key()
    try:
        if library := _whole_library(folder):
            return library
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            if library := _whole_library(folder):
                return library
            draft = folder / "draft"
            _compile("-shared", "-isystem", jax.ffi.include_dir(), SOURCES / "handlers.cc", "-o", draft)
            return draft.replace(folder / f"{_digest(draft.read_bytes())}.so")
    except OSError as error:
        raise BuildError(f"{folder} cannot be used ({error.strerror}). Point XDG_CACHE_HOME elsewhere") from error


def start_building() -> threading.Thread:
    """Builds in a thread while the caller prepares. The first use of the kernels waits, and reports any failure."""

    def attempt() -> None:
        with contextlib.suppress(BuildError):
            build()

    thread = threading.Thread(target=attempt)
    thread.start()
    return thread
