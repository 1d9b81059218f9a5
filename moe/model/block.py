"""One pre-norm block: attention or another mixer, then a dense or MoE feed-forward network."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from moe import sharding
from moe.layers import parallel, parts
from moe.layers.experts.networks import run_dense
from moe.layers.moe import MoE
from moe.model import flops
from moe.model.attention import BaseAttention
from moe.model.norm import add_and_normalize
from moe.ops.counting import PRODUCT, Label, counting
from moe.routing.stats import Stats
from moe.routing.types import Routing

Hidden = Float[Array, "batch seq d_model"]
Mixer: TypeAlias = BaseAttention  # Or any module that is called as attention is.


class Tokens(NamedTuple):
    ids: Int[Array, "batch seq"]
    mask: Bool[Array, "batch seq"] | None
    attention_mask: Bool[Array, "batch seq"] | None  # None where no real token follows padding.
    segment_ids: Int[Array, "batch seq"] | None


class ForTheLayer(NamedTuple):
    """The arguments of a block's MoE layer."""

    key: PRNGKeyArray | None = None  # Drawn beforehand, so that recomputing a block repeats it.
    routing: Routing | None = None


def scaled(x: Array, factor: float) -> Array:
    return x if factor == 1 else x * factor


def _call_mixer(mixer: nnx.Module, x: Hidden, *per_token: Array | None) -> Hidden:
    call: Callable[..., object] = functools.partial(parts.call, "mixer")
    if counting.value and (own := flops.stated(mixer, x.shape[1])) is not None:
        call = Label(PRODUCT, own / 6 / x.shape[-1]).on(call)
    return parts.checked_output("mixer", call(mixer, x, *per_token), x)


class Block(nnx.Module):
    """Any mixer is called `attention`, as checkpoints have it."""

    def __init__(
        self,
        mixer: Mixer,
        feed_forward: nnx.Module,
        norm: Callable[[], nnx.RMSNorm],
        sequence_parallel: bool,
        residual_scale: float,
        norms: str | None,
    ) -> None:
        self.attention_norm = norm()
        self.attention = mixer
        self.feed_forward_norm = norm()
        self.feed_forward = feed_forward
        self.sequence_parallel = sequence_parallel
        self.residual_scale = residual_scale
        self.norms = norms

    def __call__(self, x: Hidden, tokens: Tokens, own: ForTheLayer) -> tuple[Hidden, list[Stats]]:
        x, normed = self.after_mixer(x, tokens)
        if not isinstance(self.feed_forward, MoE):
            return self.added(x, self.dense(normed)), []
        y, stats = self.feed_forward(normed, tokens.mask, token_ids=tokens.ids, **own._asdict())
        return self.added(x, y), [stats]

    def added(self, x: Hidden, y: Hidden) -> Hidden:
        return x + scaled(y.astype(x.dtype), self.residual_scale)

    def after_mixer(self, x: Hidden, tokens: Tokens) -> tuple[Hidden, Hidden]:
        """The residual stream, and the feed-forward network's input."""
        mixer, masks = self.attention, (tokens.attention_mask, tokens.segment_ids)
        if isinstance(mixer, BaseAttention):
            mixer.check_mesh()
        else:  # Only attention has a faster kernel without them.
            mask = jnp.ones(x.shape[:2], bool) if tokens.mask is None else tokens.mask
            masks = mask, jnp.zeros(x.shape[:2], jnp.int32) if tokens.segment_ids is None else tokens.segment_ids
        splits = type(mixer).__call__ is BaseAttention.__call__  # A sum over its heads.
        mix = parallel.on_shards(_call_mixer, sequence_parallel=self.sequence_parallel, splits=splits)
        x = sharding.constrain(x, *sharding.activations(self.sequence_parallel))
        normalize = functools.partial(
            add_and_normalize, implementation=self.norms, sequence_parallel=self.sequence_parallel
        )
        x, normed = normalize(self.attention_norm, x, None)
        update = scaled(mix(mixer, normed, *masks).astype(x.dtype), self.residual_scale)
        return normalize(self.feed_forward_norm, x, update)

    def dense(self, normed: Hidden) -> Hidden:
        return run_dense(self.feed_forward, normed, sequence_parallel=self.sequence_parallel)
