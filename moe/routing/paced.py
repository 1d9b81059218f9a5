"""The causal drop rule that saves an expert's slots for the higher gates still to come.

A group is cut into `STRETCHES` equal stretches. Within one, every decision rests on the tally of those before it, so a
loop takes a step per stretch, however many tokens there are.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from moe.errors import check_non_negative
from moe.routing.capacity import count_each, first_come
from moe.routing.types import Routing, RoutingContext

STRETCHES = 32
# For each higher gate that an expert expects, it holds back a slot and this much more.
# The loss is flat from 0.25 to 0.5.
RESERVE = 0.35
PRIOR = 16  # An expert's rate of requests is estimated as if it had begun with so many, at the even rate.

# Gates are compared by level, of which each doubling from 2**-12 to 2**4 has 32. Integers add up alike on every mesh.
LEVELS = 512
_BITS_DROPPED = 18
_LOWEST = (127 - 12) << (23 - _BITS_DROPPED)


class Tally(NamedTuple):
    """Of a run of tokens in one group."""

    requests: Int[Array, "*runs pools"]
    gates: Int[Array, "*runs levels"]  # How many requests had a gate of each level.

    def before_each(self) -> "Tally":
        """For each run, the sum of those before it."""
        return jax.tree.map(lambda own: own.cumsum(0) - own, self)


def level(gates: Float[Array, "..."]) -> Int[Array, "..."]:
    bits = lax.bitcast_convert_type(jnp.abs(lax.stop_gradient(gates)).astype(jnp.float32), jnp.int32)
    return jnp.clip((bits >> _BITS_DROPPED) - _LOWEST, 0, LEVELS - 1)


def tally(pools: Array, levels: Array, wanted: Array, context: RoutingContext) -> Tally:
    return Tally(count_each(pools, wanted, context.pools), count_each(levels, wanted, LEVELS))


def stretch_length(tokens: Int[Array, ""] | int) -> Int[Array, ""]:
    return jnp.maximum(1, -(-tokens // STRETCHES))


@dataclasses.dataclass(frozen=True)
class Bar:
    """What an assignment has to clear."""

    context: RoutingContext
    slots_per_token: int
    reserve: float = RESERVE

    def __post_init__(self) -> None:
        check_non_negative(reserve=self.reserve)

    def slots_needed(
        self,
        pools: Int[Array, "*#assignments"],
        levels: Int[Array, "*#assignments"],
        before: Tally,
        seen: Int[Array, ""],
        tokens: Int[Array, ""] | int,
    ) -> Float[Array, "*assignments"]:
        """What a pool must have left at the start of a stretch, after `seen` of `tokens`, to keep these assignments."""
        context = self.context
        even_rate = context.top_k / (context.num_experts + context._null_experts)
        rate = (before.requests + PRIOR * context.capacity_pool) / (seen + PRIOR / even_rate)
        total = before.gates.sum()
        share_higher = (total - before.gates.cumsum()) / jnp.maximum(total, 1)
        held_back = 1 + self.reserve / math.sqrt(context.capacity_pool)  # A pool's load varies that much less.
        most_per_token = min(context.capacity_pool, self.slots_per_token)
        per_token = jnp.minimum(held_back * rate[pools] * share_higher[levels], most_per_token)
        return per_token * (tokens - seen)


def paced(routing: Routing, context: RoutingContext, *, reserve: float = RESERVE) -> Routing:
    """In token order, an assignment is kept if its gate is high enough for the slots that are left. Causal."""
    counts = context.group(context.mask) | context._count_padding
    slots = jnp.broadcast_to(context.slots, (len(counts), context.pools))
    pools = routing.experts // context.capacity_pool
    pace = jax.vmap(functools.partial(_pace, bar=Bar(context, pools.shape[-1], reserve)))
    worthy = pace(pools, level(routing.weights), routing.kept, counts, slots)
    return routing.replace(kept=first_come(routing.experts, worthy, context))


def _pace(
    pools: Int[Array, "tokens k"],
    levels: Int[Array, "tokens k"],
    wanted: Bool[Array, "tokens k"],
    counts: Bool[Array, " tokens"],
    slots: Int[Array, " pools"],
    bar: Bar,
) -> Bool[Array, "tokens k"]:
    """The assignments of one group that clear the bar. `counts` marks the tokens that its length is measured in."""
    context, tokens = bar.context, counts.sum()
    length = stretch_length(tokens)
    stretch, offset = jnp.divmod(counts.cumsum() - 1, length)
    shape = min(STRETCHES, len(counts)), -(-len(counts) // STRETCHES)

    def by_stretch(x: Shaped[Array, "tokens k"]) -> Shaped[Array, "stretches length k"]:
        blank = jnp.zeros((*shape, x.shape[1]), x.dtype)
        return blank.at[jnp.where(counts, stretch, STRETCHES), offset].set(x, mode="drop")

    def serve(left: Int[Array, " pools"], one: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        pools, wanted, needed = one
        worthy = wanted & (left[pools] >= needed)
        return left - count_each(pools, worthy, context.pools), worthy

    pools, levels, wanted = map(by_stretch, (pools, levels, wanted))
    tallies = jax.vmap(functools.partial(tally, context=context))(pools, levels, wanted)
    seen = jnp.arange(shape[0]) * length
    needed = jax.vmap(functools.partial(bar.slots_needed, tokens=tokens))(pools, levels, tallies.before_each(), seen)
    _, worthy = lax.scan(serve, slots, (pools, wanted, needed))
    return worthy[stretch, offset] & counts[:, None]
