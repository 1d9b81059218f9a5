"""Ragged products as Pallas Mosaic GPU kernels, for Hopper."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe.ops.dispatch import take
from moe.ops.dot.xla import zero_dead_rows
from moe.ops.mosaic.layout import Layout, narrowed, widened
from moe.ops.mosaic.pipeline import Term
from moe.ops.mosaic.products import Products, gathered


def matmul(
    lhs: Float[Array, "m k"],
    rhs: Float[Array, "g _ _"],
    group_sizes: Int[Array, " g"],
    *,
    transpose_rhs: bool,
    interpret: bool = False,
) -> Float[Array, "m n"]:
    layout = Layout.of(group_sizes, len(lhs))
    name = "ragged_dot_matmul_transposed" if transpose_rhs else "ragged_dot_matmul"
    term = Term(gathered(lhs, layout.source_row), [widened(rhs)])
    (out,) = Products(layout, interpret).over_rows(name, [term], transposed=transpose_rhs)
    out = take(out, layout.padded_row(jnp.arange(len(lhs))))
    return zero_dead_rows(out[:, : rhs.shape[1 if transpose_rhs else 2]], group_sizes)


def outer(
    lhs: Float[Array, "m k"], rhs: Float[Array, "m n"], group_sizes: Int[Array, " g"], *, interpret: bool = False
) -> Float[Array, "g k n"]:
    layout = Layout.of(group_sizes, len(lhs))
    left, right = (gathered(x, layout.source_row) for x in (lhs, rhs))
    (out,) = Products(layout, interpret).outer("ragged_dot_outer", left, [right])
    return narrowed(out, (group_sizes.size, lhs.shape[1], rhs.shape[1]))
