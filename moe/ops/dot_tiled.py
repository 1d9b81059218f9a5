"""Ragged products as a loop over tiles of rows, in plain JAX. The trip count follows the live rows."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe.ops.varying import zeros_like

Visit = Callable[[Array, Int[Array, ""], Int[Array, ""], Bool[Array, "tile 1"]], Array]


def _tile_rows(rows: int, groups: int) -> int:
    mean = rows / groups
    return min(rows, 256 if mean >= 768 else 128 if mean >= 128 else 64 if mean >= 32 else 32)


def _for_each_tile(visit: Visit, carry: Array, group_sizes: Int[Array, " g"], rows: int) -> Array:
    """Calls `visit(carry, group, first_row, live)`, where `live` marks the rows that this visit owns."""
    tile = _tile_rows(rows, group_sizes.shape[0])
    ends = jnp.cumsum(group_sizes)
    tiles = -(-group_sizes // tile)
    tile_ends = jnp.cumsum(tiles)
    origins = ends - group_sizes - (tile_ends - tiles) * tile

    def step(index: Array, carry: Array) -> Array:
        group = jnp.sum(tile_ends <= index)
        start = origins[group] + index * tile
        first_row = jnp.minimum(start, rows - tile)
        row = first_row + jnp.arange(tile)[:, None]
        return visit(carry, group, first_row, (start <= row) & (row < ends[group]))

    return lax.fori_loop(jnp.zeros_like(tile_ends[-1]), tile_ends[-1], step, carry)


def matmul(
    lhs: Float[Array, "m k"], rhs: Float[Array, "g _ _"], group_sizes: Int[Array, " g"], *, transpose_rhs: bool
) -> Float[Array, "m n"]:
    wide = jnp.promote_types(lhs.dtype, jnp.float32)

    def visit(out: Array, group: Array, first_row: Array, live: Array) -> Array:
        rows, old = (lax.dynamic_slice_in_dim(x, first_row, len(live)) for x in (lhs, out))
        new = jnp.einsum("mk,nk->mn" if transpose_rhs else "mk,kn->mn", rows, rhs[group], preferred_element_type=wide)
        return lax.dynamic_update_slice_in_dim(out, jnp.where(live, new.astype(out.dtype), old), first_row, 0)

    out = zeros_like(lhs, (lhs.shape[0], rhs.shape[1 if transpose_rhs else 2]))
    return _for_each_tile(visit, out, group_sizes, lhs.shape[0])


def outer(lhs: Float[Array, "m k"], rhs: Float[Array, "m n"], group_sizes: Int[Array, " g"]) -> Float[Array, "g k n"]:
    wide = jnp.promote_types(lhs.dtype, jnp.float32)

    def visit(out: Array, group: Array, first_row: Array, live: Array) -> Array:
        # Both sides are masked, since zero times a NaN is a NaN.
        left, right = (jnp.where(live, lax.dynamic_slice_in_dim(x, first_row, len(live)), 0) for x in (lhs, rhs))
        total = out[group] + jnp.einsum("mk,mn->kn", left, right, preferred_element_type=wide)
        return lax.dynamic_update_index_in_dim(out, total, group, 0)

    out = zeros_like(lhs, (group_sizes.shape[0], lhs.shape[1], rhs.shape[1]), wide)
    return _for_each_tile(visit, out, group_sizes, lhs.shape[0]).astype(lhs.dtype)
