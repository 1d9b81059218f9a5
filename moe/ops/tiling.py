"""Which tile of a ragged product each program of a GPU kernel computes."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

# Tiles start in bands of this many rows of tiles, so that those running together share operands in L2.
_BAND = 8

Index = Int[Array, ""] | int
Carry = TypeVar("Carry")


class Tiles(NamedTuple):
    """One Triton program computes `rows x columns` of the output, summing `depth` terms at a time."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def fit(self, rows: int, columns: int, depth: int) -> "Tiles":
        """Returns the tiles shrunk to a small problem. Tensor cores need at least 16."""

        def shrunk(tile: int, size: int) -> int:
            return min(tile, max(16, 1 << (size - 1).bit_length()))

        return self._replace(
            rows=shrunk(self.rows, rows), columns=shrunk(self.columns, columns), depth=shrunk(self.depth, depth)
        )


class RowTiles(NamedTuple):
    """Each group's rows, cut into tiles. There are enough for any sizes, and the spare ones start past their end."""

    group: Int[Array, " tiles"]
    start: Int[Array, " tiles"]
    end: Int[Array, " tiles"]  # Of the group.


def most_tiles(rows: int, groups: int, height: int) -> int:
    """Returns the most tiles that `rows` can need: each group that has a row can leave a tile nearly empty."""
    return (rows + min(rows, groups) * (height - 1)) // height


def row_tiles(group_sizes: Int[Array, " g"], rows: int, height: int) -> RowTiles:
    ends = jnp.cumsum(group_sizes)
    tiles = -(-group_sizes // height)
    tile_ends = jnp.cumsum(tiles)
    tile = jnp.arange(most_tiles(rows, group_sizes.size, height))
    group = jnp.searchsorted(tile_ends[:-1], tile, side="right", method="compare_all")
    start = (ends - group_sizes)[group] + (tile - (tile_ends - tiles)[group]) * height
    return RowTiles(*(x.astype(jnp.int32) for x in (group, start, ends[group])))


def in_bands(index: Int[Array, ""], rows: Index, columns: int) -> tuple[Int[Array, ""], Int[Array, ""]]:
    """Returns the row and column of the `index`-th tile in a grid of them."""
    first = lax.div(index, jnp.int32(_BAND * columns)) * _BAND
    within = index - first * columns
    height = jnp.minimum(rows - first, _BAND)
    return first + lax.rem(within, height), lax.div(within, height)


def loop(steps: Index, body: Callable[[Int[Array, ""], Carry], Carry], carry: Carry) -> Carry:
    """Runs a `fori_loop` that counts in int32. A weakly typed bound gives invalid Triton IR."""
    return lax.fori_loop(jnp.int32(0), jnp.asarray(steps, jnp.int32), body, carry)
