"""Which platform and card code is being made for."""

import re

import jax

_COMPILED_FOR = {"A100": 8.0, "H100": 9.0, "H200": 9.0, "B200": 10.0}  # A card that is not there tells only its name.


def device_kind() -> str:
    """That of the current mesh, whose devices may exist only to be compiled for, or else of the default device."""
    return (jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]).device_kind


def multiprocessors() -> int:
    """Those of the same card."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device.num_cores if device else jax.devices()[0].core_count


def platform_name(name: str) -> str:
    """As JAX spells it when compiling. Devices call CUDA "gpu"."""
    return "cuda" if name == "gpu" else name


def expected_platform() -> str:
    """That of the current mesh, or else of the default device. Arrays that lie elsewhere can still prove it wrong."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.config.values["jax_default_device"]
    return platform_name(getattr(device, "platform", device) or jax.default_backend())


def runs_ahead() -> bool:
    """A GPU gets one program ahead, so that it never idles. Virtual CPU devices deadlock when programs queue up."""
    return jax.default_backend() != "cpu"


def is_card(name: str, kind: str) -> bool:
    """Whether "NVIDIA A100-SXM4-80GB" or "NVIDIA GH200" is an "A100" or an "H200". An "RTX A1000" is neither."""
    return re.search(rf"{name}(?!\d)", kind) is not None


def live_compute_capability() -> float | None:
    """Of the NVIDIA GPU that JAX is running on, if it is on one."""
    capability = getattr(jax.devices()[0], "compute_capability", "")
    return float(capability) if re.fullmatch(r"\d+\.\d+", capability) else None


def compute_capability() -> float | None:
    """Of the card that code is being made for, if that is known."""
    kind = device_kind()
    if kind == jax.devices()[0].device_kind:
        return live_compute_capability()
    return next((capability for name, capability in _COMPILED_FOR.items() if is_card(name, kind)), None)
