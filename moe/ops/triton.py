"""What the Pallas Triton kernels share: masked access to tiles, and the two kinds of ragged product.

`over_rows` multiplies rows by their group's matrix, and `outer` rows by rows within each group.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu
from jaxtyping import Array, Bool, Float, Int, PyTree

from moe.ops.precision import wide_type
from moe.ops.tiling import Index, Tiles, in_bands, loop, row_tiles
from moe.ops.varying import shaped_like

Ref = Array | jax.Ref  # The same trees hold arrays outside a kernel, and references inside.
Shape = tuple[int, int]


def _span(start: Index, size: int) -> Int[Array, " size"]:
    return start + jnp.arange(size, dtype=jnp.int32)


def _read(ref: Ref, index: tuple, mask: Bool[Array, "..."] | None) -> Array:
    return plgpu.load(ref.at[index], mask=mask, other=None if mask is None else 0)  # type: ignore[arg-type]


def _mask(ref: Ref, row: Index, column: Index, shape: Shape, row_end: Index | None) -> Bool[Array, "h w"] | None:
    """Returns which of a tile lies inside. Axes that tiles divide get no mask, which keeps accesses vectorised."""
    height, width = shape
    rows, columns = ref.shape[-2:]
    mask = None
    if row_end is not None or rows % height:
        mask = (_span(row, height) < (rows if row_end is None else row_end))[:, None]
    if columns % width:
        inside = (_span(column, width) < columns)[None, :]
        mask = inside if mask is None else mask & inside
    return None if mask is None else jnp.broadcast_to(mask, shape)


def load(ref: Ref, corner: tuple[Index, ...], shape: Shape, row_end: Index | None = None) -> Float[Array, "h w"]:
    """Returns a tile of the last two axes, with zeros outside."""
    *group, row, column = corner
    window = *group, pl.ds(row, shape[0]), pl.ds(column, shape[1])
    return _read(ref, window, _mask(ref, row, column, shape, row_end))


def store(ref: Ref, corner: tuple[Index, ...], value: Float[Array, "h w"], row_end: Index | None = None) -> None:
    *group, row, column = corner
    height, width = value.shape
    window = ref.at[*group, pl.ds(row, height), pl.ds(column, width)]
    mask = _mask(ref, row, column, (height, width), row_end)
    plgpu.store(window, value.astype(ref.dtype), mask=mask)  # type: ignore[arg-type]


def load_vector(ref: Ref, corner: tuple[Index, ...], size: int, end: Index) -> Array:
    """Returns a run of the last axis, with zeros from `end` on."""
    *group, start = corner
    return _read(ref, (*group, pl.ds(start, size)), _span(start, size) < end)


class Rows(NamedTuple):
    """`matrix[order]`, gathered as it is read."""

    matrix: Float[Array, "tokens width"]
    order: Int[Array, " rows"] | None = None  # None: the rows are in order already.

    @property
    def length(self) -> int:
        return (self.matrix if self.order is None else self.order).shape[0]

    @property
    def width(self) -> int:
        return self.matrix.shape[1]

    def tokens(self, start: Index, end: Index, height: int) -> Int[Array, " height"] | None:
        """Returns the indices that `read` gathers for these rows."""
        return None if self.order is None else load_vector(self.order, (start,), height, end)

    def read(
        self, tokens: Int[Array, " h"] | None, corner: tuple[Index, Index], shape: Shape, end: Index
    ) -> Float[Array, "h w"]:
        if tokens is None:
            return load(self.matrix, corner, shape, end)
        window = tokens[:, None], _span(corner[1], shape[1])[None, :]
        return _read(self.matrix, window, _mask(self.matrix, *corner, shape, end))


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


def _dot(left: Array, right: Array, axes: tuple[int, int]) -> Array:
    contraction = (((axes[0],), (axes[1],)), ((), ()))
    return lax.dot_general(left, right, contraction, preferred_element_type=wide_type(left))


def _zeros(count: int, like: Ref, tiles: Tiles) -> Totals:
    return [jnp.zeros(tiles[:2], wide_type(like)) for _ in range(count)]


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
        """Returns a function from a column to the tile there. The tokens are read once, for all columns."""
        shape = self.tiles.rows, self.tiles.depth
        tokens = rows.tokens(self.start, self.end, self.tiles.rows)
        return lambda column: rows.read(tokens, (self.start, column), shape, self.end)

    def multiply(self, rows: Rows, matrices: Sequence[Ref]) -> Totals:
        """Returns the tile's rows times its group's matrix, for each of `matrices`."""
        _, width, depth = self.tiles[:3]
        read = self._reader(rows)

        def add(step: Array, totals: Totals) -> Totals:
            left = read(step * depth)
            rights = [load(matrix, (self.group, step * depth, self.column), (depth, width)) for matrix in matrices]
            return [total + _dot(left, right, (1, 0)) for total, right in zip(totals, rights, strict=True)]

        return loop(pl.cdiv(rows.width, depth), add, _zeros(len(matrices), rows.matrix, self.tiles))

    def multiply_back(self, rows: Sequence[Rows], matrices: Sequence[Ref]) -> Float[Array, "tile_rows tile_columns"]:
        """Returns the sum over the pairs of `rows` and `matrices` of the rows times their group's transposed matrix."""
        _, width, depth = self.tiles[:3]
        readers = list(map(self._reader, rows))

        def add(step: Array, totals: Totals) -> Totals:
            (total,) = totals
            for read, matrix in zip(readers, matrices, strict=True):
                right = load(matrix, (self.group, self.column, step * depth), (width, depth))
                total += _dot(read(step * depth), right, (1, 1))
            return [total]

        return loop(pl.cdiv(rows[0].width, depth), add, _zeros(1, rows[0].matrix, self.tiles))[0]

    def load(self, ref: Ref) -> Float[Array, "tile_rows tile_columns"]:
        return load(ref, (self.start, self.column), self.tiles[:2], self.end)

    def store(self, ref: Ref, value: Float[Array, "tile_rows tile_columns"]) -> None:
        store(ref, (self.start, self.column), value, self.end)

    def per_row(self, ref: Ref) -> Float[Array, "tile_rows 1"]:
        return load_vector(ref, (self.start,), self.tiles.rows, self.end)[:, None]

    def per_column(self, ref: Ref) -> Float[Array, "1 tile_columns"]:
        """Returns the tile's columns of its group's row in `ref`."""
        return load_vector(ref, (self.group, self.column), self.tiles.columns, ref.shape[1])[None, :]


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
    schedule = jnp.stack(row_tiles(group_sizes, rows, launch.tiles.rows), axis=1)

    def kernel(schedule: Ref, *refs: PyTree) -> None:
        row_tile, column_tile = in_bands(pl.program_id(0), schedule.shape[0], column_tiles)
        group, start, end = (schedule[row_tile, field] for field in range(3))
        pl.when(start < end)(functools.partial(body, RowTile(launch.tiles, group, start, end, column_tile), *refs))

    return launch(kernel, len(schedule) * column_tiles, results, schedule, *operands)


