"""The trip of each token to the devices that hold its kept experts, and of one summed row back from each."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from moe.layers.buffers import Buffers
from moe.layers.guests import with_guests
from moe.layers.rounds import Apply, in_rounds, place
from moe.layers.traffic import Traffic, carry
from moe.ops.all_to_all import Slices
from moe.ops.derivatives import with_transpose
from moe.ops.dispatch import Choices, Permutation, collect, dispatch, take, take_where
from moe.ops.remat import checkpoint_names
from moe.routing.capacity import sort_by_expert
from moe.sharding import EXPERT_AXIS, name_of


class _Outgoing(NamedTuple):
    """A device's rows, in the order of `Traffic`: by receiver, then the fullest first."""

    plan: Permutation  # Pairs each of a token's receivers with a row.
    slots: Int[Array, "send slots"]  # Where the row's assignments are in the flat choices, and then -1.


def _outgoing(choices: Choices, local: int, buffers: Buffers, sparse: bool) -> _Outgoing:
    peers, slots = lax.axis_size(name_of(EXPERT_AXIS)), choices.kept.shape[1]
    device = jnp.where(choices.kept, choices.experts // local, peers)
    is_wanted = (device[:, :, None] == jnp.arange(peers)).any(1)

    # Each token's receivers come first, so that the sum of what they return visits no more than `slots` rows.
    nth = jnp.arange(min(slots, peers))
    receiver = (is_wanted.cumsum(1)[:, None, :] <= nth[:, None]).sum(2)
    count = (device[:, None, :] == receiver[:, :, None]).sum(2)
    is_sent = receiver < peers
    group = receiver * buffers.slots + (buffers.slots - count)
    order, starts = sort_by_expert(group.ravel(), is_sent.ravel(), peers * buffers.slots)
    plan = Permutation.from_order(order, jnp.diff(starts), is_sent, rows=buffers.send, is_sparse=sparse)

    # With a token's slots sorted by device, those of one row are a run.
    first_slot = slots * jnp.arange(len(device))[:, None]
    by_device = first_slot + jnp.argsort(device, axis=1)
    run = first_slot + count.cumsum(1) - count
    start, length = (plan.per_row(x) for x in (run, count))
    place = jnp.arange(buffers.slots)
    return _Outgoing(plan, jnp.where(place < length, take(by_device.ravel(), start + place), -1))


def _send_choices(choices: Choices, outgoing: _Outgoing, traffic: Traffic, local: int, buffers: Buffers) -> Choices:
    """Returns the choices of each row that arrives. This device's experts count from 0, and an empty slot is -1."""

    def sent(values: Array) -> Array:
        by_row = take_where(outgoing.slots >= 0, values.ravel(), outgoing.slots)
        return traffic.send_numbers(by_row, buffers.per_peer, buffers.receive.tokens)

    # Counted from one on the way, since an empty slot arrives as zero.
    numbers = sent(choices.experts % local + 1)
    return Choices(numbers - 1, sent(choices.gates), numbers > 0)


def _move(send: Callable[..., Array], lengths: tuple[int, int], rows: Array, way: Slices, back: Slices) -> Array:
    """Sends rows one `way`, and their gradient `back`. JAX's own rule would exchange offsets, and land in zeros."""

    def there(ways: tuple[Slices, Slices], rows: Array) -> Array:
        with jax.named_scope("exchange"):
            return send(rows, ways[0], lengths[1])

    def back_again(ways: tuple[Slices, Slices], grad: Array) -> Array:
        return _move(send, lengths[::-1], grad, *ways[::-1])

    return with_transpose("exchange", there, back_again, (way, back), rows)


def _trip(
    apply: Apply,
    module: nnx.Module,
    tokens: Float[Array, "tokens d"],
    choices: Choices,
    *,
    local: int,
    buffers: Buffers,
    transport: str,
    sparse: bool,
) -> Float[Array, "tokens d"]:
    """Sends tokens to their experts and results back. The choices must fit the buffers. `local` counts guests too."""
    with jax.named_scope("dispatch"):
        outgoing = checkpoint_names(_outgoing(choices, local, buffers, sparse))
        rows = dispatch(tokens, outgoing.plan)
    with jax.named_scope("exchange"):
        traffic = checkpoint_names(Traffic.of(outgoing.plan.group_sizes))
        choices = checkpoint_names(_send_choices(choices, outgoing, traffic, local, buffers))

    send = functools.partial(carry, transport, buffers.per_peer)
    lengths = buffers.send, buffers.receive.tokens
    # Gated and summed where the experts are, so the gates' gradient needs no second trip of their output.
    results = apply(module, checkpoint_names(_move(send, lengths, rows, traffic.there, traffic.back)), choices)
    rows = _move(send, lengths[::-1], results, traffic.back, traffic.there)
    with jax.named_scope("combine"):
        return collect(rows, outgoing.plan)


def apply_across_devices(
    apply: Apply,
    module: nnx.Module,
    tokens: Float[Array, "tokens d"],
    choices: Choices,
    *,
    local: int,
    buffers: Buffers,
    transport: str,
    sparse: bool = False,
) -> Float[Array, "tokens d"]:
    """Returns `apply(module, tokens, choices)` when each device holds only `local` experts. Runs inside `shard_map`.

    `apply` gets the module with any guests after its own experts, and the tokens that have arrived, fullest first as
    `Permutation` defines it. Those that keep nothing are dead, and may hold anything: in its input, in its result, and
    in their gradients.

    Args:
      sparse: Most slots are empty.
    """
    trip = functools.partial(
        _trip, apply, local=local + buffers.guests, buffers=buffers, transport=transport, sparse=sparse
    )
    if not buffers.guests and buffers.rounds == 1:
        return trip(module, tokens, choices)
    with jax.named_scope("dispatch"):
        placement = checkpoint_names(place(choices, local, buffers))
    choices = choices._replace(experts=placement.experts)
    if buffers.guests:
        module = with_guests(module, placement.loans, transport)
    if buffers.rounds == 1:
        return trip(module, tokens, choices)
    return in_rounds(trip, buffers.rounds, module, tokens, choices, placement.rounds)
