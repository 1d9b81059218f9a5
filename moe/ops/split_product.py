"""bfloat16 rows by a float32 matrix, as accurate as a float32 product, on bfloat16 tensor cores.

A float32 number is exactly the sum of three bfloat16 ones, and products of those are exact in a float32 sum.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, BFloat16, Float32

from moe import sharding
from moe.ops.counting import counted_as
from moe.ops.derivatives import with_gradient
from moe.ops.precision import wide_dot
from moe.ops.varying import match_varying

Operands = tuple[BFloat16[Array, "batch seq d"], Float32[Array, "d n"]]


def _pieces(x: Float32[Array, "..."]) -> list[BFloat16[Array, "..."]]:
    """Returns three bfloat16 arrays that add up to `x`, the largest first."""
    pieces = []
    for _ in range(3):
        # XLA would remove a conversion there and back.
        piece = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
        pieces.append(piece.astype(jnp.bfloat16))
        x -= piece
    return pieces


def _by_pieces(subscripts: str, x: BFloat16[Array, "..."], other: Float32[Array, "... n"]) -> Float32[Array, "... n"]:
    """Multiplies `x` by the pieces of `other`, side by side in one product so that `x` is read once."""
    high, middle, low = jnp.split(wide_dot(subscripts, x, jnp.concatenate(_pieces(other), -1)), 3, -1)
    return high + (middle + low)


def _forward(operands: Operands) -> Float32[Array, "batch seq n"]:
    return _by_pieces("bsd,dn->bsn", *operands)


def _backward(operands: Operands, grad: Float32[Array, "batch seq n"]) -> Operands:
    x, matrix = operands
    # This result is rounded to bfloat16, which the three largest of the nine terms settle.
    grad_high, grad_middle, _ = _pieces(grad)
    high, middle, _ = _pieces(matrix)
    grads = jnp.concatenate([grad_high, grad_middle, grad_high], -1)
    x_grad = jnp.einsum("bsn,dn->bsd", grads, jnp.concatenate([high, high, middle], -1))
    return x_grad, _by_pieces("bsd,bsn->dn", x, grad)


@counted_as(jnp.matmul)
def split_product(x: BFloat16[Array, "batch seq d"], matrix: Float32[Array, "d n"]) -> Float32[Array, "batch seq n"]:
    def multiply(operands: Operands) -> Float32[Array, "batch seq n"]:
        return with_gradient("split_product", _forward, _backward, match_varying(operands))

    like_x = jax.P(*jax.typeof(x).sharding.spec[:2])
    return sharding.with_auto_axes(multiply, like_x)((x, matrix))
