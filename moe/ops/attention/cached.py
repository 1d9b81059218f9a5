"""Attention for new tokens, whose keys and values lie in a cache."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe.ops import native
from moe.ops.attention.operands import MASKED, Results, is_visible
from moe.ops.native import shortcuts
from moe.ops.precision import wide_dot, wide_type
from moe.ops.varying import zeros_like

Operands = tuple[Array, Array, Array, Array, Array]


def _plain(operands: Operands) -> Results:
    query, keys, values, reach, used = operands
    grouped = query.reshape(*query.shape[:2], keys.shape[2], -1, query.shape[3])
    scores = wide_dot("bqhgd,bkhd->bhgqk", grouped, keys) / math.sqrt(query.shape[3])
    distance = used + jnp.arange(query.shape[1])[:, None] - jnp.arange(keys.shape[1])
    scores = jnp.where(is_visible(distance, None, reach[:, None, None, :, None]), scores, MASKED)
    log_total = jax.nn.logsumexp(scores, -1, keepdims=True)
    out = wide_dot("bhgqk,bkhd->bqhgd", jnp.exp(scores - log_total).astype(query.dtype), values)
    log_total = jnp.moveaxis(log_total, 3, 1).reshape(*query.shape[:3], 1)
    return Results(out.reshape(query.shape).astype(query.dtype), log_total)


def _kernel(operands: Operands) -> Results:
    query, keys, values, reach, used = operands
    # The cache keeps its shape. A reshape would make XLA copy all of it.
    inputs = [query, keys, values, jnp.ones(keys.shape[1], bool), reach, used]
    shapes = [(*query.shape[:2], math.prod(query.shape[2:])), query.shape[:3]]
    out, log_total = native.call("cached_attention", inputs, shapes, [query.shape[2], keys.shape[2]])
    return Results(out.reshape(query.shape).astype(query.dtype), log_total[..., None])


def attend(
    query: Float[Array, "batch new heads dim"],
    keys: Float[Array, "batch length kv_heads dim"],
    values: Float[Array, "batch length kv_heads dim"],
    reach: Int[Array, "batch new"],
    used: Int[Array, ""],
) -> Results:
    """Attends from the new tokens, which lie in the cache from `used` on, to themselves and `reach` tokens back."""
    like = Results(query, zeros_like(query, (*query.shape[:3], 1), wide_type(query)))
    floats = [query.dtype.name] if query.dtype.name in native.DTYPES else []
    operands = query, keys, values, reach, used
    return shortcuts.without_gradient("cached_attention", _plain, _kernel, operands, like=like, floats=floats)
