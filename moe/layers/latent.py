"""The two projections around latent experts, which all of a layer's routed experts share."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from moe import sharding
from moe.layers.linear import KernelInitializer, Linear

_EPSILON = 1e-6


class Latent(nnx.Module):
    """Narrows tokens before they travel to their experts, and widens the experts' sum. Its methods need Auto axes."""

    def __init__(
        self, d_model: int, d_latent: int, *, has_norm: bool, initializer: KernelInitializer, rngs: nnx.Rngs
    ) -> None:
        sharding.check_divides("d_latent", d_latent, "d_model")
        self.down = Linear({"d_model": d_model, "whole": d_latent}, initializer=initializer, rngs=rngs)
        self.up = Linear({"whole": d_latent, "d_model": d_model}, initializer=initializer, rngs=rngs)
        self.scale = nnx.Param(jnp.ones(d_latent, initializer.dtype)) if has_norm else None

    def narrow(self, x: Float[Array, "b s d_model"], sequence_parallel: bool) -> Float[Array, "b s d_latent"]:
        return _project(self.down, x, sequence_parallel)

    def widen(self, y: Float[Array, "b s d_latent"], sequence_parallel: bool) -> Float[Array, "b s d_model"]:
        if self.scale is not None:
            square = jnp.square(y.astype(jnp.float32)).mean(-1, keepdims=True)
            y = (y * jax.lax.rsqrt(square + _EPSILON) * self.scale[...]).astype(y.dtype)
        return _project(self.up, y, sequence_parallel)


def _project(linear: Linear, x: Float[Array, "b s d_in"], sequence_parallel: bool) -> Float[Array, "b s d_out"]:
    """Multiplies tokens where they lie. The weights are gathered, in the type that they are used in."""
    linear = sharding.replicate(jax.tree.map(lambda weights: weights.astype(x.dtype), linear))
    y = jax.vmap(linear)(x) if sequence_parallel else linear(x)  # Two split axes cannot be joined into rows.
    return sharding.constrain(y, *sharding.activations(sequence_parallel))
