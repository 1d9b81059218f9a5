"""Ragged all-to-all: the real collective, its emulation for CPU, and a padded stand-in on dense `all_to_all`."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, Shaped

from moe.errors import UsageError
from moe.ops.varying import match_varying

AxisName = str | tuple[str, ...]


class Slices(NamedTuple):
    """The four index arguments of `jax.lax.ragged_all_to_all`, each ordered by peer, then by slice."""

    input_offsets: Int[Array, " slices"]
    send_sizes: Int[Array, " slices"]
    output_offsets: Int[Array, " slices"]
    recv_sizes: Int[Array, " slices"]

    def split(self, peers: int, parts: int) -> "Slices":
        """Returns the same rows in `parts` slices for each peer, which must be no fewer than it has now.

        A slice is cut the more often the longer it is, so that no piece is far longer than an even share.
        """

        def pieces(sizes: Array, *offsets: Array) -> list[Array]:
            sizes = sizes.reshape(peers, -1)
            # Each slice may end in a short piece.
            longest = jnp.maximum(-(-sizes.sum(1, keepdims=True) // (parts - sizes.shape[1] + 1)), 1)
            counts = -(-sizes // longest)
            ends, piece = counts.cumsum(1), jnp.arange(parts)
            owner = (ends[:, None, :-1] <= piece[:, None]).sum(2)
            size, first, *starts = (
                jnp.take_along_axis(x.reshape(peers, -1), owner, 1) for x in (sizes, ends - counts, *offsets)
            )
            within = jnp.minimum((piece - first) * longest, size)
            return [x.ravel() for x in (jnp.minimum(size - within, longest), *(x + within for x in starts))]

        send_sizes, input_offsets, output_offsets = pieces(self.send_sizes, self.input_offsets, self.output_offsets)
        return Slices(input_offsets, send_sizes, output_offsets, *pieces(self.recv_sizes))


_Operands = tuple[Array, Array, Slices]


class _Peers(NamedTuple):
    """The keyword arguments of a collective, in hashable form."""

    axis_name: AxisName
    axis_index_groups: tuple[tuple[int, ...], ...] | None = None

    @property
    def size(self) -> int:
        return len(self.axis_index_groups[0]) if self.axis_index_groups else lax.axis_size(self.axis_name)

    def swap(self, x: Array) -> Array:
        """Sends the i-th of `size` equal parts of `x` to peer i."""
        return lax.all_to_all(x, split_axis=0, concat_axis=0, tiled=True, **self._asdict())


def ragged_all_to_all(
    operand: Shaped[Array, "n ..."],
    output: Shaped[Array, "m ..."],
    input_offsets: Int[Array, " slices"],
    send_sizes: Int[Array, " slices"],
    output_offsets: Int[Array, " slices"],
    recv_sizes: Int[Array, " slices"],
    *,
    axis_name: AxisName,
    axis_index_groups: list[list[int]] | None = None,
) -> Shaped[Array, "m ..."]:
    """`jax.lax.ragged_all_to_all` on GPU and TPU, and an emulation of it on CPU. Call it inside `shard_map`.

    Slice i is the `send_sizes[i]` rows of `operand` from `input_offsets[i]`. It lands at `output_offsets[i]` on its
    receiver, where untouched rows keep the value of `output`. Each peer gets an equal number of consecutive slices.

    It is differentiable in `operand` and `output`. Slices that are sent must not overlap if a gradient is wanted: JAX's
    rule for the real collective counts such rows once.

    Returns:
      `output`, with the rows that have arrived.

    Example:
      def first_row_to_all(rows):
          ones = jnp.ones(jax.lax.axis_size("expert"), int)
          landing = jax.lax.axis_index("expert") * ones
          return moe.ops.ragged_all_to_all(rows, 0 * rows, 0 * ones, ones, landing, ones, axis_name="expert")

      with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("expert",))):
          rows = jax.device_put(jnp.arange(jax.device_count() ** 2.0), jax.P("expert"))
          arrived = jax.jit(jax.shard_map(first_row_to_all, out_specs=jax.P("expert")))(rows)
    """
    peers = _Peers(axis_name, tuple(map(tuple, axis_index_groups)) if axis_index_groups else None)
    # XLA wants one index type, and under x64 sums come out wider than what was summed.
    indices = [jnp.asarray(x, jnp.int32) for x in (input_offsets, send_sizes, output_offsets, recv_sizes)]
    if operand.shape[1:] != output.shape[1:] or operand.dtype != output.dtype:
        raise UsageError(
            "operand and output must agree in dtype and in all axes but the first, "
            f"got {operand.dtype}{list(operand.shape)} and {output.dtype}{list(output.shape)}."
        )
    if len({x.shape for x in indices}) > 1 or indices[0].ndim != 1 or indices[0].size % peers.size:
        raise UsageError(
            f"Offsets and sizes must be vectors of one length, a multiple of the {peers.size} devices on "
            f"{axis_name!r}; got shapes {[list(x.shape) for x in indices]}."
        )
    # JAX's rule for `vmap` fails unless it maps all four, which passing through one array sees to.
    indices = list(jnp.stack(indices))
    # An `output` typed as replicated would make JAX sum the gradient over devices.
    operand, output, *indices, _ = match_varying((operand, output, *indices, lax.axis_index(axis_name)))
    return _exchange(operand, output, Slices(*indices), peers)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _exchange(operand: Array, output: Array, slices: Slices, peers: _Peers) -> Array:
    return lax.platform_dependent(
        operand,
        output,
        slices,
        cpu=functools.partial(_emulate, peers=peers),
        default=lambda operand, output, slices: lax.ragged_all_to_all(operand, output, *slices, **peers._asdict()),
    )


@functools.partial(_exchange.defjvp, symbolic_zeros=True)
def _exchange_jvp(peers: _Peers, primals: _Operands, tangents: _Operands) -> tuple[Array, Array]:
    # JAX's rule serves `operand`. Its rule for `output` is wrong where an empty slice shares an offset.
    (operand, output, slices), (operand_dot, output_dot, _) = primals, tangents
    result = _exchange(operand, output, slices, peers)
    tangent = jnp.zeros_like(output)
    if not isinstance(operand_dot, jax.custom_derivatives.SymbolicZero):
        tangent = _exchange.fun(operand_dot, tangent, slices, peers)
    if not isinstance(output_dot, jax.custom_derivatives.SymbolicZero):
        _, written = _source_rows(len(output), peers.swap(slices.output_offsets), slices.recv_sizes, slices.recv_sizes)
        tangent = _select_rows(written, tangent, output_dot)
    return result, tangent


def _source_rows(
    rows: int, offsets: Int[Array, " slices"], sizes: Int[Array, " slices"], source_offsets: Int[Array, " slices"]
) -> tuple[Int[Array, " rows"], Bool[Array, " rows"]]:
    """Returns the source of each row of a buffer that disjoint slices are copied into, and whether it is written."""
    starts, sizes, source_offsets = lax.sort((jnp.where(sizes > 0, offsets, rows), sizes, source_offsets))
    row = jnp.arange(rows)
    owner = jnp.maximum(jnp.searchsorted(starts, row, side="right", method="scan_unrolled") - 1, 0)
    within = row - starts[owner]
    return source_offsets[owner] + within, (within >= 0) & (within < sizes[owner])


def _select_rows(chosen: Bool[Array, " rows"], x: Array, otherwise: Array) -> Array:
    return jnp.where(jnp.expand_dims(chosen, range(1, x.ndim)), x, otherwise)


def _copy_slices(source: Array, source_offsets: Array, sizes: Array, target: Array, offsets: Array) -> Array:
    source_row, written = _source_rows(len(target), offsets, sizes, source_offsets)
    return _select_rows(written, jnp.take(source, source_row, axis=0, mode="clip"), target)


def _emulate(operand: Array, output: Array, slices: Slices, peers: _Peers) -> Array:
    everyone = lax.all_gather(operand, tiled=True, **peers._asdict())
    sender = jnp.arange(slices.recv_sizes.size) // (slices.recv_sizes.size // peers.size)
    source_offsets = sender * len(operand) + peers.swap(slices.input_offsets)
    return _copy_slices(everyone, source_offsets, slices.recv_sizes, output, peers.swap(slices.output_offsets))


def padded_all_to_all(
    operand: Shaped[Array, "n ..."], slices: Slices, output_rows: int, rows_per_peer: int, axis_name: AxisName
) -> Shaped[Array, "output_rows ..."]:
    """A ragged all-to-all into zeros, by a dense `all_to_all`. No device may send a peer more than `rows_per_peer`."""
    peers = _Peers(axis_name)

    def packed_offsets(sizes: Array) -> Array:
        sizes = sizes.reshape(peers.size, -1)
        return (jnp.cumsum(sizes, axis=1) - sizes + rows_per_peer * jnp.arange(peers.size)[:, None]).ravel()

    packed, output = (
        jnp.zeros((rows, *operand.shape[1:]), operand.dtype) for rows in (peers.size * rows_per_peer, output_rows)
    )
    packed = _copy_slices(operand, slices.input_offsets, slices.send_sizes, packed, packed_offsets(slices.send_sizes))
    arrived, landing = peers.swap(packed), peers.swap(slices.output_offsets)
    return _copy_slices(arrived, packed_offsets(slices.recv_sizes), slices.recv_sizes, output, landing)
