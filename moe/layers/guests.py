"""The trip of lent experts' weights to their hosts, and of their gradients home. Inside `shard_map`."""

import functools
import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Shaped

from moe import sharding
from moe.layers.loans import Loans, most_loans
from moe.layers.traffic import carry
from moe.ops.all_to_all import Slices
from moe.ops.derivatives import with_transpose
from moe.sharding import EXPERT_AXIS, name_of

SCOPE = "lend"  # By which `moe plan` tells weights from rows.


def _ways(loans: Loans, local: int) -> tuple[Slices, Slices]:
    """Returns the slices to the hosts and those back: one for each peer and place, counted in experts."""
    me, (devices, guests) = lax.axis_index(name_of(EXPERT_AXIS)), loans.rows.shape
    lender = jnp.where(loans.rows > 0, loans.expert // local, -1)
    lends = lender == me
    borrows = lender[me] == jnp.arange(devices)[:, None]
    place = jnp.arange(guests)

    def slices(*parts: Array) -> Slices:
        return Slices(*(jnp.broadcast_to(part, lends.shape).astype(jnp.int32).ravel() for part in parts))

    return slices(loans.expert % local, lends, place, borrows), slices(place, borrows, loans.number[me], lends)


def _send(transport: str, stack: Shaped[Array, "n ..."], way: Slices, length: int) -> Shaped[Array, "length ..."]:
    """Sends whole experts as rows of a matrix, so that the exchange can cut each into many slices."""
    height, width = math.prod(stack.shape[1:-1]), math.prod(stack.shape[1:][-1:])
    guests = way.send_sizes.size // lax.axis_size(name_of(EXPERT_AXIS))
    in_rows = Slices(*(part * height for part in way))
    with jax.named_scope(SCOPE):
        rows = carry(transport, guests * height, stack.reshape(-1, width), in_rows, length * height)
    return rows.reshape(length, *stack.shape[1:])


def _lend(transport: str, loans: Loans, own: Shaped[Array, "local ..."]) -> Shaped[Array, "local+guests ..."]:
    local, guests = len(own), loans.rows.shape[1]
    # XLA makes this room in the pass that converts the weights, and the guests then land in place.
    stack = jnp.pad(own, [(0, guests)] + [(0, 0)] * (own.ndim - 1))
    arrived = _send(transport, stack, _ways(loans, local)[0], guests)
    # An empty place gets real weights, since a user's module may read those of an expert without rows.
    is_taken = loans.rows[lax.axis_index(name_of(EXPERT_AXIS))] > 0
    arrived = jnp.where(jnp.expand_dims(is_taken, range(1, own.ndim)), arrived, own[:1])
    return lax.dynamic_update_slice_in_dim(stack, arrived, local, 0)


def _bring_home(transport: str, loans: Loans, grad: Shaped[Array, "local+guests ..."]) -> Shaped[Array, "local ..."]:
    """Adds the guests' gradients to their experts'. JAX's own rule would count an expert with two hosts once."""
    devices, guests = loans.rows.shape
    local = len(grad) - guests
    returned = _send(transport, grad[local:], _ways(loans, local)[1], most_loans(devices, guests))
    is_mine = (loans.rows > 0) & (loans.expert // local == lax.axis_index(name_of(EXPERT_AXIS)))

    def add(number: Array, grad: Array) -> Array:
        is_this = is_mine & (loans.number == number)
        expert = (is_this * (loans.expert % local)).sum()
        total = lax.dynamic_index_in_dim(grad, expert) + jnp.where(is_this.any(), returned[number], 0)
        return lax.dynamic_update_slice_in_dim(grad, total, expert, 0)

    # One at a time and in place. A scatter's atomic sums would differ from run to run.
    return lax.fori_loop(0, len(returned), add, grad)[:local]


def with_guests(module: nnx.Module, loans: Loans, transport: str) -> nnx.Module:
    """Returns a copy of `module` that has this device's guests after its own experts."""
    there, back = (functools.partial(way, transport) for way in (_lend, _bring_home))

    def extended(node: nnx.Variable | Array) -> nnx.Variable | Array:
        if not sharding.has_expert_axis(node):
            return node
        return jax.tree.map(functools.partial(with_transpose, "lend", there, back, loans), node)

    return jax.tree.map(extended, module, is_leaf=sharding.is_variable)
