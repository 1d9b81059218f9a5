"""`ragged_dot`: its contract and its derivatives.

A back end is a module with two functions:

    matmul(lhs[m, k], rhs[g, k, n], group_sizes, transpose_rhs) -> [m, n]   (rhs is [g, n, k] if transposed)
    outer(lhs[m, k], rhs[m, n], group_sizes) -> [g, k, n]                   (lhs.T @ rhs over each group's rows)
"""

import functools

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike, Float, Int

from moe import sharding
from moe.errors import UsageError
from moe.ops import primitive
from moe.ops.back_ends import BackEnd, Problem
from moe.ops.counting import counted_as
from moe.ops.primitive import Target
from moe.ops.table import RAGGED_DOT
from moe.ops.varying import match_varying, zeros_like


def ragged_dot(
    lhs: Float[ArrayLike, "m k"],
    rhs: Float[ArrayLike, "g k n"],
    group_sizes: Int[ArrayLike, " g"],
    implementation: str | None = None,
) -> Float[Array, "m n"]:
    """Multiplies each run of `group_sizes[i]` rows of `lhs` by `rhs[i]`, accumulating in float32.

    Work follows `sum(group_sizes)`. Rows past that sum come out zero, and what they hold reaches no gradient.
    Groups are cut off at the end of `lhs`, and a negative size counts as zero.

    It is the grouped product of MegaBlocks (Gale et al., arXiv 2211.15841).

    Args:
      implementation: `None` picks by the platform being compiled for: "native" on CPU, "triton" on CUDA from Ampere
        on, "xla" on TPU, otherwise "tiled". Hopper GPUs take "mosaic" where `moe tune` found it faster, or JAX has no
        Triton. "triton_interpret" and "mosaic_interpret" run those kernels slowly on any device. A named
        implementation runs or raises.

    Returns:
      `[m, n]`, for `lhs` of `[m, k]` and `rhs` of `[groups, k, n]`.

    Example:
      out = moe.ops.ragged_dot(jnp.ones((6, 4)), jnp.ones((2, 4, 8)), group_sizes=jnp.array([2, 3]))
    """
    RAGGED_DOT.check_name(implementation)
    lhs, rhs, group_sizes = jnp.asarray(lhs), jnp.asarray(rhs), jnp.asarray(group_sizes)
    if (lhs.ndim, rhs.ndim) != (2, 3) or lhs.shape[1] != rhs.shape[1] or group_sizes.shape != rhs.shape[:1]:
        raise UsageError(
            "ragged_dot needs lhs [rows, k], rhs [groups, k, n] and group_sizes [groups], "
            f"got {list(lhs.shape)}, {list(rhs.shape)} and {list(group_sizes.shape)}."
        )
    if not jnp.issubdtype(jnp.result_type(lhs, rhs), jnp.floating):
        raise UsageError(f"ragged_dot multiplies floating-point arrays, got {lhs.dtype} and {rhs.dtype}.")
    return _ragged_dot(lhs, rhs, group_sizes, implementation)


def sizes_within(group_sizes: Int[Array, " g"], rows: int) -> Int[Array, " g"]:
    """Cuts groups off at the last row: the GPU kernels index memory by these sizes."""
    if not jnp.issubdtype(group_sizes.dtype, jnp.integer):
        raise UsageError(f"group_sizes must hold integers, got {group_sizes.dtype}.")
    sizes = jnp.clip(group_sizes.astype(jnp.int32), 0, rows)
    ends = jnp.minimum(jnp.cumsum(sizes, dtype=jnp.int32), rows)
    return ends - jnp.pad(ends[:-1], (1, 0))


# Outside jit, a loop or kernel would compile again at every call.
@counted_as(lambda lhs, rhs, *_: lhs @ rhs[0])
@functools.partial(jax.jit, static_argnums=3)
def _ragged_dot(lhs: Array, rhs: Array, group_sizes: Array, implementation: str | None) -> Array:
    def multiply(lhs: Array, rhs: Array, group_sizes: Array) -> Array:
        dtype, group_sizes = jnp.result_type(lhs, rhs), sizes_within(group_sizes, lhs.shape[0])
        if not lhs.size or not rhs.size:
            return jnp.zeros((lhs.shape[0], rhs.shape[2]), dtype)
        # Outside our own rules, so that JAX itself sums the gradient of a weight that `shard_map` replicates.
        lhs, rhs, group_sizes = match_varying((lhs.astype(dtype), rhs.astype(dtype), group_sizes))
        return _product("out", implementation, {"lhs": lhs, "rhs": rhs}, group_sizes)

    like_lhs = jax.P(*jax.typeof(lhs).sharding.spec[:1])
    return sharding.with_auto_axes(multiply, like_lhs)(lhs, rhs, group_sizes)


# Of the three arrays "lhs", "rhs" and "out", any two make a product that is shaped like the third.
# Those three products are each other's gradients.
Factors = dict[str, Array]


def _run(back_end: BackEnd, wanted: str, factors: Factors, group_sizes: Array) -> Array:
    if wanted == "rhs":
        return RAGGED_DOT.function(back_end, "outer")(factors["lhs"], factors["out"], group_sizes)
    rows = factors["lhs" if wanted == "out" else "out"]
    return RAGGED_DOT.function(back_end, "matmul")(rows, factors["rhs"], group_sizes, transpose_rhs=wanted == "lhs")


def _shapes(wanted: str, factors: Factors, group_sizes: Array) -> Array:
    if wanted == "rhs":
        return zeros_like(factors["lhs"], (group_sizes.size, factors["lhs"].shape[1], factors["out"].shape[1]))
    rows = factors["lhs" if wanted == "out" else "out"]
    return zeros_like(rows, (rows.shape[0], factors["rhs"].shape[2 if wanted == "out" else 1]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _product(wanted: str, implementation: str | None, factors: Factors, group_sizes: Array) -> Array:
    like = _shapes(wanted, factors, group_sizes)
    _, k, n = (like if wanted == "rhs" else factors["rhs"]).shape
    dtype = like.dtype.name

    def run(target: Target, factors: Factors, group_sizes: Array) -> Array:
        back_end = RAGGED_DOT.choose(implementation, Problem(target.platform, dtype, target.is_exported, (k, n)))
        return _run(back_end, wanted, factors, group_sizes)

    reference = functools.partial(_product, wanted, implementation)
    return primitive.kernel("ragged_dot", run, reference, factors, group_sizes, like=like)


@functools.partial(_product.defjvp, symbolic_zeros=True)
def _product_jvp(
    wanted: str, implementation: str | None, primals: tuple[Factors, Array], tangents: tuple[Factors, Array]
) -> tuple[Array, Array]:
    factors, group_sizes = primals
    out = _product(wanted, implementation, factors, group_sizes)

    def product_with(given: str, wanted: str, constants: tuple[Factors, Array], array: Array) -> Array:
        other, group_sizes = constants
        return _product(wanted, implementation, other | {given: array}, group_sizes)

    def term(name: str, tangent: Array) -> Array:
        other = {key: factor for key, factor in factors.items() if key != name}
        apply = functools.partial(product_with, name, wanted)
        transpose = functools.partial(product_with, wanted, name)
        return primitive.linear("ragged_dot", apply, transpose, (other, group_sizes), tangent, like=out)

    terms = [term(name, tangent) for name, tangent in tangents[0].items() if not isinstance(tangent, SymbolicZero)]
    return out, functools.reduce(jnp.add, terms)
