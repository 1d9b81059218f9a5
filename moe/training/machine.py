"""What a run is running on, and the settings of the process that make it faster."""

import ctypes
import functools
import importlib.util
import logging
import os
import platform
import shutil
import subprocess
from pathlib import Path

import jax
from jax.sharding import Mesh

from moe.diagnostics.deviceless import CHIPS
from moe.ops import cards, dot, fused
from moe.ops.triton import tiles
from moe.training.config import Config
from moe.training.driver import installed_driver
from moe.training.kernels import Kernels

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """XLA on CPU allocates its scratch space anew at each step, and glibc would fault every page of it in again.

    This changes the whole process, so only the command line calls it, before JAX starts.
    """
    if platform.libc_ver()[0] == "glibc" and not has_nvidia_gpu():
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        # Only the main thread's heap can hold on to blocks this large.
        jax.config.update("jax_cpu_enable_async_dispatch", False)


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
    """The GPUs that JAX would use, as CUDA_VISIBLE_DEVICES names them. Found without occupying one."""
    has_plugin = any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
    if not has_nvidia_gpu() or not has_plugin or os.environ.get("JAX_PLATFORMS") == "cpu":
        return []
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(_installed_cards()))))
    return [name.strip() for name in names.split(",") if name.strip() not in ("", "-1")]


def quiet_logs() -> None:
    """For commands: keeps two kinds of traceback from the user."""
    # Each of Orbax's threads logs the error that the save then raises.
    logging.getLogger("absl").addFilter(lambda record: not record.exc_info)
    # With the `plan` extra and no GPU, JAX complains about CUDA at start-up. Nothing is wrong.
    if not has_nvidia_gpu():
        logging.getLogger("jax._src.xla_bridge").addFilter(lambda record: "xla_cuda" not in record.getMessage())


def idle_gpu_warning() -> str | None:
    if jax.default_backend() != "cpu" or not has_nvidia_gpu():
        return None
    warning = "An NVIDIA GPU is present, but JAX is on CPU."
    for variable, values in (("JAX_PLATFORMS", ("cpu",)), ("CUDA_VISIBLE_DEVICES", ("", "-1"))):
        if os.environ.get(variable) in values:
            return f"{warning} {variable}={os.environ[variable]} hides it."
    if (driver := installed_driver()) is None:
        return f"{warning} nvidia-smi cannot name its driver, so that is missing, broken or too old."
    return f"{warning} This machine has {driver}. {driver.advice}"


def peak_flops(mesh: Mesh, dtype: str) -> float | None:
    """Of all the mesh's cards together, where it is known."""
    kind = mesh.devices.flat[0].device_kind
    chip = (
        CHIPS["a100"]
        if cards.is_card("A100", kind)
        else next((chip for chip in CHIPS.values() if chip.name == kind), None)
    )
    return chip.bf16_tflops * 1e12 * mesh.size if chip and dtype == "bfloat16" else None


def memory_advice(config: Config) -> str:
    """Names the settings that save memory and are not yet in use."""
    model, moe = config.model, config.model.moe
    dropless = moe is not None and None in (moe.capacity_factor, moe.eval_capacity_factor)
    ways = {
        "model.remat=true": model.remat is not True,
        "model.dtype=bfloat16": model.dtype == "float32",
        "model.moe.transport=rounds": moe and dropless and config.mesh.expert > 1 and moe.transport != "rounds",
        "mesh.sequence_parallel=true": config.mesh.tensor > 1 and not config.mesh.sequence_parallel,
        "more train.microbatches": True,
        "a lower model.moe.capacity_factor": moe,
    }
    return (
        f"For activations, try {', '.join(way for way, helps in ways.items() if helps)}. "
        f"For weights, raise mesh.fsdp{' or mesh.expert' * bool(moe)}"
        f"{', or try optimizer.name=adafactor' * (config.optimizer.name in ('adamw', 'came', 'muon'))}."
    )


def describe(config: Config, mesh: Mesh, kernels: Kernels) -> list[str]:
    device = mesh.devices.flat[0]
    chosen = kernels.in_use()
    if kernels.transport in ("ragged", "rounds") and device.platform == "cpu":
        chosen["transport"] += " (emulated)"
    if kernels.experts not in (None, fused.SEPARATE.name):
        chosen["experts"] += " (fused)"
        del chosen["ragged_dot"]
    on_triton = kernels.ragged_dot in ("triton", dot.TRITON_SEPARATE.name)
    if on_triton and any(key.startswith(device.device_kind) for key in tiles.read_tuning()):
        chosen["ragged_dot" if "ragged_dot" in chosen else "experts"] += f" (with the tiles in {tiles.tuning_file()})"
    axes = [f"{axis}={size}" for axis, size in mesh.shape.items() if size > 1 or axis == "data"]
    if config.mesh.sequence_parallel and config.mesh.tensor > 1:
        axes.append("sequence parallel")
    return [
        f"Devices: {mesh.size} x {device.device_kind}, JAX {jax.__version__}",
        f"Mesh: {', '.join(axes)}",
        f"Kernels: {', '.join(f'{op}={name}' for op, name in chosen.items())}",
    ]
