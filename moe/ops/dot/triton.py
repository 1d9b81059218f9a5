"""Ragged products as Pallas Triton kernels, for NVIDIA GPUs from Ampere on."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from moe.ops import triton
from moe.ops.sample import Sample, Workload, on_device
from moe.ops.tiling import Tiles
from moe.ops.triton import Launch, Ref, Rows, RowTile
from moe.ops.tuning import choose_tiles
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
    return triton.over_rows(launch, body, with_dead_rows, (m, n), shaped_like(lhs, (m, n)), Rows(lhs), rhs)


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
    return triton.outer(Launch("ragged_dot_outer", tiles, interpret), Rows(lhs), [Rows(rhs)], group_sizes)[0]


def workloads(sample: Sample, interpret: bool = False) -> Iterator[Workload]:
    """Yields the product and its two gradients, for `moe tune`."""
    sizes, grad, lhs, rhs = operands = jax.device_put(sample.operands)
    out, lhs_grad, rhs_grad = on_device(sample.reference, *operands)
    _, k, n = rhs.shape
    flops = 2 * len(lhs) * k * n
    there, back = (functools.partial(matmul, transpose_rhs=flag, interpret=interpret) for flag in (False, True))
    yield Workload("matmul", k, n, flops, there, (lhs, rhs, sizes), out)
    yield Workload("matmul_transposed", n, k, flops, back, (grad, rhs, sizes), lhs_grad)
    yield Workload("outer", k, n, flops, functools.partial(outer, interpret=interpret), (lhs, grad, sizes), rhs_grad)
