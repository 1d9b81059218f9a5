"""Which platform and card code is being made for."""

import re

import jax

_COMPILED_FOR = {"A100": 8.0, "H100": 9.0, "H200": 9.0, "B200": 10.0}  # A card that is not there tells only its name.


def device_kind() -> str:
    """Returns the name of the current mesh's card, which may only be compiled for, or else of the default device."""
    return (jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]).device_kind


def multiprocessors() -> int:
    """Returns the number of multiprocessors on the card of `device_kind`."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device.num_cores if device else jax.devices()[0].core_count


def platform_name(name: str) -> str:
    """Returns a platform as JAX spells it when compiling. Devices call CUDA "gpu"."""
    return "cuda" if name == "gpu" else name


def expected_platform() -> str:
    """Returns the current mesh's platform, or else the default device's. Arrays may still lie elsewhere."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.config.values["jax_default_device"]
    return platform_name(getattr(device, "platform", device) or jax.default_backend())


def runs_ahead() -> bool:
    """Returns whether to queue a program ahead. That keeps a GPU busy, but deadlocks virtual CPU devices."""
    return jax.default_backend() != "cpu"


def is_card(name: str, kind: str) -> bool:
    """Returns whether `kind` is the card `name`. "NVIDIA GH200" is an "H200", and "RTX A1000" is no "A100"."""
    return re.search(rf"{name}(?!\d)", kind) is not None


def live_compute_capability() -> float | None:
    """Returns the compute capability of the NVIDIA GPU that JAX is running on, if it is on one."""
    capability = getattr(jax.devices()[0], "compute_capability", "")
    return float(capability) if re.fullmatch(r"\d+\.\d+", capability) else None


def compute_capability() -> float | None:
    """Returns the compute capability of the card that code is being made for, if that is known."""
    kind = device_kind()
    if kind == jax.devices()[0].device_kind:
        return live_compute_capability()
    return next((capability for name, capability in _COMPILED_FOR.items() if is_card(name, kind)), None)
