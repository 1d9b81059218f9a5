"""Where each assignment is carried out, by its expert or by a guest copy, and in which round. Inside `shard_map`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from moe.layers.buffers import Buffers
from moe.layers.loans import Loans, lend
from moe.ops.dispatch import Choices, inverse_of
from moe.routing.capacity import sort_by_expert
from moe.sharding import EXPERT_AXIS, name_of


class Rounds(NamedTuple):
    of_slot: Int[Array, "tokens k"]  # Counted from zero.
    total: Int[Array, ""]  # The same on all devices of the expert axis.


class Placement(NamedTuple):
    experts: Int[Array, "tokens k"]  # Counted over the devices, each of which has its own and then its guests.
    loans: Loans
    rounds: Rounds


def _ranks(choices: Choices, num_experts: int) -> tuple[Int[Array, "tokens k"], Int[Array, " experts"]]:
    """Each assignment's rank among those that all devices make to its expert, and how many each expert gets."""
    order, starts = sort_by_expert(choices.experts.ravel(), choices.kept.ravel(), num_experts)
    table = lax.all_gather(jnp.diff(starts), name_of(EXPERT_AXIS))
    is_earlier = jnp.arange(len(table))[:, None] < lax.axis_index(name_of(EXPERT_AXIS))
    offsets = (table * is_earlier).sum(0) - starts[:-1]
    return inverse_of(order).reshape(choices.kept.shape) + offsets[choices.experts], table.sum(0)


def place(choices: Choices, local: int, buffers: Buffers) -> Placement:
    """Every device works out the same loans, from one table of counts."""
    devices, guests = lax.axis_size(name_of(EXPERT_AXIS)), buffers.guests
    rank, counts = _ranks(choices, devices * local)
    lending = lend(counts, devices, guests)
    experts = choices.experts + choices.experts // local * guests
    if guests:
        expert, first, rows, _ = jnp.reshape(jnp.stack(lending.loans), (4, -1))
        within = rank[..., None] - first
        is_taken = (choices.experts[..., None] == expert) & (within >= 0) & (within < rows)
        is_lent, loan = is_taken.any(-1), is_taken.argmax(-1)
        experts = jnp.where(is_lent, loan + (loan // guests + 1) * local, experts)
        rank -= is_lent * first[loan]

    # A device serves its experts in turn, and a round ends where its buffer is full.
    ends, room = lending.rows.cumsum(1), buffers.receive.assignments
    in_queue = (ends - lending.rows).ravel()[experts] + rank
    return Placement(experts.astype(jnp.int32), lending.loans, Rounds(in_queue // room, -(-ends.max() // room)))
