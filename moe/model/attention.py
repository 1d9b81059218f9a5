"""Causal self-attention with rotary positions and grouped queries."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe import sharding
from moe.errors import UsageError, check_choice, check_counts, check_flags
from moe.layers import parallel
from moe.layers.linear import Linear
from moe.model.rotary import Rotary
from moe.ops.attention import BACK_ENDS, causal_attention
from moe.ops.attention.mask import MASKED, is_visible, positions_in_segments
from moe.ops.precision import wide_dot


class Cache(NamedTuple):
    keys: Float[Array, "batch length kv_heads dim"]
    values: Float[Array, "batch length kv_heads dim"]


class HeadNorm(nnx.Module):
    """RMSNorm of each head by itself with one scale for all, or with `across` of all heads as one vector."""

    def __init__(self, heads: int, dim: int, *, across: bool, epsilon: float, rngs: nnx.Rngs) -> None:
        self.heads, self.across, self.epsilon = heads, across, epsilon
        size, axis = (heads * dim, "heads") if across else (dim, "whole")
        self.scale = sharding.param(nnx.initializers.ones, rngs.params(), (size,), axis)

    def __call__(self, x: Float[Array, "b s heads dim"]) -> Float[Array, "b s heads dim"]:
        square = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
        if self.across:
            square = parallel.total(square.sum(-2, keepdims=True), x.shape[-2], self.heads) / self.heads
        return (x * lax.rsqrt(square + self.epsilon) * self.scale[...].reshape(-1, x.shape[-1])).astype(x.dtype)


class Attention(nnx.Module):
    def __init__(
        self,
        d_model: int,
        num_heads: int,
        *,
        num_kv_heads: int | None,
        head_dim: int | None,
        rotary: Rotary,
        window: int | None,
        qk_norm: str | None,
        norm_epsilon: float,
        use_bias: bool,
        use_sinks: bool,
        implementation: str | None,
        rngs: nnx.Rngs,
    ) -> None:
        check_counts(num_heads=num_heads, sliding_window=1 if window is None else window)
        check_flags(attention_bias=use_bias, attention_sinks=use_sinks)
        if head_dim is None and d_model % num_heads:
            raise UsageError(f"num_heads={num_heads} does not divide d_model={d_model}. Change one, or set head_dim.")
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        head_dim = d_model // num_heads if head_dim is None else head_dim
        check_counts(num_kv_heads=num_kv_heads, head_dim=head_dim)
        if num_heads % num_kv_heads:
            raise UsageError(f"num_kv_heads={num_kv_heads} does not divide num_heads={num_heads}.")
        if head_dim % 2:
            raise UsageError(
                f"Rotary positions need an even head_dim (by default d_model / num_heads), not {head_dim}."
            )
        BACK_ENDS.check_name(implementation)
        if qk_norm is not None:
            check_choice("qk_norm", qk_norm, ("per_head", "across_heads"))
        self.num_heads, self.num_kv_heads, self.head_dim = num_heads, num_kv_heads, head_dim
        self.rotary = nnx.static(rotary)
        self.window, self.qk_norm, self.implementation = window, qk_norm, implementation
        self.check_mesh()
        self.query, self.key, self.value = (
            Linear({"d_model": d_model, "heads": heads * head_dim}, use_bias=use_bias, rngs=rngs)
            for heads in (num_heads, num_kv_heads, num_kv_heads)
        )
        self.out = Linear({"heads": num_heads * head_dim, "d_model": d_model}, use_bias=use_bias, rngs=rngs)
        self.query_norm, self.key_norm = (
            HeadNorm(heads, head_dim, across=qk_norm == "across_heads", epsilon=norm_epsilon, rngs=rngs)
            if qk_norm
            else None
            for heads in (num_heads, num_kv_heads)
        )
        self.sinks = sharding.param(nnx.initializers.zeros, rngs.params(), (num_heads,), "heads") if use_sinks else None

    def check_mesh(self) -> None:
        sharding.check_divides("num_heads", self.num_heads, "heads")
        sharding.check_divides("num_kv_heads", self.num_kv_heads, "heads")

    def _project(self, x: Float[Array, "b s d"], positions: Array | None, length: int) -> tuple[Array, Array, Array]:
        query, key, value = (f(x).reshape(*x.shape[:2], -1, self.head_dim) for f in (self.query, self.key, self.value))
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        return self.rotary(query, positions, length), self.rotary(key, positions, length), value

    @jax.named_scope("attention")
    def __call__(
        self, x: Float[Array, "b s d"], mask: Bool[Array, "b s"] | None, segment_ids: Int[Array, "b s"] | None
    ) -> Float[Array, "b s d"]:
        """With the heads whose weights it holds: all, or within `parallel.apply` one device's."""
        positions = None if segment_ids is None else positions_in_segments(segment_ids)
        operands = *self._project(x, positions, x.shape[1]), mask, segment_ids
        sinks = None if self.sinks is None else self.sinks[...]
        heads = causal_attention(*operands, sinks, window=self.window, implementation=self.implementation)
        return self.out(heads.reshape(*x.shape[:2], -1))

    def extend(
        self, x: Float[Array, "b new d"], cache: Cache, start: Int[Array, ""], padding: Int[Array, " b"]
    ) -> tuple[Float[Array, "b new d"], Cache]:
        """For tokens that go into `cache` from `start` on. Each sequence begins with `padding` unused places."""
        places, new = jnp.arange(cache.keys.shape[1]), start + jnp.arange(x.shape[1])
        query, *pair = self._project(x, new - padding[:, None], len(places))
        pair = [lax.dynamic_update_slice_in_dim(old, part, start, 1) for old, part in zip(cache, pair, strict=True)]
        cache = Cache(*(sharding.constrain(part, "batch", "whole", "heads") for part in pair))

        query = query.reshape(*x.shape[:2], self.num_kv_heads, -1, self.head_dim)
        scores = wide_dot("bqhgd,bkhd->bhgqk", query, cache.keys) / math.sqrt(self.head_dim)
        real = places >= padding[:, None, None, None, None]
        reach = None if self.window is None else jnp.array(self.window - 1)
        scores = jnp.where(is_visible(new[:, None] - places, real, reach), scores, MASKED)
        log_total = jax.nn.logsumexp(scores, -1, keepdims=True)
        if self.sinks is not None:
            log_total = jnp.logaddexp(log_total, self.sinks[...].reshape(self.num_kv_heads, -1, 1, 1))
        heads = wide_dot("bhgqk,bkhd->bqhgd", jnp.exp(scores - log_total).astype(x.dtype), cache.values)
        return self.out(heads.astype(x.dtype).reshape(*x.shape[:2], -1)), cache
