"""The checks that have passed on this machine's cards, so that each costs once."""

import functools
import hashlib
import importlib.metadata
import os
from pathlib import Path

import jax

from moe import ops
from moe.doctor import Check, Result, run_check
from moe.errors import warn
from moe.files import cache_folder
from moe.ops import cards
from moe.ops.tuning import read_tuning
from moe.runtime.driver import installed_driver


@functools.cache
def _software() -> tuple[object, ...]:
    """Returns the versions of all that turns our source into what the card runs, and a digest of that source."""
    packages = ((package.name or "", package.version) for package in importlib.metadata.distributions())
    versions = sorted(pair for pair in packages if pair[0].startswith(("jax", "nvidia")))
    files = sorted(Path(ops.__file__).parent.rglob("*.py"))
    return versions, installed_driver(), hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def _file(check: Check) -> Path:
    """Returns the file that marks a pass. Each has its own, so that processes can share the folder without a lock."""
    settings = os.environ.get("XLA_FLAGS"), jax.config.values["jax_default_matmul_precision"], read_tuning().tiles
    facts = check.name, check.dtype, cards.device_kind(), _software(), settings
    return cache_folder() / "checks" / hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def has_passed(check: Check) -> bool:
    return _file(check).exists()


def run_and_remember(check: Check) -> Result:
    """Runs a check and notes a pass. A failure takes an earlier pass back."""
    result, file = run_check(check), _file(check)
    try:
        if result.passed:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
        else:
            file.unlink(missing_ok=True)
    except OSError as error:
        warn(f"Cannot note the check of {check.name} in {file.parent}: {error.strerror}.")
    return result
