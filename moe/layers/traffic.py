"""Who sends which rows to whom over the expert axis. Everything here runs inside `shard_map`."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Shaped

from moe.ops.all_to_all import Slices, padded_all_to_all, ragged_all_to_all
from moe.ops.blank import blank
from moe.ops.dispatch import take_where
from moe.sharding import EXPERT_AXIS, name_of

# XLA's kernel starts one block of 128 threads for each slice, and a few dozen cannot fill the links.
SLICES = 512
_FEWEST_ROWS = 4  # In a slice of a full buffer.

PerSlice = Int[Array, "senders receivers slots"]


def _starts(sizes: Array, axis: int) -> Array:
    return jnp.cumsum(sizes, axis) - sizes


class Traffic(NamedTuple):
    """One slice per sender, receiver and number of assignments that a row brings, from `slots` down to one.

    Slices land by that number, then by sender. So the receiver gets the fullest rows first.
    """

    sizes: PerSlice
    at_sender: PerSlice

    @classmethod
    def of(cls, group_sizes: Int[Array, " receivers*slots"]) -> Self:
        peers, table = lax.axis_size(name_of(EXPERT_AXIS)), lax.all_gather(group_sizes, name_of(EXPERT_AXIS))
        sizes = table.reshape(peers, peers, -1)
        return cls(sizes, _starts(table, 1).reshape(sizes.shape))

    @property
    def at_receiver(self) -> PerSlice:
        return _starts(self.sizes.sum(0), 1) + _starts(self.sizes, 0)

    @property
    def arrivals(self) -> Int[Array, ""]:
        """How many rows this device receives."""
        return self.sizes[:, lax.axis_index(name_of(EXPERT_AXIS))].sum(dtype=jnp.int32)

    @property
    def there(self) -> Slices:
        me = lax.axis_index(name_of(EXPERT_AXIS))
        return Slices(*map(jnp.ravel, (self.at_sender[me], self.sizes[me], self.at_receiver[me], self.sizes[:, me])))

    @property
    def back(self) -> Slices:
        me = lax.axis_index(name_of(EXPERT_AXIS))
        mine = self.at_receiver[:, me], self.sizes[:, me], self.at_sender[:, me], self.sizes[me]
        return Slices(*map(jnp.ravel, mine))

    def send_numbers(self, values: Shaped[Array, "send n"], per_peer: int, length: int) -> Shaped[Array, "length n"]:
        """Sends a few numbers for each row to where that row lands. So few bytes go faster in a dense all-to-all."""
        me = lax.axis_index(name_of(EXPERT_AXIS))
        place = jnp.arange(per_peer)
        is_sent = place < self.sizes[me].sum(1, keepdims=True)
        by_receiver = take_where(is_sent, values, self.at_sender[me, :, :1] + place)
        by_sender = lax.all_to_all(by_receiver, name_of(EXPERT_AXIS), 0, 0).reshape(-1, values.shape[1])

        sizes, landing = self.sizes[:, me], self.at_receiver[:, me]
        source = per_peer * jnp.arange(len(sizes))[:, None] + _starts(sizes, 1)
        row = jnp.arange(length)
        slice_of_row = jnp.searchsorted(landing.T.ravel()[1:], row, side="right", method="scan_unrolled")
        return take_where(row < self.arrivals, by_sender, row + (source - landing).T.ravel()[slice_of_row])


def carry(
    transport: str, per_peer: int, rows: Shaped[Array, "n d"], slices: Slices, length: int
) -> Shaped[Array, "length d"]:
    """Sends at most `per_peer` rows to each device. Rows of the result that nothing lands in may hold anything."""
    if transport == "padded":
        return padded_all_to_all(rows, slices, length, per_peer, name_of(EXPERT_AXIS))
    peers, count = lax.axis_size(name_of(EXPERT_AXIS)), slices.send_sizes.size
    # Most rows lie in a few of the slices, so it takes twice their number to even them out.
    wanted, most = max(SLICES, 2 * count), min(len(rows), length) // _FEWEST_ROWS
    parts = 1
    # XLA shares the work evenly among neighbouring slices only in powers of two.
    while peers * parts < wanted and 2 * peers * parts <= most:
        parts *= 2
    if peers * parts > count:
        slices = slices.split(peers, parts)
    return ragged_all_to_all(rows, blank(length, after=rows), *slices, axis_name=name_of(EXPERT_AXIS))
