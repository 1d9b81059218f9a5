"""The layout of the Hopper kernels' rows: each group is padded to whole tiles, so that no copy is ragged."""

import dataclasses
from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from moe.ops.dispatch import Permutation, take
from moe.ops.tiling import most_tiles, row_tiles

TILE = 128  # The rows of a tile. Widths are padded to a multiple of it too.


def widened(x: Shaped[Array, "n ..."]) -> Shaped[Array, "n ..."]:
    """Pads `x` with zeros up to whole tiles, along every axis but the first."""
    return jnp.pad(x, [(0, 0), *((0, -size % TILE) for size in x.shape[1:])])


def narrowed(x: Array, shape: tuple[int, ...]) -> Array:
    return x[tuple(map(slice, shape))]


def padded_shape(shape: tuple[int, int], groups: int) -> tuple[int, int]:
    rows, width = shape
    return most_tiles(rows, groups, TILE) * TILE, width + -width % TILE


class Layout(NamedTuple):
    """Where the groups' rows lie once padded. Tiles past the last group's are neither read nor written."""

    group_sizes: Int[Array, " g"]
    group_of_tile: Int[Array, " tiles"]
    source_row: Int[Array, " padded_rows"]  # -1 at padding.

    @classmethod
    def of(cls, group_sizes: Int[Array, " g"], rows: int) -> Self:
        tiles = row_tiles(group_sizes, rows, TILE)
        row = tiles.start[:, None] + jnp.arange(TILE, dtype=jnp.int32)
        return cls(group_sizes.astype(jnp.int32), tiles.group, jnp.where(row < tiles.end[:, None], row, -1).ravel())

    @property
    def padded_sizes(self) -> Int[Array, " g"]:
        return self.group_sizes + -self.group_sizes % TILE

    def spread(self, per_row: Shaped[Array, " rows"], fill: int) -> Shaped[Array, " padded_rows"]:
        return jnp.where(self.source_row >= 0, take(per_row, self.source_row), fill)

    def padded_row(self, row: Int[Array, "..."]) -> Int[Array, "..."]:
        padding = self.padded_sizes - self.group_sizes
        group = jnp.searchsorted(jnp.cumsum(self.group_sizes)[:-1], row, side="right", method="scan_unrolled")
        return row + (jnp.cumsum(padding) - padding)[group]

    def padded(self, plan: Permutation) -> Permutation:
        """Returns `plan` for padded rows. Padding belongs to token -1, which gathers zeros and adds to nothing."""
        return dataclasses.replace(
            plan,
            group_sizes=self.padded_sizes,
            slot_of_row=self.spread(plan.slot_of_row.astype(jnp.int32), -1),
            row_of_slot=self.padded_row(plan.row_of_slot),
        )
