"""The norm before each part of a block."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from moe import sharding
from moe.ops import native, norm
from moe.ops.native import shortcuts
from moe.ops.table import PLAIN_NORM

Operands = tuple[Float[Array, "... d"], Float[Array, " d"]]


class RMSNorm(nnx.RMSNorm):
    """Flax's, with a native kernel on CPU."""

    def __call__(self, x: Float[Array, "... d"], mask: Array | None = None) -> Float[Array, "... d"]:
        epsilon, operands = self.epsilon, (x, self.scale[...])  # type: ignore[index]
        if mask is not None or self.dtype != "float32" or not shortcuts.suits(operands):
            return super().__call__(x, mask)

        def plain(operands: Operands) -> Array:
            x, scale = operands
            return x * (lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon) * scale)

        def forward(operands: Operands) -> tuple[Array, None]:
            return native.call("norm_forward", operands, [operands[0].shape], [epsilon])[0], None

        def backward(operands: Operands, _: None, y_grad: Array) -> tuple[Array, ...]:
            return tuple(native.call("norm_backward", [*operands, y_grad], [a.shape for a in operands], [epsilon]))

        return shortcuts.with_gradient("norm", plain, forward, backward, lambda pair: (pair[0], None), operands)


def add_and_normalize(
    module: nnx.Module,
    x: Float[Array, "b s d"],
    update: Float[Array, "b s d"] | None,
    *,
    implementation: str | None,
    sequence_parallel: bool,
) -> tuple[Float[Array, "b s d"], Float[Array, "b s d"]]:
    """The residual stream with any `update` added, and its norm by `module`. Needs Auto axes."""
    back_end = norm.choose(implementation, x.dtype, x.shape[-1])
    if back_end is PLAIN_NORM or type(module) is not RMSNorm or module.scale is None:
        x = x if update is None else x + update
        return x, module(x)
    run = functools.partial(norm.rms_norm, epsilon=module.epsilon, implementation=back_end.name)
    if sharding.is_split():
        layout = sharding.spec(*sharding.activations(sequence_parallel))
        specs = norm.Inputs._make([layout, jax.P(), layout, None])
        # With checked types, JAX sums no gradient over devices that hold the same rows. The interpreter has none.
        run = jax.shard_map(run, in_specs=(specs,), out_specs=layout, check_vma=not back_end.is_interpreted)
    return run(norm.Inputs(x, module.scale[...], update))
