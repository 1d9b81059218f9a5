"""The trip of sorted rows to the devices that hold their experts, and back."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe.ops.all_to_all import Slices, padded_all_to_all, ragged_all_to_all
from moe.sharding import EXPERT_AXIS

TRANSPORTS = ("ragged", "padded")


class Buffers(NamedTuple):
    """The most rows that a device can send in all, send to one peer, and receive."""

    send: int
    per_peer: int
    receive: int


def buffer_rows(
    *,
    batch: int,
    seq: int,
    sequences_per_group: int,
    capacity: int,
    num_experts: int,
    slots: int,
    repeats: int,
    peers: int,
) -> Buffers:
    """Bounds that no routing within capacity can exceed, so that the exchange never loses a row.

    Args:
      batch: Sequences on one device. The devices of one expert axis hold consecutive parts of the batch.
      slots: Assignments per token.
      repeats: How often one token may be assigned to the same expert.
    """

    def bound(sequences: int, experts: int) -> int:
        aligned = sequences % sequences_per_group == 0 or sequences_per_group % sequences == 0
        # A run of sequences that starts in the middle of a group can reach into one more.
        groups = -(-sequences // sequences_per_group) + (not aligned)
        return min(groups * experts * capacity, sequences * seq * min(slots, experts * repeats))

    local = num_experts // peers
    return Buffers(send=bound(batch, num_experts), per_peer=bound(batch, local), receive=bound(batch * peers, local))


def _starts(sizes: Array, axis: int) -> Array:
    return jnp.cumsum(sizes, axis) - sizes


def apply_across_devices(
    experts: Callable[[Array, Array], Array],
    rows: Float[Array, "send d"],
    group_sizes: Int[Array, " experts"],
    buffers: Buffers,
    transport: str,
) -> Float[Array, "send d"]:
    """`experts(rows, group_sizes)` when each device holds only some experts. Runs inside `shard_map`."""
    me, peers = lax.axis_index(EXPERT_AXIS), lax.axis_size(EXPERT_AXIS)
    sizes = lax.all_gather(group_sizes, EXPERT_AXIS)
    # One slice per sender, receiver and local expert. Slices land by expert, so the receiver has nothing to sort.
    at_sender = _starts(sizes, 1).reshape(peers, peers, -1)
    sizes = sizes.reshape(peers, peers, -1)
    totals = sizes.sum(0)
    at_receiver = _starts(totals, 1) + _starts(sizes, 0)

    @jax.named_scope("exchange")
    def move(x: Array, output_rows: int, *indices: Array) -> Array:
        slices = Slices(*(index.ravel() for index in indices))
        if transport == "padded":
            return padded_all_to_all(x, slices, output_rows, buffers.per_peer, EXPERT_AXIS)
        # Zeros that depend on the sizes. XLA would make constant ones for every layer at once, at the step's start.
        output = jnp.full((output_rows, x.shape[1]), sizes.min() < 0, x.dtype)
        return ragged_all_to_all(x, output, *slices, axis_name=EXPERT_AXIS)

    arrived = move(rows, buffers.receive, at_sender[me], sizes[me], at_receiver[me], sizes[:, me])
    results = experts(arrived, totals[me])
    return move(results, buffers.send, at_receiver[:, me], sizes[:, me], at_sender[:, me], sizes[me])
