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
from moe.routing import spanning
from moe.routing.capacity import count_each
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
    """Counts of the requests that a run of tokens in one group has made."""

    requests: Int[Array, "*runs pools"]
    gates: Int[Array, "*runs levels"]  # How many requests had a gate of each level.

    def before_each(self) -> "Tally":
        """Returns, for each run, the sum of those before it."""
        return jax.tree.map(lambda own: own.cumsum(0) - own, self)


class Stretch(NamedTuple):
    """In generation, how each sequence's group stood when its present stretch began."""

    slots: Int[Array, "batch pools"]
    tally: Tally
    start: Int[Array, " batch"]
    group_length: Int[Array, " batch"]


def level(gates: Float[Array, "..."]) -> Int[Array, "..."]:
    bits = lax.bitcast_convert_type(jnp.abs(lax.stop_gradient(gates)).astype(jnp.float32), jnp.int32)
    return jnp.clip((bits >> _BITS_DROPPED) - _LOWEST, 0, LEVELS - 1)


def tally(pools: Array, levels: Array, wanted: Array, context: RoutingContext) -> Tally:
    return Tally(count_each(pools, wanted, context.pools), count_each(levels, wanted, LEVELS))


def stretch_length(tokens: Int[Array, ""] | int) -> Int[Array, ""]:
    return jnp.maximum(1, -(-tokens // STRETCHES))


@dataclasses.dataclass(frozen=True)
class Bar:
    """How many free slots an assignment needs in order to be kept, given its gate and the requests so far."""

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
        """Returns the slots that each assignment needs left at the start of a stretch, after `seen` of `tokens`."""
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
    bar = Bar(context, routing.kept.shape[-1], reserve)
    slots = jnp.broadcast_to(context.slots, (len(routing.kept), context.pools))
    arrays = [routing.experts, routing.weights, routing.kept, context.group(context.mask | context._count_padding)]
    if spans_devices := spanning.spans_devices(context):
        arrays = [spanning.by_sequence(x, context) for x in arrays]
    experts, gates, wanted, counts = arrays
    pools, levels = experts // context.capacity_pool, level(gates)
    if (stretch := context._stretch) is not None:
        needed = jax.vmap(bar.slots_needed)(pools, levels, stretch.tally, stretch.start, stretch.group_length)
        worthy = wanted & (jnp.take_along_axis(stretch.slots[:, None], pools, axis=-1, mode="clip") >= needed)
    elif spans_devices:
        pace = jax.vmap(functools.partial(_pace_by_histogram, bar=bar))
        worthy = spanning.interleaved(pace(pools, levels, wanted, _places(counts, context), counts.sum((1, 2)), slots))
    else:
        worthy = jax.vmap(functools.partial(_pace, bar=bar))(pools, levels, wanted, counts, slots)
    return routing.replace(kept=spanning.in_token_order(routing.experts, worthy, context))


def _pace(
    pools: Int[Array, "tokens k"],
    levels: Int[Array, "tokens k"],
    wanted: Bool[Array, "tokens k"],
    counts: Bool[Array, " tokens"],
    slots: Int[Array, " pools"],
    bar: Bar,
) -> Bool[Array, "tokens k"]:
    """Returns the assignments of one group that clear the bar. `counts` marks the tokens that make up its length."""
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


def _places(counts: Bool[Array, "groups sequences seq"], context: RoutingContext) -> Int[Array, "groups sequences seq"]:
    """Returns each token's place in its group, among the tokens that `counts` marks."""
    if context._count_padding:
        _, sequences, seq = counts.shape
        return jnp.broadcast_to(jnp.arange(seq) * sequences + jnp.arange(sequences)[:, None], counts.shape)
    by_position = counts.sum(1, keepdims=True)
    return by_position.cumsum(2) - by_position + spanning.earlier_sequences(counts)


def _pace_by_histogram(
    pools: Int[Array, "sequences seq k"],
    levels: Int[Array, "sequences seq k"],
    wanted: Bool[Array, "sequences seq k"],
    places: Int[Array, "sequences seq"],
    tokens: Int[Array, ""],
    slots: Int[Array, " pools"],
    bar: Bar,
) -> Bool[Array, "sequences seq k"]:
    """Returns what `_pace` does, from counts: the bar depends only on an assignment's stretch, pool and level."""
    context, length = bar.context, stretch_length(tokens)
    cells = ((places // length)[..., None] * context.pools + pools) * LEVELS + levels
    table = jnp.zeros(STRETCHES * context.pools * LEVELS, jnp.int32).at[cells].add(wanted.astype(jnp.int32))
    table = table.reshape(STRETCHES, context.pools, LEVELS)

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
