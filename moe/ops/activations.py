"""The activations of feed-forward networks. Those that end in "glu" take two projections."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from moe.errors import check_choice, check_options, check_positive


def _at_most(x: Array, limit: float) -> Array:
    """Triton's minimum and maximum would hide a NaN."""
    return jnp.where(x > limit, limit, x)


def _clamped_swiglu(up: Array, gate: Array, *, limit: float = 7.0, alpha: float = 1.702) -> Array:
    """As in gpt-oss."""
    gate = _at_most(gate, limit)
    return gate * jax.nn.sigmoid(alpha * gate) * (jnp.where(up < -limit, -limit, _at_most(up, limit)) + 1)


_gelu = functools.partial(jax.nn.gelu, approximate=False)
ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "swiglu": lambda up, gate: jax.nn.silu(gate) * up,
    "clamped_swiglu": _clamped_swiglu,
    "geglu": lambda up, gate: _gelu(gate) * up,
    "gelu": lambda up: _gelu(up),
    "relu": lambda up: jnp.where(up <= 0, 0, up),
}


class Activation(NamedTuple):
    name: str
    options: tuple[tuple[str, float], ...]

    @classmethod
    def checked(cls, name: str, options: Mapping[str, Any] | None) -> "Activation":
        check_choice("activation", name, ACTIVATIONS)
        check_options("activation_options", options := options or {}, ACTIVATIONS[name])
        check_positive(**{f"activation_options.{key}": value for key, value in options.items()})
        return cls(name, tuple(sorted({**(ACTIVATIONS[name].__kwdefaults__ or {}), **options}.items())))

    @property
    def is_gated(self) -> bool:
        return self.name.endswith("glu")

    def __call__(self, *projections: Float[Array, "... d_hidden"]) -> Float[Array, "... d_hidden"]:
        return ACTIVATIONS[self.name](*projections, **dict(self.options))
