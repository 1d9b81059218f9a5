"""Who sends which rows to whom over the expert axis. Everything here runs inside `shard_map`."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe.ops.all_to_all import Slices, ragged_all_to_all
from moe.ops.blank import blank
from moe.sharding import EXPERT_AXIS

# XLA's kernel starts one block of 128 threads for each slice, and a few dozen cannot fill the links.
SLICES = 512
_FEWEST_ROWS = 4  # In a slice of a full buffer.


def _starts(sizes: Array, axis: int) -> Array:
    return jnp.cumsum(sizes, axis) - sizes


class Traffic(NamedTuple):
    """One slice per sender, receiver and local expert. Slices land by expert, so the receiver has nothing to sort."""

    sizes: Int[Array, "senders receivers local"]
    at_sender: Int[Array, "senders receivers local"]
    at_receiver: Int[Array, "senders receivers local"]

    @classmethod
    def of(cls, group_sizes: Int[Array, " experts"]) -> Self:
        peers, table = lax.axis_size(EXPERT_AXIS), lax.all_gather(group_sizes, EXPERT_AXIS)
        sizes = table.reshape(peers, peers, -1)
        return cls(sizes, _starts(table, 1).reshape(sizes.shape), _starts(sizes.sum(0), 1) + _starts(sizes, 0))

    def window(self, first: Int[Array, ""], rows: int) -> "Traffic":
        """The part that lands in `rows` rows from `first` on, with the receivers' buffers starting there."""
        start, end = (jnp.clip(x - first, 0, rows) for x in (self.at_receiver, self.at_receiver + self.sizes))
        return Traffic(end - start, self.at_sender + jnp.clip(first - self.at_receiver, 0, self.sizes), start)

    @property
    def group_sizes(self) -> Int[Array, " local"]:
        """Of the rows that this device receives."""
        return self.sizes.sum(0)[lax.axis_index(EXPERT_AXIS)]

    @property
    def there(self) -> Slices:
        me = lax.axis_index(EXPERT_AXIS)
        return Slices(*map(jnp.ravel, (self.at_sender[me], self.sizes[me], self.at_receiver[me], self.sizes[:, me])))

    @property
    def back(self) -> Slices:
        return Traffic(*(x.swapaxes(0, 1) for x in (self.sizes, self.at_receiver, self.at_sender))).there

    def send_numbers(self, values: Float[Array, " send"], per_peer: int, length: int) -> Float[Array, " length"]:
        """One number for each row, to where that row lands. So few bytes go faster in a dense all-to-all."""
        me = lax.axis_index(EXPERT_AXIS)
        place = jnp.arange(per_peer)
        is_sent = place < self.sizes[me].sum(1, keepdims=True)
        by_receiver = _take_where(is_sent, values, self.at_sender[me, :, :1] + place)
        by_sender = lax.all_to_all(by_receiver, EXPERT_AXIS, 0, 0)

        sizes, landing = self.sizes[:, me], self.at_receiver[:, me]
        source = per_peer * jnp.arange(len(sizes))[:, None] + _starts(sizes, 1)
        row = jnp.arange(length)
        # Slices land by expert, then by sender.
        slice_of_row = jnp.searchsorted(landing.T.ravel()[1:], row, side="right", method="scan_unrolled")
        return _take_where(row < sizes.sum(), by_sender.ravel(), row + (source - landing).T.ravel()[slice_of_row])


def _take_where(is_wanted: Array, values: Float[Array, " n"], index: Array) -> Array:
    """Zero elsewhere."""
    return jnp.take(values, jnp.where(is_wanted, index, values.size), mode="fill", fill_value=0)


def late_zeros(shape: tuple[int, ...], dtype: DTypeLike, sizes: Int[Array, "..."]) -> Array:
    """Zeros that depend on `sizes`. XLA would make constant ones for every layer at once, at the step's start."""
    return jnp.full(shape, sizes.min() < 0, dtype)


def send(rows: Float[Array, "n d"], slices: Slices, into: Float[Array, "m d"] | int) -> Float[Array, "m d"]:
    """`into` is the buffer to land in, or the length of a new one, whose other rows may hold anything."""
    output = blank(into, after=rows) if isinstance(into, int) else into
    count = slices.send_sizes.size
    most = min(len(rows), len(output)) // _FEWEST_ROWS
    parts = 1
    # XLA shares the work evenly among neighbouring slices only in powers of two.
    while count * parts < SLICES and 2 * count * parts <= most:
        parts *= 2
    return ragged_all_to_all(rows, output, *slices.split(parts), axis_name=EXPERT_AXIS)
