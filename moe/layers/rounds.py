"""Where and in which round each assignment is carried out, and the loop over the rounds. Inside `shard_map`.

What a device is sent beyond its buffer waits for a later round, so a small buffer gives an exact exchange.
The first round is ordinary code, and keeps its activations. How many follow depends on the data, so the backward pass
computes those again. If nothing overflows, they touch no array.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from moe.layers.buffers import Buffers
from moe.layers.loans import Loans, lend
from moe.ops import primitive
from moe.ops.derivatives import moving_leaves
from moe.ops.dispatch import Choices, inverse_of
from moe.routing.capacity import sort_by_expert
from moe.sharding import EXPERT_AXIS, name_of

Tokens = Float[Array, "tokens d"]
Apply = Callable[[nnx.Module, Tokens, Choices], Tokens]
Total = TypeVar("Total")

SCOPE = "overflow"  # By which `moe plan` knows the loops that even routing never enters.


class Rounds(NamedTuple):
    of_slot: Int[Array, "tokens k"]  # Counted from zero.
    total: Int[Array, ""]  # The same on all devices of the expert axis.


class Placement(NamedTuple):
    experts: Int[Array, "tokens k"]  # Counted over the devices, each of which has its own and then its guests.
    loans: Loans
    rounds: Rounds


def _ranks(choices: Choices, num_experts: int) -> tuple[Int[Array, "tokens k"], Int[Array, " experts"]]:
    """Returns each assignment's rank among those that all devices make to its expert, and each expert's total."""
    order, starts = sort_by_expert(choices.experts.ravel(), choices.kept.ravel(), num_experts)
    table = lax.all_gather(jnp.diff(starts), name_of(EXPERT_AXIS))
    is_earlier = jnp.arange(len(table))[:, None] < lax.axis_index(name_of(EXPERT_AXIS))
    offsets = (table * is_earlier).sum(0) - starts[:-1]
    return inverse_of(order).reshape(choices.kept.shape) + offsets[choices.experts], table.sum(0)


def place(choices: Choices, local: int, buffers: Buffers) -> Placement:
    """Gives each assignment an expert or a guest, and a round. All devices find the same loans, from one table."""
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


class _Inputs(NamedTuple):
    module: nnx.Module
    tokens: Tokens
    choices: Choices
    rounds: Rounds


def _add_later_rounds(term: Callable[..., Total], most: int, rounds: Rounds, start: Total, *operands: object) -> Total:
    """Returns `start`, plus `term(number, *operands)` for each round after the first."""

    def up_to(end: Int[Array, ""] | int, start: Total, operands: tuple[object, ...]) -> Total:
        def add(number: Array, total: Total) -> Total:
            return jax.tree.map(jnp.add, total, term(number, *operands))

        with jax.named_scope(SCOPE):
            return lax.fori_loop(1, end, add, start)

    loop = jax.custom_jvp(up_to)
    # Only a loop of fixed length has every derivative. Its spare rounds are empty, and a plain gradient never runs it.
    loop.defjvp(lambda primals, tangents: jax.jvp(functools.partial(up_to, most), primals[1:], tangents[1:]))
    return loop(rounds.total, start, operands)


def in_rounds(trip: Apply, most: int, module: nnx.Module, tokens: Tokens, choices: Choices, rounds: Rounds) -> Tokens:
    """Sums `trip(module, tokens, choices)` over up to `most` rounds, each of which keeps only its own choices."""

    def one_round(number: Array | int, inputs: _Inputs) -> Tokens:
        module, tokens, choices, rounds = inputs
        return trip(module, tokens, choices._replace(kept=choices.kept & (rounds.of_slot == number)))

    def add_later(inputs: _Inputs, first: Tokens) -> Tokens:
        return _add_later_rounds(one_round, most, inputs.rounds, first, inputs)

    @jax.custom_jvp
    def call(inputs: _Inputs) -> Tokens:
        return add_later(inputs, one_round(0, inputs))

    @functools.partial(call.defjvp, symbolic_zeros=True)
    def _(primals: tuple[_Inputs], tangents: tuple[_Inputs]) -> tuple[Tokens, Tokens]:
        (inputs,), (moving, parts) = primals, moving_leaves(tangents)

        def gradients(number: Array, inputs: _Inputs, y_grad: Tokens) -> list[Array]:
            this_round = functools.partial(one_round, number)
            return jax.vjp(*primitive.restricted(this_round, inputs, moving))[1](y_grad)[0]

        def push(inputs: _Inputs, parts: list[Array]) -> tuple[list[Array], Tokens]:
            later = functools.partial(add_later, first=jnp.zeros_like(inputs.tokens))
            return parts, primitive.push_forward(later, inputs, moving, parts)

        def pull(inputs: _Inputs, grads: tuple[list[Array], Tokens]) -> list[Array]:
            first_grads, y_grad = grads
            return _add_later_rounds(gradients, most, inputs.rounds, first_grads, inputs, y_grad)

        # The tangents pass through on their way to the first round. So backwards, the loop adds to that round's
        # gradients in place, where it would otherwise fill and add arrays of zeros.
        parts, later_tangent = primitive.linear(SCOPE, push, pull, inputs, parts, like=(parts, inputs.tokens))
        first_round, operands = primitive.restricted(functools.partial(one_round, 0), inputs, moving)
        first, first_tangent = jax.jvp(first_round, (operands,), (parts,))
        return add_later(inputs, first), first_tangent + later_tangent

    return call(_Inputs(module, tokens, choices, rounds))
