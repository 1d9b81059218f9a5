"""Who sends which rows to whom over the expert axis. Everything here runs inside `shard_map`."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from moe.layers.buffers import Room
from moe.ops.all_to_all import Slices, ragged_all_to_all
from moe.ops.blank import blank
from moe.ops.dispatch import take_where
from moe.sharding import EXPERT_AXIS, name_of

# XLA's kernel starts one block of 128 threads for each slice, and a few dozen cannot fill the links.
SLICES = 512
_FEWEST_ROWS = 4  # In a slice of a full buffer.

Table = Int[Array, "senders receivers slots"]


def _starts(sizes: Array, axis: int) -> Array:
    return jnp.cumsum(sizes, axis) - sizes


def _ahead_at_receiver(amounts: Table) -> Table:
    """For each slice, the sum over those that land before it."""
    return _starts(amounts.sum(0), 1) + _starts(amounts, 0)


class Traffic(NamedTuple):
    """One slice per sender, receiver and number of assignments that a row brings, from `slots` down to one.

    Slices land by that number, then by sender. So the table counts assignments as well as rows, and the receiver gets
    the fullest rows first.
    """

    sizes: Table
    at_sender: Table

    @classmethod
    def of(cls, group_sizes: Int[Array, " receivers*slots"]) -> Self:
        peers, table = lax.axis_size(name_of(EXPERT_AXIS)), lax.all_gather(group_sizes, name_of(EXPERT_AXIS))
        sizes = table.reshape(peers, peers, -1)
        return cls(sizes, _starts(table, 1).reshape(sizes.shape))

    @property
    def at_receiver(self) -> Table:
        return _ahead_at_receiver(self.sizes)

    def next_round(self, room: Room) -> tuple["Traffic", "Traffic"]:
        """As many of each receiver's first rows as fit into `room`, and the rest."""
        per_row = jnp.arange(self.sizes.shape[2], 0, -1, dtype=self.sizes.dtype)
        free_assignments = room.assignments - _ahead_at_receiver(self.sizes * per_row)
        free_rows = jnp.minimum(room.tokens - self.at_receiver, free_assignments // per_row)
        taken = jnp.clip(free_rows, 0, self.sizes).astype(self.sizes.dtype)
        return Traffic(taken, self.at_sender), Traffic(self.sizes - taken, self.at_sender + taken)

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
        """A few numbers for each row, to where that row lands. So few bytes go faster in a dense all-to-all."""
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


def late_zeros(shape: tuple[int, ...], dtype: DTypeLike, sizes: Int[Array, "..."]) -> Array:
    """Zeros that depend on `sizes`. XLA would make constant ones for every layer at once, at the step's start."""
    return jnp.full(shape, sizes.min() < 0, dtype)


def send(rows: Float[Array, "n d"], slices: Slices, into: Float[Array, "m d"] | int) -> Float[Array, "m d"]:
    """`into` is the buffer to land in, or the length of a new one, whose other rows may hold anything."""
    output = blank(into, after=rows) if isinstance(into, int) else into
    peers, count = lax.axis_size(name_of(EXPERT_AXIS)), slices.send_sizes.size
    # Most rows lie in a few of the slices, so it takes twice their number to even them out.
    wanted, most = max(SLICES, 2 * count), min(len(rows), len(output)) // _FEWEST_ROWS
    parts = 1
    # XLA shares the work evenly among neighbouring slices only in powers of two.
    while peers * parts < wanted and 2 * peers * parts <= most:
        parts *= 2
    if peers * parts > count:
        slices = slices.split(peers, parts)
    return ragged_all_to_all(rows, output, *slices, axis_name=name_of(EXPERT_AXIS))
