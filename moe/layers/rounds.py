"""An exact exchange through a small buffer. What a device is sent beyond its buffer waits for the next round."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from moe.layers.buffers import Room
from moe.layers.traffic import Traffic, late_zeros, send
from moe.ops.blank import blank
from moe.ops.dispatch import Choices

Apply = Callable[[nnx.Module, Float[Array, "tokens d"], Choices], Float[Array, "tokens d"]]
Leaves = list[Array | None]
Carry = TypeVar("Carry")


class _Moving(NamedTuple):
    """What has a gradient."""

    weights: Leaves
    rows: Float[Array, "send d"]
    gates: Float[Array, "receive slots"]  # Of the rows that arrive, in all rounds.


class _Fixed(NamedTuple):
    """What has none."""

    others: Leaves
    experts: Int[Array, "receive slots"]  # -1 in an empty slot.
    traffic: Traffic


def in_rounds(
    apply: Apply,
    module: nnx.Module,
    rows: Float[Array, "send d"],
    choices: Choices,
    traffic: Traffic,
    room: Room,
) -> Float[Array, "send d"]:
    """The number of rounds depends on the data, so the backward pass cannot keep their activations. It redoes them."""
    leaves, structure = jax.tree.flatten(module)
    weights = [leaf if _is_float(leaf) else None for leaf in leaves]
    others = [None if _is_float(leaf) else leaf for leaf in leaves]

    def run(others: Leaves, experts: Array, weights: Leaves, rows: Array, gates: Array) -> Array:
        leaves = [other if weight is None else weight for weight, other in zip(weights, others, strict=True)]
        return apply(jax.tree.unflatten(structure, leaves), rows, Choices(experts, gates, experts >= 0))

    # A round may start at any row, and its window must not reach past the end.
    experts, gates = (jnp.pad(x, ((0, room.tokens), (0, 0))) for x in (choices.experts, choices.gates))
    return _rounds(run, room, _Moving(weights, rows, gates), _Fixed(others, experts, traffic))


def _is_float(leaf: Array) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)


class _Round(NamedTuple):
    traffic: Traffic
    first: Int[Array, ""]  # How many rows this device has received in earlier rounds.
    experts: Int[Array, "tokens slots"]
    gates: Float[Array, "tokens slots"]


def _loop(body: Callable[[_Round, Carry], Carry], room: Room, moving: _Moving, fixed: _Fixed, start: Carry) -> Carry:
    def one_round(state: tuple[Traffic, Array, Carry]) -> tuple[Traffic, Array, Carry]:
        waiting, first, carry = state
        traffic, waiting = waiting.next_round(room)
        experts, gates = (lax.dynamic_slice_in_dim(x, first, room.tokens) for x in (fixed.experts, moving.gates))
        experts = jnp.where(jnp.arange(room.tokens)[:, None] < traffic.arrivals, experts, -1)
        return waiting, first + traffic.arrivals, body(_Round(traffic, first, experts, gates), carry)

    # Every device has the whole table, so all agree on when to stop.
    return lax.while_loop(lambda state: state[0].sizes.any(), one_round, (fixed.traffic, jnp.int32(0), start))[2]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _rounds(run: Callable[..., Array], room: Room, moving: _Moving, fixed: _Fixed) -> Array:
    weights, rows, _ = moving

    def one_round(now: _Round, results: Array) -> Array:
        arrived = send(rows, now.traffic.there, room.tokens)
        return send(run(fixed.others, now.experts, weights, arrived, now.gates), now.traffic.back, results)

    return _loop(one_round, room, moving, fixed, blank(len(rows), after=rows))


def _rounds_backward(
    run: Callable[..., Array], room: Room, saved: tuple[_Moving, _Fixed], grad: Array
) -> tuple[_Moving, None]:
    moving, fixed = saved
    weights, rows, gates = moving

    def one_round(now: _Round, totals: _Moving) -> _Moving:
        arrived, arrived_grad = (send(x, now.traffic.there, room.tokens) for x in (rows, totals.rows))
        _, pull_back = jax.vjp(functools.partial(run, fixed.others, now.experts), weights, arrived, now.gates)
        weights_grad, rows_grad, gates_grad = pull_back(arrived_grad)
        return _Moving(
            jax.tree.map(jnp.add, totals.weights, weights_grad),
            send(rows_grad, now.traffic.back, totals.rows),
            lax.dynamic_update_slice_in_dim(totals.gates, gates_grad, now.first, 0),
        )

    zeros = jax.tree.map(lambda x: late_zeros(x.shape, x.dtype, fixed.traffic.sizes), weights)
    # A row's gradient lands where that of its result has just left from, which saves a buffer.
    return _loop(one_round, room, moving, fixed, _Moving(zeros, grad, jnp.zeros_like(gates))), None


_rounds.defvjp(lambda *arguments: (_rounds(*arguments), arguments[2:]), _rounds_backward)
