"""`position` and `paced` for groups that span devices. They decide from histograms, so that only counts cross devices.

The rules' usual forms sort a group's assignments, which every device would have to do for all of them. These forms
keep the same ones, and take the routing as it lies: [batch, seq, choice].
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, Shaped

from moe import sharding
from moe.routing import paced as pacing
from moe.routing.paced import LEVELS, RESERVE, STRETCHES, Tally
from moe.routing.types import Routing, RoutingContext


def spans_devices(context: RoutingContext) -> bool:
    return len(context.mask) // sharding.shard_count("batch") % context.sequences_per_group != 0


def position(routing: Routing, context: RoutingContext) -> Routing:
    """Tokens claim slots in order, as under `drop.position`."""
    pools, wanted = (_by_group(x, context) for x in (routing.experts // context.capacity_pool, routing.kept))
    slots = jnp.broadcast_to(context.slots, (len(pools), context.pools))
    return routing.replace(kept=_first_come(pools, wanted, slots).reshape(routing.kept.shape))


def paced(routing: Routing, context: RoutingContext, *, reserve: float = RESERVE) -> Routing:
    """Keeps what clears the bar of `paced.paced`, while slots last."""
    counts = _by_group(context.mask | context._count_padding, context)
    if context._count_padding:
        _, sequences, seq = counts.shape
        places = jnp.broadcast_to(jnp.arange(seq) * sequences + jnp.arange(sequences)[:, None], counts.shape)
    else:
        by_position = counts.sum(1, keepdims=True)
        places = by_position.cumsum(2) - by_position + _earlier_sequences(counts)
    per_slot = routing.experts // context.capacity_pool, pacing.level(routing.weights), routing.kept
    pools, levels, wanted = (_by_group(x, context) for x in per_slot)
    slots = jnp.broadcast_to(context.slots, (len(counts), context.pools))
    pace = jax.vmap(functools.partial(_pace, context=context, reserve=reserve))
    worthy = pace(pools, levels, wanted, places, counts.sum((1, 2)), slots)
    return position(routing.replace(kept=worthy.reshape(routing.kept.shape)), context)


def _by_group(x: Shaped[Array, "batch ..."], context: RoutingContext) -> Shaped[Array, "groups sequences ..."]:
    return x.reshape(-1, context.sequences_per_group, *x.shape[1:])


def _earlier_sequences(counts: Shaped[Array, "groups sequences n"]) -> Int[Array, "groups sequences n"]:
    """Summed over the sequences of the group that come before. JAX 0.11 makes a loop of that along a split axis."""
    counts = sharding.replicate(counts)
    return sharding.replicate(counts.cumsum(1) - counts)


def _first_come(
    pools: Int[Array, "groups sequences seq k"],
    wanted: Bool[Array, "groups sequences seq k"],
    slots: Int[Array, "groups pools"],
) -> Bool[Array, "groups sequences seq k"]:
    """Finds the position at which each pool fills. Only there does the order of sequences and choices matter."""
    asks = wanted[..., None] & (pools[..., None] == jnp.arange(slots.shape[1]))  # Fused into each sum over it.
    by_position = asks.sum((1, 3))
    fits = by_position.cumsum(1) <= slots[:, None]
    left = slots - (fits * by_position).sum(1)
    past_full = jnp.arange(pools.shape[2])[:, None, None] - fits.sum(1)[:, None, None, None]

    contested = (asks & (past_full == 0)).sum(2)
    rank = _earlier_sequences(contested.sum(2))[:, :, None] + contested.cumsum(2)
    is_in_time = (rank <= left[:, None, None])[:, :, None]
    return (asks & ((past_full < 0) | ((past_full == 0) & is_in_time))).any(-1)


def _pace(
    pools: Int[Array, "sequences seq k"],
    levels: Int[Array, "sequences seq k"],
    wanted: Bool[Array, "sequences seq k"],
    places: Int[Array, "sequences seq"],
    tokens: Int[Array, ""],
    slots: Int[Array, " pools"],
    context: RoutingContext,
    reserve: float,
) -> Bool[Array, "sequences seq k"]:
    """The assignments of one group that clear the bar, which depends only on their stretch, pool and level."""
    length = pacing.stretch_length(tokens)
    cells = ((places // length)[..., None] * context.pools + pools) * LEVELS + levels
    table = jnp.zeros(STRETCHES * context.pools * LEVELS, jnp.int32).at[cells].add(wanted.astype(jnp.int32))
    table = table.reshape(STRETCHES, context.pools, LEVELS)

    bar = pacing.Bar(context, wanted.shape[-1], reserve)
    every_cell = jnp.arange(context.pools)[:, None], jnp.arange(LEVELS)
    before = Tally(table.sum(2), table.sum(1)).before_each()
    needed = jax.vmap(functools.partial(bar.slots_needed, *every_cell, tokens=tokens))(
        before, jnp.arange(STRETCHES) * length
    )

    def serve(left: Int[Array, " pools"], stretch: tuple[Array, Array]) -> tuple[Array, Array]:
        counts, needed = stretch
        return left - jnp.where(left[:, None] >= needed, counts, 0).sum(1, dtype=left.dtype), left

    _, left = lax.scan(serve, slots, (table, needed), unroll=True)  # One kernel a stretch, where a loop has three.
    return wanted & (left[..., None] >= needed).ravel()[cells]
