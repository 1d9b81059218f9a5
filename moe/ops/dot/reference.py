"""The reference of ragged dot, and its sample operands."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from moe.ops.dot import ragged_dot, tiled
from moe.ops.sample import AnyArray, Sample, normal


def _groups(sizes: Int[AnyArray, " g"]) -> list[slice]:
    return list(map(slice, sizes.cumsum() - sizes, sizes.cumsum()))


def matmul(lhs: Float[AnyArray, "m k"], rhs: Float[AnyArray, "g k n"], sizes: Int[AnyArray, " g"]) -> AnyArray:
    """Multiplies NumPy's arrays in a loop over the groups, and JAX's by `tiled`, which is checked against that loop."""
    if not isinstance(lhs, np.ndarray):
        return tiled.matmul(lhs, jnp.asarray(rhs), jnp.asarray(sizes), transpose_rhs=False)
    live = np.concatenate([lhs[group] @ matrix for group, matrix in zip(_groups(sizes), rhs, strict=True)])
    return np.pad(live, [(0, len(lhs) - len(live)), (0, 0)])


def outer(lhs: Float[AnyArray, "m k"], rhs: Float[AnyArray, "m n"], sizes: Int[AnyArray, " g"]) -> AnyArray:
    if not isinstance(lhs, np.ndarray):
        return tiled.outer(lhs, jnp.asarray(rhs), jnp.asarray(sizes))
    return np.stack([lhs[group].T @ rhs[group] for group in _groups(sizes)])


def _reference(sizes: AnyArray, grad: AnyArray, lhs: AnyArray, rhs: AnyArray) -> list[AnyArray]:
    return [matmul(lhs, rhs, sizes), matmul(grad, rhs.mT, sizes), outer(lhs, grad, sizes)]


def _op(implementation: str, sizes: Array, lhs: Array, rhs: Array) -> Array:
    return ragged_dot(lhs, rhs, sizes, implementation)


def sample(dtype: str, sizes: Int[np.ndarray, " g"], k: int, n: int, *, dead_rows: int = 0) -> Sample:
    """Returns operands for groups of these `sizes`. The `dead_rows` after them hold NaN."""
    live = sizes.sum()
    lhs, rhs, grad = normal(dtype, (live + dead_rows, k), (len(sizes), k, n), (live + dead_rows, n))
    lhs[live:] = grad[live:] = np.nan
    return Sample(_op, _reference, sizes.astype(np.int32), grad, {"lhs": lhs, "rhs": rhs})
