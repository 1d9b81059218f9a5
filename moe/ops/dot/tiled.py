"""Ragged products as a loop over tiles of rows, in plain JAX. The trip count follows the live rows."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from moe.ops.precision import wide_dot, wide_type
from moe.ops.varying import zeros_like

Carry = TypeVar("Carry")


class Tile(NamedTuple):
    """A window of rows. `live` marks those that this visit owns; the others are another tile's, or dead."""

    group: Int[Array, ""]
    first_row: Int[Array, ""]
    live: Bool[Array, "tile 1"]

    def peek(self, x: Shaped[Array, "m ..."]) -> Shaped[Array, "tile ..."]:
        return lax.dynamic_slice_in_dim(x, self.first_row, len(self.live))

    def read(self, x: Float[Array, "m n"]) -> Float[Array, "tile n"]:
        """Returns the window with zeros in the rows that are not live, since zero times a NaN is a NaN."""
        return jnp.where(self.live, self.peek(x), 0)

    def write(self, x: Float[Array, "m n"], rows: Float[Array, "tile n"]) -> Float[Array, "m n"]:
        rows = jnp.where(self.live, rows.astype(x.dtype), self.peek(x))
        return lax.dynamic_update_slice_in_dim(x, rows, self.first_row, 0)

    def add_outer(self, totals: Float[Array, "g k n"], lhs: Array, rhs: Array) -> Float[Array, "g k n"]:
        total = totals[self.group] + wide_dot("mk,mn->kn", lhs, rhs)
        return lax.dynamic_update_index_in_dim(totals, total, self.group, 0)


def _heights(rows: int, groups: int) -> tuple[int, ...]:
    """Returns the tiles' heights. Tall ones copy the weights less often, and short ones waste less at a group's end.

    Mean group sizes tend to be powers of two, so a height just above one serves most groups with a single tile.
    """
    for least_mean, heights in ((768, (512, 128)), (192, (288, 96)), (96, (144, 48)), (40, (64,))):
        if rows >= max(least_mean * groups, heights[0]):
            return heights
    return (min(rows, 32),)


def _for_each_tile(
    visit: Callable[[Carry, Tile], Carry], carry: Carry, group_sizes: Int[Array, " g"], rows: int
) -> Carry:
    """Folds `visit` over tiles that between them own each live row once."""
    ends = jnp.cumsum(group_sizes)
    starts, heights = ends - group_sizes, _heights(rows, group_sizes.size)
    for height in heights:
        # Each tile has a fixed cost, so a tall one is cheaper than three short ones.
        left_for_later = 0 if height == heights[-1] else 2 * heights[-1]
        counts = -((left_for_later - (ends - starts)) // height)
        carry = _sweep(visit, carry, starts, ends, counts, height, rows)
        starts = jnp.minimum(starts + counts * height, ends)
    return carry


def _sweep(
    visit: Callable[[Carry, Tile], Carry],
    carry: Carry,
    starts: Array,
    ends: Array,
    counts: Array,
    height: int,
    rows: int,
) -> Carry:
    last = jnp.cumsum(counts)
    origins = starts - (last - counts) * height

    def step(index: Array, carry: Carry) -> Carry:
        group = jnp.sum(last <= index)
        start = origins[group] + index * height
        first_row = jnp.minimum(start, rows - height)
        row = first_row + jnp.arange(height)[:, None]
        return visit(carry, Tile(group, first_row, (start <= row) & (row < ends[group])))

    return lax.fori_loop(jnp.zeros_like(last[-1]), last[-1], step, carry)


def matmul(
    lhs: Float[Array, "m k"], rhs: Float[Array, "g _ _"], group_sizes: Int[Array, " g"], *, transpose_rhs: bool
) -> Float[Array, "m n"]:
    def visit(out: Array, tile: Tile) -> Array:
        return tile.write(out, wide_dot("mk,nk->mn" if transpose_rhs else "mk,kn->mn", tile.peek(lhs), rhs[tile.group]))

    out = zeros_like(lhs, (len(lhs), rhs.shape[1 if transpose_rhs else 2]))
    return _for_each_tile(visit, out, group_sizes, len(lhs))


def outer(lhs: Float[Array, "m k"], rhs: Float[Array, "m n"], group_sizes: Int[Array, " g"]) -> Float[Array, "g k n"]:
    def visit(out: Array, tile: Tile) -> Array:
        return tile.add_outer(out, tile.read(lhs), tile.read(rhs))

    out = zeros_like(lhs, (group_sizes.size, lhs.shape[1], rhs.shape[1]), wide_type(lhs))
    return _for_each_tile(visit, out, group_sizes, len(lhs)).astype(lhs.dtype)
