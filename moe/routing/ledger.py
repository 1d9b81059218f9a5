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
from moe.routing.types import DropRule, Routing, RoutingContext


class Account(NamedTuple):
    load: Int[Array, "batch pools"]
    tally: paced.Tally


class Ledger(NamedTuple):
    """A layer's used slots. Each sequence is a group of its own, and begins a new one after `group_length` tokens."""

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
    """Gives `rule` one token at a time, with the slots that are left. `places` are negative at padding."""

    def serve(ledger: Ledger, token: tuple[Routing, dict[str, Array | None], Array]) -> tuple[Ledger, Routing]:
        routing, of_token, place = token
        in_group = jnp.maximum(place, 0) % ledger.group_length
        in_stretch = in_group % paced.stretch_length(ledger.group_length)
        now = _where(in_group == 0, jax.tree.map(jnp.zeros_like, ledger.now), ledger.now)
        began = _where(in_stretch == 0, now, ledger.stretch_began)

        stretch = paced.Stretch(ledger.slots - began.load, began.tally, in_group - in_stretch, ledger.group_length)
        so_far = dataclasses.replace(context, _slots=ledger.slots - now.load, _stretch=stretch, **of_token)  # type: ignore[arg-type]
        final = rule(routing, so_far)

        pools, levels, wanted = routing.experts // context.capacity_pool, paced.level(routing.weights), routing.kept
        taken = jax.vmap(count_each, (0, 0, None))(final.experts // context.capacity_pool, final.kept, context.pools)
        added = Account(taken, jax.vmap(functools.partial(paced.tally, context=context))(pools, levels, wanted))
        return ledger._replace(now=jax.tree.map(jnp.add, now, added), stretch_began=began), final

    of_tokens = {name: getattr(context, name) for name in ("mask", "_token_ids", "_router_input")}
    requested, of_tokens = jax.tree.map(lambda x: x.swapaxes(0, 1)[:, :, None], (requested, of_tokens))
    ledger, final = lax.scan(serve, ledger, (requested, of_tokens, places.T))
    return jax.tree.map(lambda x: x[:, :, 0].swapaxes(0, 1), final), ledger
