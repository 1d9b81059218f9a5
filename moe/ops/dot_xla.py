"""`jax.lax.ragged_dot`: native on TPU. Elsewhere it multiplies every row by every group, so it is only a reference."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

_OVER_ROWS = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), lhs_ragged_dimensions=[0], rhs_group_dimensions=[])


def zero_dead_rows(x: Float[Array, "m n"], group_sizes: Int[Array, " g"]) -> Float[Array, "m n"]:
    return jnp.where(jnp.arange(x.shape[0])[:, None] < group_sizes.sum(), x, 0)


def matmul(
    lhs: Float[Array, "m k"], rhs: Float[Array, "g _ _"], group_sizes: Int[Array, " g"], *, transpose_rhs: bool
) -> Float[Array, "m n"]:
    wide = jnp.promote_types(lhs.dtype, jnp.float32)
    out = lax.ragged_dot(lhs, rhs.mT if transpose_rhs else rhs, group_sizes, preferred_element_type=wide)
    return zero_dead_rows(out, group_sizes).astype(lhs.dtype)


def outer(lhs: Float[Array, "m k"], rhs: Float[Array, "m n"], group_sizes: Int[Array, " g"]) -> Float[Array, "g k n"]:
    wide = jnp.promote_types(lhs.dtype, jnp.float32)
    lhs, rhs = zero_dead_rows(lhs, group_sizes), zero_dead_rows(rhs, group_sizes)
    return lax.ragged_dot_general(lhs, rhs, group_sizes, _OVER_ROWS, preferred_element_type=wide).astype(lhs.dtype)
