"""Causal attention as its formula, which gives the derivatives that no kernel does: forward mode and higher orders."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe.ops.attention.operands import MASKED, Inputs, Results, is_visible
from moe.ops.precision import wide_dot

_QUERIES_AT_ONCE = 256  # So that memory does not grow with the square of the length.


def attend(inputs: Inputs) -> Results:
    query, key, value, seen = inputs
    batch, seq, kv_heads, dim = key.shape
    real = None if seen.real is None else seen.real[:, None, None]

    @jax.checkpoint
    def at_position(position: Int[Array, ""], query: Float[Array, "batch heads dim"]) -> Results:
        scores = wide_dot("bhgd,bkhd->bhgk", query.reshape(batch, kv_heads, -1, dim), key) * dim**-0.5
        reach = None if seen.reach is None else seen.reach[:, position, None, None, None]
        scores = jnp.where(is_visible(position - jnp.arange(seq), real, reach), scores, MASKED)
        log_total = jax.nn.logsumexp(scores, -1, keepdims=True)
        out = wide_dot("bhgk,bkhd->bhgd", jnp.exp(scores - log_total).astype(value.dtype), value)
        return Results(out.reshape(query.shape).astype(query.dtype), log_total.reshape(batch, -1, 1))

    by_position = jnp.arange(seq), query.swapaxes(0, 1)
    results = lax.map(lambda one: at_position(*one), by_position, batch_size=min(seq, _QUERIES_AT_ONCE))
    return jax.tree.map(lambda x: x.swapaxes(0, 1), results)
