"""The two kinds of ragged product: rows by their group's matrix, and rows by rows within each group."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu
from jaxtyping import Array, Float, Int, PyTree

from moe.ops.precision import wide_type
from moe.ops.triton.access import Index, Ref, Rows, load, load_vector, store
from moe.ops.triton.tiles import Tiles
from moe.ops.varying import shaped_like

# Programs start in bands of this many row tiles, so that those running together share operands in L2.
_BAND = 8

Totals = list[Float[Array, "tile_rows tile_columns"]]


@dataclasses.dataclass(frozen=True)
class Launch:
    name: str
    tiles: Tiles
    interpret: bool

    def __call__(self, kernel: Callable[..., None], programs: int, results: PyTree, *operands: PyTree) -> PyTree:
        options = plgpu.CompilerParams(num_warps=self.tiles.warps, num_stages=self.tiles.stages)
        call = pl.pallas_call(
            kernel, [results], grid=(programs,), compiler_params=options, interpret=self.interpret, name=self.name
        )
        return call(*operands)[0]


def _tile_of(program: Array, row_tiles: int, column_tiles: int) -> tuple[Array, Array]:
    first = lax.div(program, jnp.int32(_BAND * column_tiles)) * _BAND
    within = program - first * column_tiles
    height = jnp.minimum(row_tiles - first, _BAND)
    return first + lax.rem(within, height), lax.div(within, height)


def _dot(left: Array, right: Array, axes: tuple[int, int]) -> Array:
    contraction = (((axes[0],), (axes[1],)), ((), ()))
    return lax.dot_general(left, right, contraction, preferred_element_type=wide_type(left))


def _accumulate(add: Callable[[Array, Totals], Totals], steps: Index, count: int, like: Ref, tiles: Tiles) -> Totals:
    zeros = [jnp.zeros(tiles[:2], wide_type(like)) for _ in range(count)]
    # A weakly typed bound gives invalid Triton IR.
    return lax.fori_loop(jnp.int32(0), jnp.asarray(steps, jnp.int32), add, zeros)


@dataclasses.dataclass(frozen=True)
class RowTile:
    """One program's part of a result that has a row for each row of the groups."""

    tiles: Tiles
    group: Int[Array, ""]
    start: Int[Array, ""]
    end: Int[Array, ""]  # Of the group.
    column_tile: Int[Array, ""]

    @property
    def column(self) -> Int[Array, ""]:
        return self.column_tile * self.tiles.columns

    def _reader(self, rows: Rows) -> Callable[[Index], Array]:
        return rows.reader(self.start, self.end, (self.tiles.rows, self.tiles.depth))

    def multiply(self, rows: Rows, matrices: Sequence[Ref]) -> Totals:
        """Its rows by its group's matrix in each of `matrices`."""
        _, width, depth = self.tiles[:3]
        read = self._reader(rows)

        def add(step: Array, totals: Totals) -> Totals:
            left = read(step * depth)
            rights = [load(matrix, (self.group, step * depth, self.column), (depth, width)) for matrix in matrices]
            return [total + _dot(left, right, (1, 0)) for total, right in zip(totals, rights, strict=True)]

        return _accumulate(add, pl.cdiv(rows.width, depth), len(matrices), rows.matrix, self.tiles)

    def multiply_back(self, rows: Sequence[Rows], matrices: Sequence[Ref]) -> Float[Array, "tile_rows tile_columns"]:
        """The sum over pairs of its rows by the transpose of its group's matrix."""
        _, width, depth = self.tiles[:3]
        readers = list(map(self._reader, rows))

        def add(step: Array, totals: Totals) -> Totals:
            (total,) = totals
            for read, matrix in zip(readers, matrices, strict=True):
                right = load(matrix, (self.group, self.column, step * depth), (width, depth))
                total += _dot(read(step * depth), right, (1, 1))
            return [total]

        return _accumulate(add, pl.cdiv(rows[0].width, depth), 1, rows[0].matrix, self.tiles)[0]

    def load(self, ref: Ref) -> Float[Array, "tile_rows tile_columns"]:
        return load(ref, (self.start, self.column), self.tiles[:2], self.end)

    def store(self, ref: Ref, value: Float[Array, "tile_rows tile_columns"]) -> None:
        store(ref, (self.start, self.column), value, self.end)

    def per_row(self, ref: Ref) -> Float[Array, "tile_rows 1"]:
        return load_vector(ref, (self.start,), self.tiles.rows, self.end)[:, None]

    def per_column(self, ref: Ref) -> Float[Array, "1 tile_columns"]:
        """From its group's row of `ref`."""
        return load_vector(ref, (self.group, self.column), self.tiles.columns, ref.shape[1])[None, :]


