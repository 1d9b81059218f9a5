"""The norm before each part of a block."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from moe.ops import native
from moe.ops.native import shortcuts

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
