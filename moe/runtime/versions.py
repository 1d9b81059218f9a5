"""The command, commits, packages, hardware and flags that this process runs on."""

import functools
import importlib.metadata
import json
import os
import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar, cast

import jax

import moe
from moe.errors import counted

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
# Those that can change a result. The rest of the environment may hold secrets.
_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "NVIDIA_TF32_OVERRIDE", "MOE_CXXFLAGS")
_JAX_OPTIONS = ("jax_default_matmul_precision", "jax_default_prng_impl", "jax_enable_x64", "jax_threefry_partitionable")
Value = TypeVar("Value")
# How the name of a secret ends.
SECRET = r"(?i:(?<!start_)(?<!end_)token|secrets?|passw(?:or)?d|key|credentials?|auth(?:orization)?)"


def _git(folder: Path, *words: str) -> str | None:
    """Returns what git prints, or None without git or a repository."""
    command = ["git", "--no-optional-locks", *words]
    try:
        return subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=10).stdout.decode("latin-1")
    except (OSError, subprocess.SubprocessError):
        return None


def commit(folder: Path, files: Sequence[str] = ()) -> str | None:
    """Returns the commit of a folder's repository. An edit, or any of `files` that git lacks, adds "with changes"."""
    status = _git(folder, "status", "--porcelain=v2", "--branch", "--untracked-files=no") or ""
    if not (head := re.match(r"# branch.oid (\w{12})", status)):
        return None
    has_changes = re.search(r"^[^#]", status, re.M) or (files and _git(folder, "ls-files", "--others", "--", *files))
    return f"{head[1]} with changes" if has_changes else head[1]


@functools.cache
def _our_commit() -> str:
    package = Path(moe.__file__).parent
    # An installed copy may lie inside some other checkout.
    if _git(package, "ls-files", "__init__.py") and (head := _git(package, "rev-parse", "--short=12", "HEAD")):
        return f"{head.strip()} with changes" if _git(package, "status", "--porcelain", ".") else head.strip()
    return "unknown: not run from a checkout"


def _hardware() -> str:
    if jax.default_backend() != "cpu":
        return f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    name = named[1] if named else platform.processor() or platform.machine()
    return f"{counted(cores or 1, 'core')} of {name}"


def in_brief() -> dict[str, str]:
    """Returns our commit, the main packages and the hardware, each as a line."""
    versions = [f"ragged-moe {moe.__version__}", f"Python {platform.python_version()}"]
    installed = _installed()
    versions += [f"{name} {installed.get(name, ('unknown',))[0]}" for name in _PACKAGES]
    return {"commit": _our_commit(), "versions": ", ".join(versions), "hardware": _hardware()}


def without_secret_parts(text: str, mark: str = "***") -> str:
    """Returns text with `mark` in place of the user, password and query of its URLs."""
    return re.sub(r"(://[^?#\s]*[?#])\S*", rf"\1{mark}", re.sub(r"://([^/:\s]*:\S*|[^/\s]*)@", f"://{mark}@", text))


def shareable(key: str, value: Value, mark: str = "***") -> Value:
    """Returns a config key's value with `mark` for the secret parts of URLs, and for options such as `api_key`."""
    shared: object = value
    if isinstance(value, dict):
        shared = {name: shareable(str(name), own, mark) for name, own in value.items()}
    elif isinstance(value, list):
        shared = [shareable(key, own, mark) for own in value]
    elif isinstance(value, str):
        shared = mark if re.search(rf"{SECRET}$", key) else without_secret_parts(value, mark)
    return cast(Value, shared)


def _without_secrets(words: Sequence[str]) -> Iterator[str]:
    """Yields a command's words without the user, password and query of URLs, or the value of a key, token and so on."""
    for before, word in zip(["", *words], words, strict=False):
        word = re.sub(rf"""({SECRET}["']?\s*[=:]).*""", r"\1***", without_secret_parts(word), flags=re.S)
        yield "***" if re.fullmatch(rf"-[\w.-]*{SECRET}", before) else word


def command() -> str:
    return shlex.join(_without_secrets(sys.argv))


def flags() -> dict[str, str]:
    chosen = {name: " ".join(_without_secrets(os.environ[name].split())) for name in _VARIABLES if name in os.environ}
    return chosen | {name: str(jax.config.values[name]) for name in _JAX_OPTIONS}


def _installed() -> dict[str, tuple[str, str]]:
    """Returns each package's version, and where it came from unless that is an index."""
    # A notebook may install more between two runs.
    path = tuple(place for place in sys.path if isinstance(place, str))  # Python ignores any other.
    changed = (Path(place).stat().st_mtime for place in path if place.endswith("-packages") and Path(place).exists())
    return _read_packages(path, max(changed, default=0))


@functools.cache
def _read_packages(path: tuple[str, ...], as_of: float) -> dict[str, tuple[str, str]]:
    found: dict[str, tuple[str, str]] = {}
    for package in importlib.metadata.distributions(path=list(path)):
        # `package.metadata` parses each README too, which takes ten times as long.
        try:
            text = package.read_text("METADATA") or package.read_text("PKG-INFO") or ""
        except UnicodeDecodeError as error:  # That of an old package may be in Latin-1.
            text = error.object.decode("latin-1")
        name, version = (re.search(rf"^{field}: ([\w.!+-]+)$", text, re.M) for field in ("Name", "Version"))
        origin = ""
        if (direct := package.read_text("direct_url.json")) and "conda" not in (package.read_text("INSTALLER") or ""):
            revision = json.loads(direct).get("vcs_info", {}).get("commit_id")
            origin = f"commit {revision} of its repository" if revision else "a file or folder"
        if name and version:
            found.setdefault(re.sub(r"[-_.]+", "-", name[1]).lower(), (version[1], origin))
    return found


def requirements() -> str:
    """Returns the installed packages as a file for `pip install -r`. What no index has is in comments."""
    lines = []
    for name, (version, origin) in sorted(_installed().items()):
        public, _, build = version.partition("+")
        line = f"{name}=={public}  # The build {build}." if build else f"{name}=={public}"
        lines.append(f"# {name}=={version} was installed from {origin}.\n" if origin else f"{line}\n")
    return "".join(lines)
