"""Causal attention in plain JAX: block by block with an online softmax (Dao et al.'s FlashAttention)."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from moe.ops.attention.operands import MASKED, Gradients, Inputs, Results, Visibility, is_visible
from moe.ops.precision import wide_dot, wide_type

BLOCK = 256

Carry = TypeVar("Carry")
Tree = TypeVar("Tree")

# Inside this file, queries are [blocks, batch, kv_heads, share, block, dim]; keys and values have no `share` axis.


def _split(x: Array, axis: int) -> Array:
    """Cuts the sequence axis into blocks. The padding comes after every real token, so causality hides it."""
    seq = x.shape[axis]
    blocks = -(-seq // BLOCK)
    x = jnp.pad(x, [(0, -seq % blocks if i == axis else 0) for i in range(x.ndim)])
    return jnp.moveaxis(x.reshape(*x.shape[:axis], blocks, -1, *x.shape[axis + 1 :]), axis, 0)


def _split_queries(x: Array, kv_heads: int) -> Array:
    batch, seq, _, dim = x.shape
    return _split(x.swapaxes(1, 2).reshape(batch, kv_heads, -1, seq, dim), 3)


def _split_inputs(inputs: Inputs) -> Inputs:
    query, key, value, seen = inputs
    return Inputs(
        _split_queries(query, key.shape[2]),
        _split(key.swapaxes(1, 2), 2),
        _split(value.swapaxes(1, 2), 2),
        jax.tree.map(lambda x: _split(x, 1), seen),
    )


def _join(x: Array, seq: int) -> Array:
    """Joins blocks back into [batch, seq, heads, dim]."""
    blocks, batch, *_, block, dim = x.shape
    return jnp.moveaxis(x, 0, -3).reshape(batch, -1, blocks * block, dim).swapaxes(1, 2)[:, :seq]


def _by_sequence(f: Callable[..., Tree], inputs: Inputs, *others: Results) -> Tree:
    """Calls `f`, with segments on one sequence at a time, since each has its own blocks to skip."""
    if not inputs.seen.has_segments or inputs.query.shape[1] <= BLOCK:
        return f(inputs, *others)
    singles = jax.tree.map(lambda x: x[:, None], (inputs, *others))
    return jax.tree.map(lambda x: x[:, 0], lax.map(lambda one: f(*one), singles))


def forward(inputs: Inputs) -> Results:
    def attend(inputs: Inputs) -> Results:
        return jax.tree.map(functools.partial(_join, seq=inputs.query.shape[1]), _forward(*_split_inputs(inputs)))

    return _by_sequence(attend, inputs)


def backward(inputs: Inputs, results: Results, result_grads: Results) -> Gradients:
    def pull_back(inputs: Inputs, *others: Results) -> Gradients:
        _, seq, kv_heads, _ = inputs.key.shape
        others = jax.tree.map(functools.partial(_split_queries, kv_heads=kv_heads), others)
        return jax.tree.map(functools.partial(_join, seq=seq), _backward(_split_inputs(inputs), *others))

    return _by_sequence(pull_back, inputs, results, result_grads)


def largest_scores(inputs: Inputs) -> Float[Array, "batch seq heads 1"]:
    """Returns the largest logit that each query sees."""
    query, key, _, seen = _split_inputs(inputs)

    def visit(peak: Array, i: Array, j: Array, scores: Array) -> Array:
        return _put(peak, i, jnp.maximum(peak[i], scores.max(-1, keepdims=True)))

    start = jnp.full_like(query[..., :1], MASKED, wide_type(query))
    return _join(_for_each_pair(visit, start, query, key, seen), inputs.query.shape[1])


def _pairs(blocks: int, reach: Int[Array, "blocks batch block"] | None) -> tuple[Array, Array, Array | int]:
    """Returns the blocks of queries and of keys between which anything is visible, and the number of such pairs."""
    rows, columns = map(jnp.asarray, np.tril_indices(blocks))
    if reach is None:
        return rows, columns, len(rows)
    # No query reaches further back than the first of its block.
    size = reach.shape[-1]
    is_needed = (rows - columns - 1) * size < reach[rows, :, 0].max(1)
    (order,) = jnp.nonzero(is_needed, size=len(rows))
    return rows[order], columns[order], is_needed.sum()


def _for_each_pair(visit: Callable[..., Carry], carry: Carry, query: Array, key: Array, seen: Visibility) -> Carry:
    """Folds `visit(carry, i, j, scores)` over the pairs of blocks."""
    (rows, columns, count), size = _pairs(len(query), seen.reach), key.shape[-2]

    def step(index: Array, carry: Carry) -> Carry:
        i, j = rows[index], columns[index]
        real = None if seen.real is None else seen.real[j][:, None, None, None]
        reach = None if seen.reach is None else seen.reach[i][:, None, None, :, None]
        visible = is_visible((i - j) * size + jnp.arange(size)[:, None] - jnp.arange(size), real, reach)
        scores = wide_dot("bhgqd,bhkd->bhgqk", query[i], key[j]) * query.shape[-1] ** -0.5
        return visit(carry, i, j, jnp.where(visible, scores, MASKED))

    return lax.fori_loop(0, count, step, carry)


def _put(blocks: Array, index: Array, block: Array) -> Array:
    return lax.dynamic_update_index_in_dim(blocks, block, index, 0)


def _forward(query: Array, key: Array, value: Array, seen: Visibility) -> Results:
    def visit(carry: tuple[Array, Array, Array], i: Array, j: Array, scores: Array) -> tuple[Array, Array, Array]:
        peak, total, out = carry
        new_peak = jnp.maximum(peak[i], scores.max(-1, keepdims=True))
        fade, weights = jnp.exp(peak[i] - new_peak), jnp.exp(scores - new_peak)
        new_out = fade * out[i] + wide_dot("bhgqk,bhkd->bhgqd", weights.astype(value.dtype), value[j])
        new_total = fade * total[i] + weights.sum(-1, keepdims=True)
        return _put(peak, i, new_peak), _put(total, i, new_total), _put(out, i, new_out)

    out = jnp.zeros_like(query, wide_type(query))
    peak, total, out = _for_each_pair(visit, (out[..., :1] + MASKED, out[..., :1], out), query, key, seen)
    return Results((out / total).astype(query.dtype), peak + jnp.log(total))


def _backward(inputs: Inputs, results: Results, result_grads: Results) -> tuple[Array, ...]:
    query, key, value, seen = inputs
    out, log_total = results
    grad, log_total_grad = result_grads
    expected = (grad.astype(log_total.dtype) * out).sum(-1, keepdims=True) - log_total_grad

    def visit(grads: tuple[Array, ...], i: Array, j: Array, scores: Array) -> tuple[Array, ...]:
        probs = jnp.exp(scores - log_total[i])
        score_grad = probs * (wide_dot("bhgqd,bhkd->bhgqk", grad[i], value[j]) - expected[i]) * query.shape[-1] ** -0.5
        probs, score_grad = probs.astype(query.dtype), score_grad.astype(query.dtype)
        return (
            _put(grads[0], i, grads[0][i] + wide_dot("bhgqk,bhkd->bhgqd", score_grad, key[j])),
            _put(grads[1], j, grads[1][j] + wide_dot("bhgqd,bhgqk->bhdk", query[i], score_grad).mT),
            _put(grads[2], j, grads[2][j] + wide_dot("bhgqd,bhgqk->bhdk", grad[i], probs).mT),
        )

    grads = _for_each_pair(visit, tuple(jnp.zeros_like(x, wide_type(x)) for x in (query, key, value)), query, key, seen)
    return tuple(g.astype(query.dtype) for g in grads)
