"""Token order in groups that span devices. It is decided from histograms, so that only counts cross devices.

The usual form sorts a group's assignments, which every device would have to do for all of them.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped

from moe import sharding
from moe.routing.capacity import first_come
from moe.routing.types import RoutingContext


def spans_devices(context: RoutingContext) -> bool:
    return len(context.mask) // sharding.shard_count("batch") % context.sequences_per_group != 0


def by_sequence(
    x: Shaped[Array, "groups tokens ..."], context: RoutingContext
) -> Shaped[Array, "groups sequences ..."]:
    """Undoes the interleaving of a group's sequences. XLA cancels the two, so nothing leaves its device."""
    return x.reshape(len(x), -1, context.sequences_per_group, *x.shape[2:]).swapaxes(1, 2)


def interleaved(x: Shaped[Array, "groups sequences seq ..."]) -> Shaped[Array, "groups tokens ..."]:
    return x.swapaxes(1, 2).reshape(len(x), -1, *x.shape[3:])


def in_token_order(
    experts: Int[Array, "groups tokens k"], wanted: Bool[Array, "groups tokens k"], context: RoutingContext
) -> Bool[Array, "groups tokens k"]:
    """Returns the wanted assignments that find a slot, if tokens are served in order."""
    if not spans_devices(context) or wanted.size != context.mask.size * wanted.shape[-1]:
        return first_come(experts, wanted, context)
    pools, wanted = by_sequence(experts, context) // context.capacity_pool, by_sequence(wanted, context)
    return interleaved(_first_come(pools, wanted, jnp.broadcast_to(context.slots, (len(pools), context.pools))))


def earlier_sequences(counts: Shaped[Array, "groups sequences n"]) -> Int[Array, "groups sequences n"]:
    """Sums `counts` over each group's earlier sequences. Along a split axis, JAX 0.11 would make a loop of that."""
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
    rank = earlier_sequences(contested.sum(2))[:, :, None] + contested.cumsum(2)
    is_in_time = (rank <= left[:, None, None])[:, :, None]
    return (asks & ((past_full < 0) | ((past_full == 0) & is_in_time))).any(-1)
