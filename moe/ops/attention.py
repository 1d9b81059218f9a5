"""Causal grouped-query attention, and the choice of its implementation."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from moe.errors import UsageError, check_choice
from moe.ops.attention_blockwise import blockwise_attention
from moe.ops.attention_strips import LONGEST, strip_attention
from moe.ops.cards import live_compute_capability

IMPLEMENTATIONS = ("cudnn", "blockwise", "strips")


def _cudnn_takes(dtype: jax.typing.DTypeLike, head_dim: int, masked: bool) -> bool:
    return jnp.dtype(dtype) in (jnp.bfloat16, jnp.float16) and head_dim % 8 == 0 and head_dim <= 128 and not masked


def default_implementation(platform: str, dtype: jax.typing.DTypeLike, seq: int, head_dim: int, masked: bool) -> str:
    if platform != "cuda":
        return "blockwise" if seq > LONGEST else "strips"
    # JAX asks a live GPU for its versions while tracing cuDNN, so that cannot be chosen without one.
    live = (live_compute_capability() or 0) >= 8
    return "cudnn" if live and _cudnn_takes(dtype, head_dim, masked) else "blockwise"


@functools.partial(jax.jit, static_argnames="implementation")
def causal_attention(
    query: Float[Array, "batch seq heads dim"],
    key: Float[Array, "batch seq kv_heads dim"],
    value: Float[Array, "batch seq kv_heads dim"],
    mask: Bool[Array, "batch seq"] | None = None,
    *,
    implementation: str | None = None,
) -> Float[Array, "batch seq heads dim"]:
    """Each token attends to itself and to the earlier tokens where `mask` is true."""
    _, seq, _, head_dim = query.shape
    if implementation is None:
        cuda, other = (
            functools.partial(
                causal_attention,
                implementation=default_implementation(platform, query.dtype, seq, head_dim, mask is not None),
            )
            for platform in ("cuda", "cpu")
        )
        return lax.platform_dependent(query, key, value, mask, cuda=cuda, default=other)

    check_choice("attention", implementation, IMPLEMENTATIONS)
    if implementation != "cudnn":
        return (blockwise_attention if implementation == "blockwise" else strip_attention)(query, key, value, mask)
    if not _cudnn_takes(query.dtype, head_dim, mask is not None):
        raise UsageError(
            "attention='cudnn' needs bfloat16 or float16, no mask, and a head size that is a multiple of 8 up to 128; "
            f"got {query.dtype} and heads of {head_dim}. attention='blockwise' takes anything."
        )
    return jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation="cudnn")
