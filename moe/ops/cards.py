"""Which platform and card code is being made for."""

import re

import jax


def device_kind() -> str:
    """That of the current mesh, whose devices may exist only to be compiled for, or else of the default device."""
    return (jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]).device_kind


def platform_name(name: str) -> str:
    """As JAX spells it when compiling. Devices call CUDA "gpu"."""
    return "cuda" if name == "gpu" else name


def expected_platform() -> str:
    """That of the current mesh, or else of the default device. Arrays that lie elsewhere can still prove it wrong."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.config.values["jax_default_device"]
    return platform_name(getattr(device, "platform", device) or jax.default_backend())


def is_card(name: str, kind: str) -> bool:
    """Whether "NVIDIA A100-SXM4-80GB" or "NVIDIA GH200" is an "A100" or an "H200". An "RTX A1000" is neither."""
    return re.search(rf"{name}(?!\d)", kind) is not None


def live_compute_capability() -> float | None:
    """Of the NVIDIA GPU that JAX is running on, if it is on one."""
    capability = getattr(jax.devices()[0], "compute_capability", "")
    return float(capability) if re.fullmatch(r"\d+\.\d+", capability) else None
