"""A block: dynamic hyper-connections (Zhu et al., arXiv 2409.19606), which widen the residual stream into several."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

import moe

Hidden = Float[Array, "batch seq d_model"]
Streams = Float[Array, "batch seq streams d_model"]


class Connection(nnx.Module):
    """Takes the place of `x + f(x)`. It starts as that, in each stream, with `f` reading the stream `first`."""

    def __init__(self, d_model: int, streams: int, first: int, *, rngs: nnx.Rngs) -> None:
        # For each stream: how much of it `f` reads, how much of the result it gets, and its part in each next stream.
        start = jnp.column_stack([jnp.eye(streams)[first], jnp.ones(streams), jnp.eye(streams)])
        self.static = nnx.Param(start.ravel())  # As a vector, which is spared weight decay.
        self.norm = moe.RMSNorm(d_model, rngs=rngs)
        self.dynamic = nnx.Linear(d_model, streams + 2, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=rngs)
        self.gain = nnx.Param(jnp.full(streams + 2, 0.01))

    def __call__(self, x: Streams, f: Callable[[Hidden], Hidden]) -> Streams:
        weights = self.static[...].reshape(x.shape[2], -1) + self.gain * jnp.tanh(self.dynamic(self.norm(x)))
        read, write, carry = jnp.split(weights.astype(x.dtype), [1, 2], axis=-1)
        return jnp.einsum("bsnm,bsnd->bsmd", carry, x) + write * f((read * x).sum(2))[:, :, None]


class HyperBlock(moe.Block):
    def __init__(
        self, *, streams: int = 4, d_model: int, depth: int, num_layers: int, rngs: nnx.Rngs, **parts: object
    ) -> None:
        super().__init__(**parts)  # type: ignore[arg-type]
        self.streams, self.is_first, self.is_last = streams, depth == 0, depth == num_layers - 1
        self.around_attention = Connection(d_model, streams, 2 * depth % streams, rngs=rngs)
        self.around_network = Connection(d_model, streams, (2 * depth + 1) % streams, rngs=rngs)

    def __call__(self, x: Hidden | Streams, context: moe.BlockContext) -> Hidden | Streams:
        def attend(x: Hidden) -> Hidden:
            return self.residual_scale * context.mix(self.attention, self.attention_norm(x))

        def feed_forward(x: Hidden) -> Hidden:
            return self.residual_scale * context.feed_forward(self.feed_forward, self.feed_forward_norm(x))

        x = x[:, :, None].repeat(self.streams, 2) if self.is_first else x
        x = self.around_network(self.around_attention(x, attend), feed_forward)
        return x.mean(2) if self.is_last else x

    extend = moe.Block.extend  # Tokens meet only in `context.mix`, so generation may use its cache.
