"""Causal attention in plain JAX: block by block with an online softmax (Dao et al.'s FlashAttention)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe.ops.tile_loop import wide_dot, wide_type

BLOCK = 256
MASKED = -1e30  # Finite, so that a block with nothing to attend to makes no NaN.

# Inside this file, queries are [batch, kv_heads, share, seq, dim]; keys and values have no `share` axis.


def _heads_first(query: Array, key: Array, value: Array) -> tuple[Array, Array, Array]:
    batch, seq, kv_heads, dim = key.shape
    return query.swapaxes(1, 2).reshape(batch, kv_heads, -1, seq, dim), key.swapaxes(1, 2), value.swapaxes(1, 2)


def _heads_last(out: Array) -> Array:
    return out.reshape(len(out), -1, *out.shape[-2:]).swapaxes(1, 2)


def is_visible(distance: Int[Array, "queries keys"], real: Bool[Array, "... keys"] | None) -> Array:
    """A token always sees itself, so that padding has something to attend to."""
    return distance >= 0 if real is None else (distance == 0) | ((distance > 0) & real)


def _scores(query: Array, key: Array, real: Bool[Array, "batch keys"] | None, lead: Int[Array, ""] | int) -> Array:
    """`lead` is how far the first query lies after the first key."""
    distance = lead + jnp.arange(query.shape[-2])[:, None] - jnp.arange(key.shape[-2])
    visible = is_visible(distance, None if real is None else real[:, None, None, None])
    return jnp.where(visible, wide_dot("bhgqd,bhkd->bhgqk", query, key) * query.shape[-1] ** -0.5, MASKED)


def blockwise_attention(
    query: Float[Array, "b s h d"], key: Float[Array, "b s kv d"], value: Float[Array, "b s kv d"], mask: Array | None
) -> Float[Array, "b s h d"]:
    seq = query.shape[1]
    blocks = -(-seq // BLOCK)
    block = -(-seq // blocks)

    def split(x: Array, axis: int) -> Array:
        # The padding comes after every real token, so causality hides it.
        x = jnp.pad(x, [(0, blocks * block - seq if i == axis else 0) for i in range(x.ndim)])
        return jnp.moveaxis(x.reshape(*x.shape[:axis], blocks, block, *x.shape[axis + 1 :]), axis, 0)

    operands = (split(x, x.ndim - 2) for x in _heads_first(query, key, value))
    out = jnp.moveaxis(_attend(*operands, None if mask is None else split(mask, 1)), 0, 3)
    return _heads_last(out.reshape(*out.shape[:3], blocks * block, -1))[:, :seq]


def _for_each_pair(visit: Any, carry: Any, query: Array, key: Array, mask: Array | None) -> Any:
    """Folds `visit(carry, i, j, scores)` over the blocks on and below the diagonal."""

    def step(carry: Any, pair: tuple[Array, Array]) -> tuple[Any, None]:
        i, j = pair
        scores = _scores(query[i], key[j], None if mask is None else mask[j], (i - j) * key.shape[-2])
        return visit(carry, i, j, scores), None

    rows, columns = np.tril_indices(len(query))
    return lax.scan(step, carry, (jnp.asarray(rows), jnp.asarray(columns)))[0]


def _put(blocks: Array, index: Array, block: Array) -> Array:
    return lax.dynamic_update_index_in_dim(blocks, block, index, 0)


@jax.custom_vjp
def _attend(query: Array, key: Array, value: Array, mask: Array | None) -> Array:
    return _attend_forward(query, key, value, mask)[0]


def _attend_forward(query: Array, key: Array, value: Array, mask: Array | None) -> tuple[Array, Any]:
    def visit(carry: Any, i: Array, j: Array, scores: Array) -> Any:
        peak, total, out = carry
        new_peak = jnp.maximum(peak[i], scores.max(-1, keepdims=True))
        fade, weights = jnp.exp(peak[i] - new_peak), jnp.exp(scores - new_peak)
        new_out = fade * out[i] + wide_dot("bhgqk,bhkd->bhgqd", weights.astype(value.dtype), value[j])
        new_total = fade * total[i] + weights.sum(-1, keepdims=True)
        return _put(peak, i, new_peak), _put(total, i, new_total), _put(out, i, new_out)

    out = jnp.zeros_like(query, wide_type(query))
    peak, total, out = _for_each_pair(visit, (out[..., :1] + MASKED, out[..., :1], out), query, key, mask)
    out = (out / total).astype(query.dtype)
    return out, (query, key, value, mask, out, peak + jnp.log(total))


def _attend_backward(saved: Any, grad: Array) -> Any:
    query, key, value, mask, out, log_total = saved
    expected = (grad.astype(log_total.dtype) * out).sum(-1, keepdims=True)

    def visit(grads: Any, i: Array, j: Array, scores: Array) -> Any:
        probs = jnp.exp(scores - log_total[i])
        score_grad = probs * (wide_dot("bhgqd,bhkd->bhgqk", grad[i], value[j]) - expected[i]) * query.shape[-1] ** -0.5
        probs, score_grad = probs.astype(query.dtype), score_grad.astype(query.dtype)
        return (
            _put(grads[0], i, grads[0][i] + wide_dot("bhgqk,bhkd->bhgqd", score_grad, key[j])),
            _put(grads[1], j, grads[1][j] + wide_dot("bhgqd,bhgqk->bhdk", query[i], score_grad).mT),
            _put(grads[2], j, grads[2][j] + wide_dot("bhgqd,bhgqk->bhdk", grad[i], probs).mT),
        )

    grads = _for_each_pair(visit, tuple(jnp.zeros_like(x, wide_type(x)) for x in (query, key, value)), query, key, mask)
    return *(g.astype(query.dtype) for g in grads), None


_attend.defvjp(_attend_forward, _attend_backward)
