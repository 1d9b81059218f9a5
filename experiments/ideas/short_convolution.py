"""A mixer: a gated convolution over the last few tokens, as in Liquid AI's LFM2."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

Hidden = Float[Array, "batch seq d_model"]
Recent = Float[Array, "batch width-1 d_model"]


class ShortConvolution(nnx.Module):
    def __init__(self, d_model: int, *, width: int = 3, rngs: nnx.Rngs) -> None:
        self.project = nnx.Linear(d_model, 3 * d_model, use_bias=False, rngs=rngs)
        self.taps = nnx.Param(nnx.initializers.lecun_normal()(rngs.params(), (width, d_model)))
        self.out = nnx.Linear(d_model, d_model, use_bias=False, rngs=rngs)

    def __call__(self, x: Hidden, mask: Bool[Array, "batch seq"], segment_ids: Int[Array, "batch seq"]) -> Hidden:
        before, after, value = jnp.split(self.project(x), 3, axis=-1)
        signal, y = jnp.where(mask[..., None], before * value, 0), jnp.zeros_like(value)
        for back, tap in enumerate(self.taps[...]):
            is_seen = (jnp.roll(segment_ids, back, 1) == segment_ids) & (jnp.arange(x.shape[1]) >= back)
            y += tap * jnp.where(is_seen[..., None], jnp.roll(signal, back, 1), 0)
        return self.out(after * y)

    # These two are optional. Without them, generation reads the whole text again for each token.

    def empty_cache(self, batch: int, length: int, dtype: str) -> Recent:
        width, d_model = self.taps.shape
        return jnp.zeros((batch, width - 1, d_model), dtype)

    def extend(self, x: Hidden, cache: Recent, positions: Int[Array, "batch seq"]) -> tuple[Hidden, Recent]:
        kept = cache.shape[1]
        x, positions = jnp.hstack([cache, x]), jnp.hstack([positions[:, :1] + jnp.arange(-kept, 0), positions])
        return self(x, positions >= 0, jnp.zeros_like(positions))[:, kept:], x[:, x.shape[1] - kept :]
