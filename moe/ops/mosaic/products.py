"""The two kinds of ragged product: rows by their group's matrix, and rows by rows within each group."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Ref, lax
from jaxtyping import Array, Float, Int, PyTree

from moe.errors import UsageError
from moe.ops.mosaic import pipeline
from moe.ops.mosaic.gather import MOST_ELEMENTS, Gathered
from moe.ops.mosaic.layout import TILE, Layout, widened
from moe.ops.mosaic.pipeline import DEPTH, Block, Operand, Product, Shapes, Term, Tile
from moe.ops.tiling import Index, in_bands

# With fewer terms than this, or with row sums to make, a tile takes so long to finish that consumers take turns.
_LONG_SUM = 1024


def _static() -> int:
    return dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _OverRows:
    group_of_tile: Int[Array, " tiles"]
    tiles_down: Int[Array, " 1"]
    tiles_across: int = _static()
    columns: int = _static()
    steps: int = _static()

    def count(self) -> Index:
        return self.tiles_down[0] * self.tiles_across

    def tile(self, index: Int[Array, ""]) -> Tile:
        down, across = in_bands(index, self.tiles_down[0], self.tiles_across)
        return Tile(self.group_of_tile[down], down * TILE, across * self.columns, 0, self.steps)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _OverGroups:
    firsts: Int[Array, " g"]
    steps: Int[Array, " g"]
    tiles_down: int = _static()
    tiles_across: int = _static()
    columns: int = _static()

    def count(self) -> Index:
        return self.steps.shape[0] * self.tiles_down * self.tiles_across

    def tile(self, index: Int[Array, ""]) -> Tile:
        per_group = jnp.int32(self.tiles_down * self.tiles_across)
        group = lax.div(index, per_group)
        down, across = in_bands(lax.rem(index, per_group), self.tiles_down, self.tiles_across)
        return Tile(group, down * TILE, across * self.columns, self.firsts[group], self.steps[group])


def _store_totals(block: Block, _: None, results: list[Ref]) -> None:
    for ref, total in zip(results, block.totals, strict=True):
        block.store(ref, total)


def _columns(rights: Sequence[Operand], width: int, take_turns: bool) -> int:
    is_wide = len(rights) == 1 and width % (2 * TILE) == 0 and not take_turns
    return 2 * TILE if is_wide else TILE


def gathered(matrix: Float[Array, "tokens d"], order: Int[Array, " padded_rows"]) -> Gathered:
    matrix = widened(matrix)
    if matrix.size > MOST_ELEMENTS:
        raise UsageError(f"implementation='mosaic' takes at most {MOST_ELEMENTS:,} elements, got {list(matrix.shape)}.")
    return Gathered(matrix, order)


@dataclasses.dataclass(frozen=True)
class Products:
    """Each method is one launch over rows in this layout. All widths are multiples of a tile's."""

    layout: Layout
    interpret: bool

    def over_rows(
        self,
        name: str,
        terms: list[Term],
        finish: Callable[..., None] = _store_totals,
        *options: object,
        extras: PyTree = None,
        results: int = 1,
        row_sums: bool = False,
        transposed: bool = False,
    ) -> list[Array]:
        """Multiplies each row by its group's matrices, which may be `transposed`. `finish` is a `Product`'s.

        It gets as many `results` with all padded rows, and then with `row_sums` an array for those.
        """
        left, rights = terms[0]
        (padded_rows, depth), width = left.shape, rights[0].shape[1 if transposed else 2]
        columns = _columns(rights, width, take_turns=row_sums or depth * len(terms) < _LONG_SUM)
        tiles_down = self.layout.padded_sizes.sum(keepdims=True, dtype=jnp.int32) // TILE
        schedule = _OverRows(self.layout.group_of_tile, tiles_down, width // columns, columns, depth // DEPTH)
        shapes: Shapes = (((padded_rows, width), left.dtype),) * results
        if row_sums:
            shapes += (((width // pipeline.BLOCK, padded_rows), jnp.dtype(jnp.float32)),)
        product = Product(name, columns, False, transposed, finish, options)
        return pipeline.run(product, schedule, terms, extras, shapes, self.interpret)

    def outer(self, name: str, left: Operand, rights: Sequence[Operand]) -> list[Float[Array, "g k n"]]:
        """Returns `left.T @ right` over each group's rows, for each right. Padding must be finite, and zero in one."""
        sizes, padded_sizes = self.layout.group_sizes, self.layout.padded_sizes
        height, width = left.shape[1], rights[0].shape[1]
        columns = _columns(rights, width, take_turns=left.shape[0] < _LONG_SUM * sizes.size)
        firsts = jnp.cumsum(padded_sizes, dtype=jnp.int32) - padded_sizes
        schedule = _OverGroups(firsts, -(-sizes // DEPTH), height // TILE, width // columns, columns)
        shapes = (((sizes.size, height, width), left.dtype),) * len(rights)
        product = Product(name, columns, True, False, _store_totals)
        return pipeline.run(product, schedule, [Term(left, list(rights))], None, shapes, self.interpret)
