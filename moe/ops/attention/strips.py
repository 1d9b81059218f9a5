"""Causal attention for short sequences in plain JAX: one sequence at a time, in strips of queries that stay in cache.

Each strip sees only the keys up to its end, which skips nearly half of the score matrix.
"""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from moe.ops.attention.operands import MASKED, Gradients, Inputs, Results, Visibility, is_visible
from moe.ops.precision import wide_dot

# Inside this file arrays are [kv_heads, rows, dim]. The queries that share a key head are consecutive rows.


def _heads_first(x: Array, kv_heads: int) -> Array:
    batch, seq, _, dim = x.shape
    return x.reshape(batch, seq, kv_heads, -1).swapaxes(1, 2).reshape(batch, kv_heads, -1, dim)


def _heads_last(x: Array, seq: int) -> Array:
    batch, kv_heads, _, dim = x.shape
    return x.reshape(batch, kv_heads, seq, -1).swapaxes(1, 2).reshape(batch, seq, -1, dim)


def forward(inputs: Inputs) -> Results:
    _, seq, kv_heads, _ = inputs.key.shape
    operands = [_heads_first(x, kv_heads) for x in inputs[:3]]
    out, log_total = lax.map(lambda one: _forward_one(*one), (*operands, inputs.seen))
    return Results(_heads_last(out, seq), _heads_last(log_total, seq))


def backward(inputs: Inputs, results: Results, result_grads: Results) -> Gradients:
    _, seq, kv_heads, _ = inputs.key.shape
    operands, *rest = jax.tree.map(lambda x: _heads_first(x, kv_heads), (inputs[:3], results, result_grads))
    query_grad, key_grad, value_grad = lax.map(lambda one: _backward_one(*one), (*operands, inputs.seen, *rest))
    return _heads_last(query_grad, seq), _heads_last(key_grad.mT, seq), _heads_last(value_grad.mT, seq)


def _strips(query: Array, key: Array, seen: Visibility) -> Iterator[tuple[slice, int, Array]]:
    """Yields each strip's rows, how many keys it sees, and its scores."""
    seq, share = key.shape[1], query.shape[1] // key.shape[1]
    height = 64 if seq <= 128 else max(128, -(-seq // 8))
    for start in range(0, seq, height):
        end = min(start + height, seq)
        rows = slice(start * share, end * share)
        distance = jnp.arange(rows.start, rows.stop)[:, None] // share - jnp.arange(end)
        scores = wide_dot("hqd,hkd->hqk", query[:, rows], key[:, :end]) * query.shape[-1] ** -0.5
        real = None if seen.real is None else seen.real[:end]
        reach = None if seen.reach is None else seen.reach[start:end].repeat(share)[:, None]
        yield rows, end, jnp.where(is_visible(distance, real, reach), scores, MASKED)


def _forward_one(query: Array, key: Array, value: Array, seen: Visibility) -> tuple[Array, Array]:
    outs, log_totals = [], []
    for _, end, scores in _strips(query, key, seen):
        peak = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - peak)
        total = weights.sum(-1, keepdims=True)
        outs.append(wide_dot("hqk,hkd->hqd", weights.astype(value.dtype), value[:, :end]) / total)
        log_totals.append(peak + jnp.log(total))
    return jnp.concatenate(outs, 1).astype(query.dtype), jnp.concatenate(log_totals, 1)


def _backward_one(
    query: Array, key: Array, value: Array, seen: Visibility, results: Results, result_grads: Results
) -> list[Array]:
    def over_queries(narrow: Array, wide: Array) -> Array:
        # The barrier makes XLA transpose the narrow operand, not the scores.
        product = wide_dot("hdq,hqk->hdk", lax.optimization_barrier(narrow.mT), wide.astype(narrow.dtype))
        return jnp.pad(product, ((0, 0), (0, 0), (0, key.shape[1] - wide.shape[2])))

    out, log_total = results
    grad, log_total_grad = result_grads
    expected = (grad.astype(log_total.dtype) * out).sum(-1, keepdims=True) - log_total_grad
    query_grads, key_grads, value_grads = [], [], []
    for rows, end, scores in _strips(query, key, seen):
        probs = jnp.exp(scores - log_total[:, rows])
        prob_grad = wide_dot("hqd,hkd->hqk", grad[:, rows], value[:, :end])
        score_grad = probs * (prob_grad - expected[:, rows]) * query.shape[-1] ** -0.5
        query_grads.append(wide_dot("hqk,hkd->hqd", score_grad.astype(key.dtype), key[:, :end]))
        key_grads.append(over_queries(query[:, rows], score_grad))
        value_grads.append(over_queries(grad[:, rows], probs))
    key_grad, value_grad = (functools.reduce(jnp.add, parts) for parts in (key_grads, value_grads))
    return [g.astype(query.dtype) for g in (jnp.concatenate(query_grads, 1), key_grad, value_grad)]
