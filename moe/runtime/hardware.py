"""The NVIDIA cards of this machine, found without occupying one."""

import functools
import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

from moe.runtime.driver import installed_driver


@functools.cache
def _installed_cards() -> int:
    if (smi := shutil.which("nvidia-smi")) is None:
        return len(list(Path("/dev").glob("nvidia[0-9]*")))
    try:
        listing = subprocess.run([smi, "-L"], capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return sum(line.startswith("GPU ") for line in listing.splitlines())


def has_nvidia_gpu() -> bool:
    return _installed_cards() > 0


def usable_cards() -> list[str]:
    """Returns the GPUs that JAX would use, as CUDA_VISIBLE_DEVICES names them."""
    has_plugin = any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
    if not has_nvidia_gpu() or not has_plugin or os.environ.get("JAX_PLATFORMS") == "cpu":
        return []
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(_installed_cards()))))
    return [name.strip() for name in names.split(",") if name.strip() not in ("", "-1")]


def idle_gpu_warning(platform: str) -> str | None:
    """Returns a warning if a GPU is present, and JAX took another `platform`."""
    if platform != "cpu" or not has_nvidia_gpu():
        return None
    warning = "An NVIDIA GPU is present, but JAX is on CPU."
    for variable, values in (("JAX_PLATFORMS", ("cpu",)), ("CUDA_VISIBLE_DEVICES", ("", "-1"))):
        if os.environ.get(variable) in values:
            return f"{warning} {variable}={os.environ[variable]} hides it."
    if (driver := installed_driver()) is None:
        return f"{warning} nvidia-smi cannot name its driver, so that is missing, broken or too old."
    return f"{warning} This machine has {driver}. {driver.advice}"
