"""Capacity in generation: what a sequence has used of its group's slots, carried from token to token."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, PyTree

from moe import sharding
from moe.routing import paced
from moe.routing.capacity import count_each
from moe.routing.drop import position, without_options
from moe.routing.types import DropRule, Routing, RoutingContext


class Account(NamedTuple):
    load: Int[Array, "batch pools"]
    tally: paced.Tally


class Ledger(NamedTuple):
    """For one layer. Each sequence is a group of its own, and begins a new one after `group_length` tokens."""

    group_length: Int[Array, " batch"]
    slots: Int[Array, "batch 1"]  # Of each pool, in a whole group.
    now: Account
    stretch_began: Account  # What `paced` decides by.


def empty_ledger(group_lengths: Sequence[int], slots: Sequence[int], pools: int) -> Ledger:
    def account() -> Account:
        sizes = pools, pools, paced.LEVELS
        load, requests, gates = (sharding.zeros((len(slots), size), "int32", "batch") for size in sizes)
        return Account(load, paced.Tally(requests, gates))

    lengths, by_pool = (sharding.place(np.array(numbers, np.int32), ("batch",)) for numbers in (group_lengths, slots))
    return Ledger(lengths, by_pool[:, None], account(), account())


def _where(condition: Bool[Array, " batch"], new: PyTree, old: PyTree) -> PyTree:
    return jax.tree.map(lambda new, old: jnp.where(condition[:, None], new, old), new, old)


def serve_in_turn(
    rule: DropRule,
    requested: Routing,
    ledger: Ledger,
    places: Int[Array, "batch new"],
    context: RoutingContext,
) -> tuple[Routing, Ledger]:
    """What a built-in causal `rule` would make of these tokens in a whole group. `places` are negative at padding."""
    function, options = without_options(rule)

    def serve(ledger: Ledger, token: tuple[Routing, Array]) -> tuple[Ledger, Routing]:
        routing, place = token
        in_group = jnp.maximum(place, 0) % ledger.group_length
        in_stretch = in_group % paced.stretch_length(ledger.group_length)
        now = _where(in_group == 0, jax.tree.map(jnp.zeros_like, ledger.now), ledger.now)
        began = _where(in_stretch == 0, now, ledger.stretch_began)

        pools, levels, wanted = routing.experts // context.capacity_pool, paced.level(routing.weights), routing.kept
        in_order = rule
        if function is paced.paced:
            slots_needed = jax.vmap(paced.Bar(context, pools.shape[-1], **options).slots_needed)
            needed = slots_needed(pools, levels, began.tally, in_group - in_stretch, ledger.group_length)
            left = jnp.take_along_axis((ledger.slots - began.load)[:, None], pools, axis=-1, mode="clip")
            routing, in_order = routing.replace(kept=wanted & (left >= needed)), position
        final = in_order(routing, dataclasses.replace(context, _slots=ledger.slots - now.load))

        taken = jax.vmap(count_each, (0, 0, None))(final.experts // context.capacity_pool, final.kept, context.pools)
        added = Account(taken, jax.vmap(functools.partial(paced.tally, context=context))(pools, levels, wanted))
        return ledger._replace(now=jax.tree.map(jnp.add, now, added), stretch_began=began), final

    by_token = jax.tree.map(lambda x: x.swapaxes(0, 1)[:, :, None], requested)
    ledger, final = lax.scan(serve, ledger, (by_token, places.T))
    return jax.tree.map(lambda x: x[:, :, 0].swapaxes(0, 1), final), ledger