def _schedule(group_sizes: Int[Array, " g"], rows: int, tile_rows: int) -> Int[Array, "tiles 3"]:
    """Group, first row and the group's end, per tile. Spare tiles start past their end."""
    ends = jnp.cumsum(group_sizes)
    tiles = -(-group_sizes // tile_rows)
    tile_ends = jnp.cumsum(tiles)
    tile = jnp.arange(pl.cdiv(rows, tile_rows) + group_sizes.size)
    group = jnp.searchsorted(tile_ends[:-1], tile, side="right", method="compare_all")
    start = (ends - group_sizes)[group] + (tile - (tile_ends - tiles)[group]) * tile_rows
    return jnp.stack([group, start, ends[group]], axis=1).astype(jnp.int32)


def over_rows(
    launch: Launch,
    body: Callable[..., None],
    group_sizes: Int[Array, " g"],
    shape: tuple[int, int],
    results: PyTree,
    *operands: PyTree,
) -> PyTree:
    """Runs `body(tile, *operands, results)` on each `RowTile` of `shape`. Dead rows are neither read nor written."""
    rows, columns = shape
    column_tiles = pl.cdiv(columns, launch.tiles.columns)
    schedule = _schedule(group_sizes, rows, launch.tiles.rows)

    def kernel(schedule: Ref, *refs: PyTree) -> None:
        row_tile, column_tile = _tile_of(pl.program_id(0), schedule.shape[0], column_tiles)
        group, start, end = (schedule[row_tile, field] for field in range(3))
        pl.when(start < end)(functools.partial(body, RowTile(launch.tiles, group, start, end, column_tile), *refs))

    return launch(kernel, len(schedule) * column_tiles, results, schedule, *operands)


def outer(launch: Launch, left: Rows, rights: list[Rows], group_sizes: Int[Array, " g"]) -> list[Float[Array, "g k n"]]:
    """`left.T @ right` over each group's rows, for each of `rights`."""
    height, width, depth = launch.tiles[:3]
    grid = pl.cdiv(left.width, height), pl.cdiv(rights[0].width, width)
    per_group = grid[0] * grid[1]

    def kernel(offsets: Ref, left: Rows, rights: list[Rows], results: list[Ref]) -> None:
        group = lax.div(pl.program_id(0), jnp.int32(per_group))
        row_tile, column_tile = _tile_of(pl.program_id(0) - group * per_group, *grid)
        row, column = row_tile * height, column_tile * width
        start, end = offsets[group], offsets[group + 1]

        def add(step: Array, totals: Totals) -> Totals:
            first = start + step * depth
            left_tile = left.reader(first, end, (depth, height))(row)
            right_tiles = [right.reader(first, end, (depth, width))(column) for right in rights]
            return [total + _dot(left_tile, tile, (0, 0)) for total, tile in zip(totals, right_tiles, strict=True)]

        steps = lax.div(end - start + depth - 1, jnp.int32(depth))
        totals = _accumulate(add, steps, len(rights), left.matrix, launch.tiles)
        for result, total in zip(results, totals, strict=True):
            store(result, (group, row, column), total)

    results = [shaped_like(left.matrix, (group_sizes.size, left.width, right.width)) for right in rights]
    offsets = jnp.pad(jnp.cumsum(group_sizes), (1, 0)).astype(jnp.int32)
    return launch(kernel, group_sizes.size * per_group, results, offsets, left, rights)
