"""Ragged products as Pallas Triton kernels, for NVIDIA GPUs from Ampere on."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu
from jaxtyping import Array, Float, Int

from moe.ops.dot.tiles import Tiles, choose_tiles
from moe.ops.varying import shaped_like

# Programs start in bands of this many row tiles, so that those running together share operands in L2.
_BAND = 8


def _tile_of(program: Array, row_tiles: int, column_tiles: int) -> tuple[Array, Array]:
    first = lax.div(program, jnp.int32(_BAND * column_tiles)) * _BAND
    within, height = program - first * column_tiles, jnp.minimum(row_tiles - first, _BAND)
    return first + lax.rem(within, height), lax.div(within, height)


def _window(ref: Any, corner: tuple[Any, ...], shape: tuple[int, int], row_end: Any = None) -> tuple[Any, Any]:
    """A tile of the last two axes, and its mask. Axes that tiles divide get none, which keeps accesses vectorised."""
    (*group, row, column), (height, width), (rows, columns) = corner, shape, ref.shape[-2:]
    mask = None
    if row_end is not None or rows % height:
        mask = (row + jnp.arange(height, dtype=jnp.int32) < (rows if row_end is None else row_end))[:, None]
    if columns % width:
        inside = (column + jnp.arange(width, dtype=jnp.int32) < columns)[None, :]
        mask = inside if mask is None else mask & inside
    window = ref.at[*group, pl.ds(row, height), pl.ds(column, width)]
    return window, None if mask is None else jnp.broadcast_to(mask, shape)


def _load(ref: Any, corner: tuple[Any, ...], shape: tuple[int, int], row_end: Any = None) -> Array:
    window, mask = _window(ref, corner, shape, row_end)
    return plgpu.load(window, mask=mask, other=None if mask is None else 0.0)


def _store(ref: Any, corner: tuple[Any, ...], value: Array, row_end: Any = None) -> None:
    window, mask = _window(ref, corner, (value.shape[0], value.shape[1]), row_end)
    plgpu.store(window, value.astype(ref.dtype), mask=mask)


def _sum_products(operands: Any, steps: Array, axes: tuple[int, int], tiles: Tiles, dtype: Any) -> Array:
    wide = jnp.promote_types(dtype, jnp.float32)

    def step(index: Array, total: Array) -> Array:
        (left, right), contraction = operands(index * tiles.depth), (((axes[0],), (axes[1],)), ((), ()))
        return total + lax.dot_general(left, right, contraction, preferred_element_type=wide)

    # A weakly typed bound gives invalid Triton IR.
    return lax.fori_loop(jnp.int32(0), steps.astype(jnp.int32), step, jnp.zeros((tiles.rows, tiles.columns), wide))


def _matmul_kernel(lhs: Any, rhs: Any, schedule: Any, out: Any, *, tiles: Tiles, transpose_rhs: bool) -> None:
    tile, column_tile = _tile_of(pl.program_id(0), schedule.shape[0], pl.cdiv(out.shape[1], tiles.columns))
    group, start, end = (schedule[tile, field] for field in range(3))
    column, groups = column_tile * tiles.columns, rhs.shape[0]
    matrix = jnp.minimum(group, groups - 1)

    def operands(depth: Array) -> tuple[Array, Array]:
        rows = _load(lhs, (start, depth), (tiles.rows, tiles.depth), end)
        if transpose_rhs:
            return rows, _load(rhs, (matrix, column, depth), (tiles.columns, tiles.depth))
        return rows, _load(rhs, (matrix, depth, column), (tiles.depth, tiles.columns))

    # A tile of dead rows takes no step: it reads nothing and stores zeros.
    steps = (group < groups).astype(jnp.int32) * pl.cdiv(lhs.shape[1], tiles.depth)
    _store(out, (start, column), _sum_products(operands, steps, (1, int(transpose_rhs)), tiles, lhs.dtype), end)


def _outer_kernel(lhs: Any, rhs: Any, offsets: Any, out: Any, *, tiles: Tiles) -> None:
    grid = pl.cdiv(out.shape[1], tiles.rows), pl.cdiv(out.shape[2], tiles.columns)
    group = lax.div(pl.program_id(0), jnp.int32(grid[0] * grid[1]))
    row_tile, column_tile = _tile_of(pl.program_id(0) - group * grid[0] * grid[1], *grid)
    row, column = row_tile * tiles.rows, column_tile * tiles.columns
    start, end = offsets[group], offsets[group + 1]

    def operands(depth: Array) -> tuple[Array, Array]:
        left = _load(lhs, (start + depth, row), (tiles.depth, tiles.rows), end)
        return left, _load(rhs, (start + depth, column), (tiles.depth, tiles.columns), end)

    steps = lax.div(end - start + tiles.depth - 1, jnp.int32(tiles.depth))
    _store(out, (group, row, column), _sum_products(operands, steps, (0, 0), tiles, lhs.dtype))


def _schedule(group_sizes: Int[Array, " g"], rows: int, tile_rows: int) -> Int[Array, "tiles 3"]:
    """Group, first row and the group's end, per tile. The dead rows form one last group; spare tiles are empty."""
    sizes = jnp.append(group_sizes, rows - group_sizes.sum())
    ends, tiles = jnp.cumsum(sizes), -(-sizes // tile_rows)
    tile_ends = jnp.cumsum(tiles)
    tile = jnp.arange(pl.cdiv(rows, tile_rows) + group_sizes.size)
    group = jnp.searchsorted(tile_ends[:-1], tile, side="right", method="compare_all")
    start = (ends - sizes)[group] + (tile - (tile_ends - tiles)[group]) * tile_rows
    return jnp.stack([group, jnp.minimum(start, rows), ends[group]], axis=1).astype(jnp.int32)


def _fit(tiles: Tiles, rows: int, columns: int, depth: int) -> Tiles:
    """Shrinks tiles to a small problem. Tensor cores need at least 16."""
    sizes = [min(tile, max(16, pl.next_power_of_2(n))) for tile, n in zip(tiles, (rows, columns, depth), strict=False)]
    return Tiles(sizes[0], sizes[1], sizes[2], tiles.warps, tiles.stages)


def _launch(kernel: Any, name: str, out: Any, programs: int, tiles: Tiles, interpret: bool) -> Any:
    options = plgpu.CompilerParams(num_warps=tiles.warps, num_stages=tiles.stages)
    kernel = functools.partial(kernel, tiles=tiles)
    return pl.pallas_call(kernel, out, grid=(programs,), compiler_params=options, interpret=interpret, name=name)


def matmul(
    lhs: Float[Array, "m k"],
    rhs: Float[Array, "g _ _"],
    group_sizes: Int[Array, " g"],
    *,
    transpose_rhs: bool,
    interpret: bool = False,
    tiles: Tiles | None = None,
) -> Float[Array, "m n"]:
    (m, k), n = lhs.shape, rhs.shape[1 if transpose_rhs else 2]
    product = "matmul_transposed" if transpose_rhs else "matmul"
    tiles = _fit(tiles or choose_tiles(product, lhs.dtype, k, n), m, n, k)
    schedule = _schedule(group_sizes, m, tiles.rows)
    kernel = functools.partial(_matmul_kernel, transpose_rhs=transpose_rhs)
    programs = len(schedule) * pl.cdiv(n, tiles.columns)
    launch = _launch(kernel, f"ragged_dot_{product}", shaped_like(lhs, (m, n)), programs, tiles, interpret)
    return launch(lhs, rhs, schedule)


def outer(
    lhs: Float[Array, "m k"],
    rhs: Float[Array, "m n"],
    group_sizes: Int[Array, " g"],
    *,
    interpret: bool = False,
    tiles: Tiles | None = None,
) -> Float[Array, "g k n"]:
    (m, k), n, groups = lhs.shape, rhs.shape[1], group_sizes.size
    tiles = _fit(tiles or choose_tiles("outer", lhs.dtype, k, n), k, n, m)
    programs = groups * pl.cdiv(k, tiles.rows) * pl.cdiv(n, tiles.columns)
    launch = _launch(_outer_kernel, "ragged_dot_outer", shaped_like(lhs, (groups, k, n)), programs, tiles, interpret)
    return launch(lhs, rhs, jnp.pad(jnp.cumsum(group_sizes), (1, 0)).astype(jnp.int32))