def outer(launch: Launch, left: Rows, rights: list[Rows], group_sizes: Int[Array, " g"]) -> list[Float[Array, "g k n"]]:
    """Returns `left.T @ right` over each group's rows, for each of `rights`."""
    height, width, depth = launch.tiles[:3]
    grid = pl.cdiv(left.width, height), pl.cdiv(rights[0].width, width)
    per_group = grid[0] * grid[1]

    def kernel(offsets: Ref, left: Rows, rights: list[Rows], results: list[Ref]) -> None:
        group = lax.div(pl.program_id(0), jnp.int32(per_group))
        row_tile, column_tile = in_bands(pl.program_id(0) - group * per_group, *grid)
        row, column = row_tile * height, column_tile * width
        start, end = offsets[group], offsets[group + 1]

        def tokens_from(first: Array) -> list[Array | None]:
            return [rows.tokens(first, end, depth) for rows in (left, *rights)]

        def add(step: Array, carry: tuple[Totals, list[Array | None]]) -> tuple[Totals, list[Array | None]]:
            totals, (left_tokens, *right_tokens) = carry
            first = start + step * depth
            left_tile = left.read(left_tokens, (first, row), (depth, height), end)
            pairs = zip(rights, right_tokens, strict=True)
            right_tiles = [right.read(tokens, (first, column), (depth, width), end) for right, tokens in pairs]
            totals = [total + _dot(left_tile, tile, (0, 0)) for total, tile in zip(totals, right_tiles, strict=True)]
            # A step ahead: Triton would spend one of its stages on tokens that are read in the step that uses them.
            return totals, tokens_from(first + depth)

        steps = lax.div(end - start + depth - 1, jnp.int32(depth))
        totals, _ = loop(steps, add, (_zeros(len(rights), left.matrix, launch.tiles), tokens_from(start)))
        for result, total in zip(results, totals, strict=True):
            store(result, (group, row, column), total)

    results = [shaped_like(left.matrix, (group_sizes.size, left.width, right.width)) for right in rights]
    offsets = jnp.pad(jnp.cumsum(group_sizes), (1, 0)).astype(jnp.int32)
    return launch(kernel, group_sizes.size * per_group, results, offsets, left, rights)
