"""Ragged products as Pallas Triton kernels, for NVIDIA GPUs from Ampere on."""

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from moe.ops.tiling import Tiles
from moe.ops.triton import products
from moe.ops.triton.access import Ref, Rows
from moe.ops.triton.products import Launch, RowTile
from moe.ops.triton.tiles import choose_tiles
from moe.ops.varying import shaped_like


def matmul(
    lhs: Float[Array, "m k"],
    rhs: Float[Array, "g _ _"],
    group_sizes: Int[Array, " g"],
    *,
    transpose_rhs: bool,
    interpret: bool = False,
    tiles: Tiles | None = None,
) -> Float[Array, "m n"]:
    m, k = lhs.shape
    n = rhs.shape[1 if transpose_rhs else 2]
    product = "matmul_transposed" if transpose_rhs else "matmul"
    tiles = (tiles or choose_tiles(product, lhs.dtype, k, n)).fit(m, n, k)

    def body(tile: RowTile, lhs: Rows, rhs: Ref, out: Ref) -> None:
        is_live = tile.group < rhs.shape[0]

        @pl.when(is_live)
        def _() -> None:
            tile.store(out, tile.multiply_back([lhs], [rhs]) if transpose_rhs else tile.multiply(lhs, [rhs])[0])

        @pl.when(~is_live)
        def _() -> None:
            tile.store(out, jnp.zeros(tile.tiles[:2], out.dtype))

    with_dead_rows = jnp.append(group_sizes, m - group_sizes.sum())
    launch = Launch(f"ragged_dot_{product}", tiles, interpret)
    return products.over_rows(launch, body, with_dead_rows, (m, n), shaped_like(lhs, (m, n)), Rows(lhs), rhs)


def outer(
    lhs: Float[Array, "m k"],
    rhs: Float[Array, "m n"],
    group_sizes: Int[Array, " g"],
    *,
    interpret: bool = False,
    tiles: Tiles | None = None,
) -> Float[Array, "g k n"]:
    m, k = lhs.shape
    n = rhs.shape[1]
    tiles = (tiles or choose_tiles("outer", lhs.dtype, k, n)).fit(k, n, m)
    return products.outer(Launch("ragged_dot_outer", tiles, interpret), Rows(lhs), [Rows(rhs)], group_sizes)[0]
