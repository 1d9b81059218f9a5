"""Ragged products as a loop over tiles of rows: plain JAX, and correct on any platform."""

from jaxtyping import Array, Float, Int

from moe.ops.dot.tile_loop import Tile, for_each_tile
from moe.ops.precision import wide_dot, wide_type
from moe.ops.varying import zeros_like


def matmul(
    lhs: Float[Array, "m k"], rhs: Float[Array, "g _ _"], group_sizes: Int[Array, " g"], *, transpose_rhs: bool
) -> Float[Array, "m n"]:
    def visit(out: Array, tile: Tile) -> Array:
        return tile.write(out, wide_dot("mk,nk->mn" if transpose_rhs else "mk,kn->mn", tile.peek(lhs), rhs[tile.group]))

    out = zeros_like(lhs, (len(lhs), rhs.shape[1 if transpose_rhs else 2]))
    return for_each_tile(visit, out, group_sizes, len(lhs))


def outer(lhs: Float[Array, "m k"], rhs: Float[Array, "m n"], group_sizes: Int[Array, " g"]) -> Float[Array, "g k n"]:
    def visit(out: Array, tile: Tile) -> Array:
        return tile.add_outer(out, tile.read(lhs), tile.read(rhs))

    out = zeros_like(lhs, (group_sizes.size, lhs.shape[1], rhs.shape[1]), wide_type(lhs))
    return for_each_tile(visit, out, group_sizes, len(lhs)).astype(lhs.dtype)
