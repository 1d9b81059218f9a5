"""Causal grouped-query attention.

A back end other than cuDNN is a module with two functions, on the types of `operands.py`:

    forward(inputs) -> Results
    backward(inputs, results, result_grads) -> Gradients
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe.errors import UsageError
from moe.ops import cards
from moe.ops.attention import plain
from moe.ops.attention.operands import Inputs, Results, Visibility, reach
from moe.ops.back_ends import Problem
from moe.ops.derivatives import with_kernels
from moe.ops.precision import wide_type
from moe.ops.primitive import Target
from moe.ops.table import ATTENTION, CUDNN
from moe.ops.varying import match_varying, zeros_like


@functools.partial(jax.jit, static_argnames=("window", "implementation"))
def causal_attention(
    query: Float[Array, "batch seq heads dim"],
    key: Float[Array, "batch seq kv_heads dim"],
    value: Float[Array, "batch seq kv_heads dim"],
    mask: Bool[Array, "batch seq"] | None = None,
    segment_ids: Int[Array, "batch seq"] | None = None,
    sinks: Float[Array, " heads"] | None = None,
    *,
    window: int | None = None,
    implementation: str | None = None,
) -> Float[Array, "batch seq heads dim"]:
    """Each token attends to itself and to the earlier tokens of its segment where `mask` is true.

    Args:
      sinks: A logit per head that joins each softmax and carries no value.
      window: How many tokens a query sees, itself included.
    """
    ATTENTION.check_name(implementation)
    _check_operands(query, key, value)
    is_plain = mask is None and segment_ids is None and sinks is None
    seq, head_dim = query.shape[1], query.shape[3]
    problem = Problem(cards.expected_platform(), query.dtype.name, seq=seq, head_dim=head_dim, is_plain=is_plain)

    def by_our_kernels() -> Array:
        seen = Visibility(mask, reach(query.shape[:2], segment_ids, window), has_segments=segment_ids is not None)
        out, log_total = _attend(match_varying(Inputs(query, key, value, seen)), implementation, problem)
        return out if sinks is None else (out * jax.nn.sigmoid(log_total - sinks[:, None])).astype(out.dtype)

    cudnn = functools.partial(by_cudnn, query, key, value, window)
    if implementation == CUDNN.name:
        ATTENTION.choose(implementation, problem)
        return cudnn()
    if implementation is None and problem.platform == "cuda" and ATTENTION.choose(None, problem) is CUDNN:
        return lax.platform_dependent(cuda=cudnn, default=by_our_kernels)
    return by_our_kernels()


def by_cudnn(
    query: Float[Array, "b s h d"], key: Float[Array, "b s kv d"], value: Float[Array, "b s kv d"], window: int | None
) -> Float[Array, "b s h d"]:
    """Calls cuDNN, which brings its own gradient in place of a forward and a backward kernel."""
    seq = query.shape[1]
    local = (window - 1, 0) if window and window < seq else None
    # JAX refuses its gradient at an odd length. No token sees one that is added at the end.
    even = [jnp.pad(x, [(0, 0), (0, seq % 2), (0, 0), (0, 0)]) for x in (query, key, value)]
    return jax.nn.dot_product_attention(*even, is_causal=True, local_window_size=local, implementation="cudnn")[:, :seq]


def _check_operands(query: Array, key: Array, value: Array) -> None:
    """Refuses shapes and types that do not match, since the kernels index memory by them."""
    batch, seq, heads, dim = query.shape
    if key.shape != value.shape or key.shape != (batch, seq, key.shape[2], dim) or heads % key.shape[2]:
        raise UsageError(f"Queries of {query.shape} do not go with keys of {key.shape} and values of {value.shape}.")
    if not query.dtype == key.dtype == value.dtype:
        raise UsageError(f"Queries, keys and values need one type, got {query.dtype}, {key.dtype} and {value.dtype}.")


def _attend(inputs: Inputs, implementation: str | None, problem: Problem) -> Results:
    def kernel(name: str, target: Target) -> Callable:
        compiled_for = dataclasses.replace(problem, platform=target.platform, is_exported=target.is_exported)
        back_end = ATTENTION.without(CUDNN.name).choose(implementation, compiled_for)
        return ATTENTION.function(back_end, name)

    def forward(target: Target, inputs: Inputs, saves: bool) -> tuple[Results, Results]:
        results = kernel("forward", target)(inputs)
        return results, results

    def backward(target: Target, inputs: Inputs, results: Results, result_grads: Results, wanted: Inputs) -> Inputs:
        query_grad, key_grad, value_grad = kernel("backward", target)(inputs, results, result_grads)
        return Inputs(query_grad, key_grad, value_grad, inputs.seen)

    def shapes(inputs: Inputs) -> tuple[Results, Results]:
        query = inputs.query
        results = Results(zeros_like(query, query.shape), zeros_like(query, (*query.shape[:3], 1), wide_type(query)))
        return results, results

    return with_kernels("attention", plain.attend, forward, backward, shapes, inputs)
