"""`ragged_dot`: its contract, its gradients and the choice of back end.

A back end is a module with two functions, which are each other's derivatives:

    matmul(lhs[m, k], rhs[g, k, n], group_sizes, transpose_rhs) -> [m, n]   (rhs is [g, n, k] if transposed)
    outer(lhs[m, k], rhs[m, n], group_sizes) -> [g, k, n]                   (lhs.T @ rhs over each group's rows)
"""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from moe import sharding
from moe.errors import UsageError, check_choice
from moe.ops.cards import live_compute_capability
from moe.ops.varying import match_varying

IMPLEMENTATIONS = ("tiled", "triton", "mosaic", "xla", "triton_interpret", "mosaic_interpret")


def default_implementation(platform: str) -> str:
    # XLA has no Triton for cards before Ampere.
    if platform == "cuda" and (live_compute_capability() or 8) >= 8:
        return "triton"
    return "xla" if platform == "tpu" else "tiled"


def ragged_dot(
    lhs: Float[ArrayLike, "m k"],
    rhs: Float[ArrayLike, "g k n"],
    group_sizes: Int[ArrayLike, " g"],
    implementation: str | None = None,
) -> Float[Array, "m n"]:
    """Multiplies each run of `group_sizes[i]` rows of `lhs` by `rhs[i]`, accumulating in float32.

    Work follows `sum(group_sizes)`. Rows past that sum come out zero, and what they hold reaches no gradient.
    Groups are cut off at the end of `lhs`, and a negative size counts as zero.

    Args:
      implementation: `None` picks by the platform being compiled for: "triton" on CUDA from Ampere on, "xla" on TPU,
        otherwise "tiled". "mosaic" is for Hopper GPUs. "triton_interpret" and "mosaic_interpret" run those kernels
        slowly on any device. A named implementation runs or raises.
    """
    if implementation is not None:
        check_choice("implementation", implementation, IMPLEMENTATIONS)
    lhs, rhs, group_sizes = jnp.asarray(lhs), jnp.asarray(rhs), jnp.asarray(group_sizes)
    if (lhs.ndim, rhs.ndim) != (2, 3) or lhs.shape[1] != rhs.shape[1] or group_sizes.shape != rhs.shape[:1]:
        raise UsageError(
            "ragged_dot needs lhs [rows, k], rhs [groups, k, n] and group_sizes [groups], "
            f"got {list(lhs.shape)}, {list(rhs.shape)} and {list(group_sizes.shape)}."
        )
    if not jnp.issubdtype(group_sizes.dtype, jnp.integer):
        raise UsageError(f"group_sizes must hold integers, got {group_sizes.dtype}.")
    if not jnp.issubdtype(jnp.result_type(lhs, rhs), jnp.floating):
        raise UsageError(f"ragged_dot multiplies floating-point arrays, got {lhs.dtype} and {rhs.dtype}.")
    return _ragged_dot(lhs, rhs, group_sizes, implementation)


def _sizes_within(group_sizes: Int[Array, " g"], rows: int) -> Int[Array, " g"]:
    """Cuts groups off at the last row: the kernels index memory by these sizes."""
    ends = jnp.minimum(jnp.cumsum(jnp.clip(group_sizes.astype(jnp.int32), 0, rows)), rows)
    return ends - jnp.pad(ends[:-1], (1, 0))


# Outside jit, a loop or kernel would compile again at every call.
@functools.partial(jax.jit, static_argnums=3)
def _ragged_dot(lhs: Array, rhs: Array, group_sizes: Array, implementation: str | None) -> Array:
    like_lhs = jax.P(*jax.typeof(lhs).sharding.spec[:1])
    return sharding.with_auto_axes(functools.partial(_product, implementation), like_lhs)(lhs, rhs, group_sizes)


def _product(implementation: str | None, lhs: Array, rhs: Array, group_sizes: Array) -> Array:
    dtype = jnp.result_type(lhs, rhs)
    if not lhs.size or not rhs.size:
        return jnp.zeros((lhs.shape[0], rhs.shape[2]), dtype)
    # Outside the custom VJP, so that JAX itself sums the gradient of a weight that `shard_map` replicates.
    lhs, rhs, group_sizes = match_varying(lhs.astype(dtype), rhs.astype(dtype), _sizes_within(group_sizes, len(lhs)))
    return _matmul(lhs, rhs, group_sizes, False, implementation)


def _back_end(implementation: str) -> Any:
    try:
        return importlib.import_module(f"moe.ops.dot_{implementation.removesuffix('_interpret')}")
    except ImportError as error:
        raise UsageError(
            f"implementation={implementation!r} is not available in JAX {jax.__version__}: {error}. "
            "implementation='tiled' runs everywhere."
        ) from error


def _run(product: str, implementation: str | None, *operands: Array, **options: bool) -> Array:
    if implementation is not None:
        if implementation.endswith("_interpret"):
            options["interpret"] = True
        return getattr(_back_end(implementation), product)(*operands, **options)

    branches = {p: functools.partial(_run, product, default_implementation(p), **options) for p in ("cuda", "tpu")}
    try:
        _back_end(default_implementation("cuda"))
    except UsageError:
        # Every branch is traced on every platform, and a CPU user has no need of the missing kernels.
        if jax.default_backend() == "gpu":
            raise
        del branches["cuda"]
    return lax.platform_dependent(*operands, default=functools.partial(_run, product, "tiled", **options), **branches)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _matmul(lhs: Array, rhs: Array, group_sizes: Array, transpose_rhs: bool, implementation: str | None) -> Array:
    return _run("matmul", implementation, lhs, rhs, group_sizes, transpose_rhs=transpose_rhs)


def _matmul_backward(transpose_rhs: bool, implementation: str | None, saved: Any, grad: Array) -> Any:
    lhs, rhs, group_sizes = saved
    pair = (grad, lhs) if transpose_rhs else (lhs, grad)
    lhs_grad = _matmul(grad, rhs, group_sizes, not transpose_rhs, implementation)
    return lhs_grad, _outer(*pair, group_sizes, implementation), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _outer(lhs: Array, rhs: Array, group_sizes: Array, implementation: str | None) -> Array:
    return _run("outer", implementation, lhs, rhs, group_sizes)


def _outer_backward(implementation: str | None, saved: Any, grad: Array) -> Any:
    lhs, rhs, group_sizes = saved
    lhs_grad = _matmul(rhs, grad, group_sizes, True, implementation)
    return lhs_grad, _matmul(lhs, grad, group_sizes, False, implementation), None


_matmul.defvjp(lambda *args: (_matmul(*args), args[:3]), _matmul_backward)
_outer.defvjp(lambda *args: (_outer(*args), args[:3]), _outer_backward)
