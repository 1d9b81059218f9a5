"""Causal self-attention with rotary positions and grouped queries."""

import functools
import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from moe import sharding
from moe.errors import UsageError, check_choice, check_counts, check_flags, check_positive
from moe.layers import parallel
from moe.layers.linear import Linear
from moe.model.rotary import Rotary
from moe.ops import norm
from moe.ops.attention import cached, causal_attention
from moe.ops.attention.mask import positions_in_segments
from moe.ops.back_ends import BackEnd
from moe.ops.counting import PRODUCT, Label
from moe.ops.table import ATTENTION, PLAIN_NORM


class Cache(NamedTuple):
    keys: Float[Array, "batch length kv_heads dim"]
    values: Float[Array, "batch length kv_heads dim"]
    used: Int[Array, ""]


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


class BaseAttention(nnx.Module):
    """What follows once there are queries, keys and values, each with `head_dim` features a head."""

    out: Linear
    sinks: nnx.Param | None

    def __init__(
        self,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        rotary: Rotary,
        window: int | None,
        scale: float | None,
        implementation: str | None,
    ) -> None:
        check_counts(num_heads=num_heads, num_kv_heads=num_kv_heads, head_dim=head_dim)
        check_counts(sliding_window=1 if window is None else window)
        check_positive(attention_scale=1 if scale is None else scale)
        if num_heads % num_kv_heads:
            raise UsageError(f"num_kv_heads={num_kv_heads} does not divide num_heads={num_heads}.")
        ATTENTION.check_name(implementation)
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_dim = head_dim
        self.value_dim = head_dim  # Those of a value's features that are not padding.
        self.rotary = nnx.static(rotary)
        self.window = window
        self.scale = scale
        self.implementation = implementation
        self.check_mesh()

    def check_mesh(self) -> None:
        sharding.check_divides("num_heads", self.num_heads, "heads")
        sharding.check_divides("num_kv_heads", self.num_kv_heads, "heads")

    def _project(self, x: Float[Array, "b s d"], positions: Array | None, length: int) -> tuple[Array, Array, Array]:
        raise NotImplementedError

    def _scaled(self, query: Array, scale: float | None) -> Array:
        """The kernels divide by the root of `head_dim`, so another scale goes into the queries."""
        return query if scale is None else query * (scale * math.sqrt(self.head_dim))

    def _read_out(self, heads: Float[Array, "b s ... dim"]) -> Float[Array, "b s d"]:
        return self.out(heads[..., : self.value_dim].reshape(*heads.shape[:2], -1))

    @jax.named_scope("attention")
    def __call__(
        self, x: Float[Array, "b s d"], mask: Bool[Array, "b s"] | None, segment_ids: Int[Array, "b s"] | None
    ) -> Float[Array, "b s d"]:
        """With the heads whose weights it holds: all, or within `parallel.on_shards` one device's."""
        positions = None if segment_ids is None else positions_in_segments(segment_ids)
        operands = *self._project(x, positions, x.shape[1]), mask, segment_ids
        sinks = None if self.sinks is None else self.sinks[...]
        attend = functools.partial(causal_attention, window=self.window, implementation=self.implementation)
        label = Label(PRODUCT, self._multiply_adds(x.shape[1]) / self.head_dim)
        return self._read_out(label.on(attend)(*operands, sinks))

    def _multiply_adds(self, seq_len: int) -> float:
        """Those of one head for one token, on average. Only the scores that are seen count."""
        window = min(self.window or seq_len, seq_len)
        return (2 * window - window**2 // seq_len) / 2 * (self.head_dim + self.value_dim) + (self.sinks is not None)

    def empty_cache(self, batch: int, length: int, dtype: str) -> Cache:
        shape = batch, length, self.num_kv_heads, self.head_dim
        keys, values = (sharding.zeros(shape, dtype, "batch", "whole", "heads") for _ in range(2))
        return Cache(keys, values, sharding.zeros((), jnp.int32))

    def extend(
        self, x: Float[Array, "b new d"], cache: Cache, positions: Int[Array, "b new"]
    ) -> tuple[Float[Array, "b new d"], Cache]:
        """For the tokens that follow those in `cache`. Padding comes first, and has negative positions."""
        self.check_mesh()
        query, *pair = self._project(x, positions, cache.keys.shape[1])
        pair = [
            lax.dynamic_update_slice_in_dim(old, part, cache.used, 1) for old, part in zip(cache[:2], pair, strict=True)
        ]
        keys, values = (sharding.constrain(part, "batch", "whole", "heads") for part in pair)
        reach = jnp.clip(positions, 0, self.window and self.window - 1)
        heads, log_total = cached.attend(query, keys, values, reach, cache.used)
        if self.sinks is not None:
            heads = (heads * jax.nn.sigmoid(log_total - self.sinks[...][:, None])).astype(x.dtype)
        return self._read_out(heads), Cache(keys, values, cache.used + x.shape[1])


def default_head_dim(d_model: int, num_heads: int) -> int:
    check_counts(num_heads=num_heads)
    if d_model % num_heads:
        raise UsageError(f"num_heads={num_heads} does not divide d_model={d_model}. Change one, or set head_dim.")
    return d_model // num_heads


class Attention(BaseAttention):
    def __init__(
        self,
        d_model: int,
        num_heads: int,
        *,
        num_kv_heads: int | None,
        head_dim: int,
        rotary: Rotary,
        window: int | None,
        scale: float | None,
        qk_norm: str | None,
        norm_epsilon: float,
        use_bias: bool | Literal["qkv"],
        use_sinks: bool,
        implementation: str | None,
        norms: str | None,
        rngs: nnx.Rngs,
    ) -> None:
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        super().__init__(
            num_heads, num_kv_heads, head_dim, rotary=rotary, window=window, scale=scale, implementation=implementation
        )
        rotary.width(head_dim)
        check_flags(attention_sinks=use_sinks)
        if not isinstance(use_bias, bool) and use_bias != "qkv":
            raise UsageError(f"attention_bias must be true, false or 'qkv', got {use_bias!r}.")
        if qk_norm is not None:
            check_choice("qk_norm", qk_norm, ("per_head", "across_heads"))
        self.qk_norm = qk_norm
        self.norms = norms
        self.query, self.key, self.value = (
            Linear({"d_model": d_model, "heads": heads * head_dim}, use_bias=bool(use_bias), rngs=rngs)
            for heads in (num_heads, num_kv_heads, num_kv_heads)
        )
        self.out = Linear({"heads": num_heads * head_dim, "d_model": d_model}, use_bias=use_bias is True, rngs=rngs)
        self.query_norm, self.key_norm = (
            HeadNorm(heads, head_dim, across=qk_norm == "across_heads", epsilon=norm_epsilon, rngs=rngs)
            if qk_norm
            else None
            for heads in (num_heads, num_kv_heads)
        )
        self.sinks = sharding.param(nnx.initializers.zeros, rngs.params(), (num_heads,), "heads") if use_sinks else None

    def _project(self, x: Float[Array, "b s d"], positions: Array | None, length: int) -> tuple[Array, Array, Array]:
        query, key, value = (f(x).reshape(*x.shape[:2], -1, self.head_dim) for f in (self.query, self.key, self.value))
        query = self._norm_and_turn(self.query_norm, query, positions, length)
        return self._scaled(query, self.scale), self._norm_and_turn(self.key_norm, key, positions, length), value

    def norm_back_end(self, dtype: DTypeLike) -> BackEnd:
        """Kernels take the usual case: a norm for each head, whose halves are turned whole and fill their tiles."""
        is_usual = self.rotary.fraction == 1 and not self.rotary.interleaved and self.head_dim.bit_count() == 1
        return norm.choose(self.norms, dtype, self.head_dim) if self.qk_norm == "per_head" and is_usual else PLAIN_NORM

    def _norm_and_turn(
        self, module: HeadNorm | None, x: Float[Array, "b s heads dim"], positions: Array | None, length: int
    ) -> Float[Array, "b s heads dim"]:
        back_end = self.norm_back_end(x.dtype)
        # Generation runs outside `shard_map`, where XLA cannot split a kernel over devices. It has few rows anyway.
        if back_end is PLAIN_NORM or type(module) is not HeadNorm or length != x.shape[1] or sharding.is_split():
            return self.rotary(x if module is None else module(x), positions, length)
        places = jnp.arange(length) if positions is None else positions
        cos, sin = map(jnp.asarray, self.rotary.tables(self.head_dim, length))
        turn = norm.Turn(cos, sin, jnp.broadcast_to(places[..., None], x.shape[:3]))
        return norm.rms_norm(norm.Inputs(x, module.scale[...], turn=turn), module.epsilon, back_end.name).normed
