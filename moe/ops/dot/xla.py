"""`jax.lax.ragged_dot`: native on TPU. Elsewhere it multiplies every row by every group, so it is only a reference."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float, Int

from moe.ops.precision import wide_type

_OVER_ROWS = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), lhs_ragged_dimensions=[0], rhs_group_dimensions=[])


def zero_dead_rows(x: Float[Array, "m n"], group_sizes: Int[Array, " g"]) -> Float[Array, "m n"]:
    return jnp.where(jnp.arange(x.shape[0])[:, None] < group_sizes.sum(), x, 0)


def _product(dot: Callable[..., Array], lhs: Array, rhs: Array, group_sizes: Array) -> Array:
    # JAX can vmap these only over all operands at once.
    mappable = sequential_vmap(lambda lhs, *rest: dot(lhs, *rest, preferred_element_type=wide_type(lhs)))
    return mappable(lhs, rhs, group_sizes).astype(lhs.dtype)


def matmul(
    lhs: Float[Array, "m k"], rhs: Float[Array, "g _ _"], group_sizes: Int[Array, " g"], *, transpose_rhs: bool
) -> Float[Array, "m n"]:
    return zero_dead_rows(_product(lax.ragged_dot, lhs, rhs.mT if transpose_rhs else rhs, group_sizes), group_sizes)


def outer(lhs: Float[Array, "m k"], rhs: Float[Array, "m n"], group_sizes: Int[Array, " g"]) -> Float[Array, "g k n"]:
    lhs, rhs = zero_dead_rows(lhs, group_sizes), zero_dead_rows(rhs, group_sizes)
    return _product(partial(lax.ragged_dot_general, ragged_dot_dimension_numbers=_OVER_ROWS), lhs, rhs, group_sizes)
