"""Puts JAX's real `ragged_all_to_all` primitive on CPU, so that its own transpose rule can be tested there."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax
from jax._src.lax.parallel import ragged_all_to_all_p
from jax.interpreters import mlir

from moe.ops import all_to_all


def slice_by_slice(operand, output, input_offsets, send_sizes, output_offsets, recv_sizes, *, axis_name, **_):
    """What the primitive is documented to do. Shares no code with the emulation."""
    operands, starts, sizes, targets = lax.all_gather((operand, input_offsets, send_sizes, output_offsets), axis_name)
    per_peer = len(input_offsets) // len(operands)
    row = jnp.arange(len(output))
    for sender in range(len(operands)):
        for piece in range(per_peer):
            i = lax.axis_index(axis_name) * per_peer + piece
            within = row - targets[sender, i]
            hit = jnp.expand_dims((within >= 0) & (within < sizes[sender, i]), range(1, output.ndim))
            output = jnp.where(hit, operands[sender][within + starts[sender, i]], output)
    return output


mlir.register_lowering(ragged_all_to_all_p, mlir.lower_fun(slice_by_slice, multiple_results=False), platform="cpu")


@contextlib.contextmanager
def real_primitive():
    def bind(operand, output, slices, peers):
        return lax.ragged_all_to_all(operand, output, *slices, **peers._asdict())

    jax.clear_caches()
    with mock.patch.object(all_to_all, "_emulate", side_effect=bind) as spy:
        yield
    jax.clear_caches()
    assert spy.called
