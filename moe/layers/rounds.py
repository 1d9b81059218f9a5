"""An exact exchange through a small buffer. What a device is sent beyond its buffer waits for the next round."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from moe.layers.traffic import Traffic, late_zeros, send
from moe.ops.blank import blank

Apply = Callable[[nnx.Module, Array, Array, Array], Array]  # (module, rows, gates, group_sizes) -> rows
Leaves = list[Array | None]
Carry = TypeVar("Carry")


class _Moving(NamedTuple):
    """What has a gradient."""

    weights: Leaves
    rows: Float[Array, "send d"]
    gates: Float[Array, "rounds buffer"]  # Of the rows that arrive.


def in_rounds(
    apply: Apply,
    module: nnx.Module,
    rows: Float[Array, "send d"],
    gates: Float[Array, " receive"],
    traffic: Traffic,
    buffer: int,
) -> Float[Array, "send d"]:
    """The number of rounds depends on the data, so the backward pass cannot keep their activations. It redoes them."""
    leaves, structure = jax.tree.flatten(module)
    weights = [leaf if _is_float(leaf) else None for leaf in leaves]
    others = [None if _is_float(leaf) else leaf for leaf in leaves]

    def run(others: Leaves, group_sizes: Array, weights: Leaves, rows: Array, gates: Array) -> Array:
        leaves = [other if weight is None else weight for weight, other in zip(weights, others, strict=True)]
        return apply(jax.tree.unflatten(structure, leaves), rows, gates, group_sizes)

    by_round = jnp.pad(gates, (0, -gates.size % buffer)).reshape(-1, buffer)
    return _rounds(run, buffer, _Moving(weights, rows, by_round), others, traffic)


def _is_float(leaf: Array) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)


def _loop(
    body: Callable[[Int[Array, ""], Traffic, Carry], Carry], traffic: Traffic, buffer: int, start: Carry
) -> Carry:
    # Every device has the whole table, so all agree on the count.
    count = -(-traffic.sizes.sum((0, 2)).max() // buffer)
    return lax.fori_loop(0, count, lambda i, carry: body(i, traffic.window(i * buffer, buffer), carry), start)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _rounds(run: Callable[..., Array], buffer: int, moving: _Moving, others: Leaves, traffic: Traffic) -> Array:
    weights, rows, gates = moving

    def one_round(index: Array, part: Traffic, results: Array) -> Array:
        arrived = send(rows, part.there, buffer)
        return send(run(others, part.group_sizes, weights, arrived, gates[index]), part.back, results)

    return _loop(one_round, traffic, buffer, blank(len(rows), after=rows))


def _rounds_backward(
    run: Callable[..., Array], buffer: int, saved: tuple[_Moving, Leaves, Traffic], grad: Array
) -> tuple[_Moving, None, None]:
    (weights, rows, gates), others, traffic = saved

    def one_round(index: Array, part: Traffic, totals: _Moving) -> _Moving:
        arrived, arrived_grad = (send(x, part.there, buffer) for x in (rows, grad))
        _, pull_back = jax.vjp(functools.partial(run, others, part.group_sizes), weights, arrived, gates[index])
        weights_grad, rows_grad, gates_grad = pull_back(arrived_grad)
        return _Moving(
            jax.tree.map(jnp.add, totals.weights, weights_grad),
            send(rows_grad, part.back, totals.rows),
            totals.gates.at[index].set(gates_grad),
        )

    zeros = jax.tree.map(lambda x: late_zeros(x.shape, x.dtype, traffic.sizes), weights)
    start = _Moving(zeros, blank(len(rows), after=grad), jnp.zeros_like(gates))
    return _loop(one_round, traffic, buffer, start), None, None


_rounds.defvjp(lambda *arguments: (_rounds(*arguments), arguments[2:]), _rounds_backward)
