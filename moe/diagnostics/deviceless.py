"""NVIDIA devices that exist only to be compiled for. They need the `plan` extra, but no GPU and no driver."""

import importlib.metadata

import jax
from jax.experimental import topologies

from moe.errors import UsageError, check_choice
from moe.runtime.chips import CHIPS


def gpu_devices(chip_name: str, count: int) -> list[jax.Device]:
    """Returns devices to build a mesh from. Clock, bandwidth and cache, which only steer heuristics, are an H100's."""
    check_choice("chip", chip_name, CHIPS)
    try:
        plugin = importlib.metadata.version("jax-cuda13-plugin")
    except importlib.metadata.PackageNotFoundError:
        plugin = "missing"
    if plugin != jax.__version__:
        raise UsageError(
            f"Compiling for a GPU needs jax-cuda13-plugin at JAX's own version, and it is {plugin}. On Linux, run: "
            f"pip install jax-cuda13-plugin=={jax.__version__} nvidia-cuda-nvcc"
        )
    chip = CHIPS[chip_name]
    features = "feature_extension: ACCELERATED_FEATURES" if chip.compute_capability >= 9 else ""
    description = {
        "name": f'"{chip.name}"',
        "cuda_compute_capability": f"{{ major: {chip.compute_capability} {features} }}",
        "dnn_version": '"9.12.0"',
        "core_count": chip.multiprocessors,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.98,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_block_limit": 65536,
        "registers_per_core_limit": 65536,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": chip.shared_memory_kib << 10,
        "shared_memory_per_core": (chip.shared_memory_kib + 1) << 10,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 65535,
        "block_dim_limit_z": 65535,
        "device_memory_size": chip.memory_gib << 30,
        "memory_bandwidth": 3_350_000_000_000,
        "l2_cache_size": 50 << 20,
    }
    fields = " ".join(f"{key}: {value}" for key, value in description.items())
    target = (
        f'platform_name: "CUDA" device_description_str: "{chip.name}" '
        f"dnn_version_info {{ major: 9 minor: 12 }} gpu_device_info {{ {fields} }}"
    )
    hosts, per_host = (count // 8, 8) if count % 8 == 0 else (1, count)
    topology = f"1x{hosts}x{per_host}"
    try:
        return topologies.get_topology_desc(chip_name, "cuda", target_config=target, topology=topology).devices
    except NotImplementedError as error:
        raise UsageError("JAX did not load its CUDA compiler. Without a GPU, it needs JAX_PLATFORMS=cpu.") from error
