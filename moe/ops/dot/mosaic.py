"""Ragged products on JAX's own Mosaic GPU kernels for Hopper, padded and masked to keep our contract."""

import contextlib
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas.ops.gpu import ragged_dot_mgpu, transposed_ragged_dot_mgpu
from jaxtyping import Array, Float, Int

from moe.errors import UsageError
from moe.ops.dot.xla import zero_dead_rows

_BLOCK, _DEPTH = 128, 64
_OPTIONS: dict[str, Any] = {
    "block_m": _BLOCK,
    "block_n": _BLOCK,
    "block_k": _DEPTH,
    "max_concurrent_steps": 4,
    "grid_block_n": 4,
}
_H100_CORES = 132


def _pad(x: Array, *multiples: int) -> Array:
    return jnp.pad(x, [(0, -size % multiple) for size, multiple in zip(x.shape, multiples, strict=True)])


def _tracing(interpret: bool) -> contextlib.AbstractContextManager[object]:
    if not interpret:
        return contextlib.nullcontext()
    if jax.__version_info__ < (0, 11, 2):
        raise UsageError(f"implementation='mosaic_interpret' needs JAX 0.11.2 or later, not {jax.__version__}.")
    return plgpu.force_gpu_interpret_mode()  # type: ignore[attr-defined]


def _transposed_kernel(interpret: bool) -> Callable[..., Array]:
    """It asks the default device for its core count. Where that is a CPU, a private copy of it is told the count."""
    kernel = transposed_ragged_dot_mgpu.transposed_ragged_dot
    if hasattr(jax.devices()[0], "core_count"):
        return kernel
    card = types.SimpleNamespace(core_count=2 if interpret else _H100_CORES)
    jax_with_card = types.SimpleNamespace(**vars(jax) | {"devices": lambda: [card]})
    return types.FunctionType(kernel.__code__, kernel.__globals__ | {"jax": jax_with_card})


def matmul(
    lhs: Float[Array, "m k"],
    rhs: Float[Array, "g _ _"],
    group_sizes: Int[Array, " g"],
    *,
    transpose_rhs: bool,
    interpret: bool = False,
) -> Float[Array, "m n"]:
    rows, columns = lhs.shape[0], rhs.shape[1 if transpose_rhs else 2]
    lhs = _pad(lhs, _BLOCK, _DEPTH)
    rhs = _pad(rhs, 1, _BLOCK, _DEPTH) if transpose_rhs else _pad(rhs, 1, _DEPTH, _BLOCK)
    with _tracing(interpret):
        out = ragged_dot_mgpu.ragged_dot(lhs, rhs, group_sizes=group_sizes, transpose_rhs=transpose_rhs, **_OPTIONS)
    # The kernel leaves dead rows unwritten.
    return zero_dead_rows(out[:rows, :columns], group_sizes)


def outer(
    lhs: Float[Array, "m k"], rhs: Float[Array, "m n"], group_sizes: Int[Array, " g"], *, interpret: bool = False
) -> Float[Array, "g k n"]:
    # The kernel masks by multiplying, which would let a dead row's NaN through.
    left, right = (_pad(zero_dead_rows(x, group_sizes), _DEPTH, _BLOCK) for x in (lhs, rhs))
    with _tracing(interpret):
        out = _transposed_kernel(interpret)(left, right, group_sizes=group_sizes, **_OPTIONS)
    return out[:, : lhs.shape[1], : rhs.shape[1]]
