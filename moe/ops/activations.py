"""The activations of feed-forward networks. Those that end in "glu" take two projections."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from moe.errors import check_choice, check_options, check_positive


def _at_most(x: Array, limit: float) -> Array:
    """Returns the minimum, by a select. Triton's own minimum and maximum would hide a NaN."""
    return jnp.where(x > limit, limit, x)


def _clamped_swiglu(up: Array, gate: Array, *, limit: float = 7.0, alpha: float = 1.702) -> Array:
    """The activation of gpt-oss."""
    gate = _at_most(gate, limit)
    return gate * jax.nn.sigmoid(alpha * gate) * (jnp.where(up < -limit, -limit, _at_most(up, limit)) + 1)


def _relu(up: Array) -> Array:
    return jnp.where(up <= 0, 0, up)


_gelu = functools.partial(jax.nn.gelu, approximate=False)
ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "swiglu": lambda up, gate: jax.nn.silu(gate) * up,
    "clamped_swiglu": _clamped_swiglu,
    "geglu": lambda up, gate: _gelu(gate) * up,
    "gelu": lambda up: _gelu(up),
    "relu": _relu,
    "relu2": lambda up: _relu(up) * _relu(up),
}


def _normal_cdf(x: Array) -> Array:
    """Returns Abramowitz and Stegun's 26.2.17, which is within 7.5e-8. Pallas has no erfc on GPUs."""
    t = 1 / (1 + 0.2316419 * jnp.abs(x))
    series = t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    tail = _normal_pdf(x) * series
    return jnp.where(x < 0, tail, 1 - tail)


def _normal_pdf(x: Array) -> Array:
    return jnp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


# For gradients alone, where the call is traced away: Mosaic on JAX 0.10 cannot lower one.
_cdf_with_exact_slope = jax.custom_jvp(_normal_cdf)
_cdf_with_exact_slope.defjvp(lambda xs, tangents: (_normal_cdf(xs[0]), tangents[0] * _normal_pdf(xs[0])))


class Activation(NamedTuple):
    name: str
    options: tuple[tuple[str, float], ...]

    @classmethod
    def checked(cls, name: str, options: Mapping[str, float] | None) -> "Activation":
        check_choice("activation", name, ACTIVATIONS)
        check_options("activation_options", options := options or {}, ACTIVATIONS[name])
        check_positive(**{f"activation_options.{key}": value for key, value in options.items()})
        return cls(name, tuple(sorted({**(ACTIVATIONS[name].__kwdefaults__ or {}), **options}.items())))

    @property
    def is_gated(self) -> bool:
        return self.name.endswith("glu")

    def __call__(self, *projections: Float[Array, "... d_hidden"]) -> Float[Array, "... d_hidden"]:
        return ACTIVATIONS[self.name](*projections, **dict(self.options))

    def _with_cdf(self, cdf: Callable[[Array], Array], *projections: Array) -> Array:
        match self.name, projections:
            case "gelu", (up,):
                return up * cdf(up)
            case "geglu", (up, gate):
                return up * gate * cdf(gate)
        return self(*projections)

    def in_kernel(self, *projections: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
        """Computes the activation in operations that GPU kernels have."""
        return self._with_cdf(_normal_cdf, *projections)

    def in_kernel_vjp(self, *projections: Array) -> tuple[Array, Callable[[Array], tuple[Array, ...]]]:
        return jax.vjp(functools.partial(self._with_cdf, _cdf_with_exact_slope), *projections)

    def in_kernel_with_gradients(self, grad: Array, *projections: Array) -> tuple[Array, list[Array]]:
        """Returns the activation and its gradients, with `add` in place of JAX's `add_any`, which Mosaic lacks."""

        def differentiate(grad: Array, *projections: Array) -> tuple[Array, ...]:
            hidden, pull_back = self.in_kernel_vjp(*projections)
            return hidden, *pull_back(grad)

        with jax.disable_jit():  # No equation then hides inside another.
            traced = jax.make_jaxpr(differentiate)(grad, *projections)
        equations = [
            eqn.replace(primitive=lax.add_p) if eqn.primitive.name == "add_any" else eqn for eqn in traced.eqns
        ]
        hidden, *grads = jax.core.eval_jaxpr(traced.jaxpr.replace(eqns=equations), traced.consts, grad, *projections)
        return hidden, grads
