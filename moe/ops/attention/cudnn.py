"""cuDNN's attention. It brings its own gradient, so it is called in place of a forward and a backward kernel."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def attend(
    query: Float[Array, "b s h d"], key: Float[Array, "b s kv d"], value: Float[Array, "b s kv d"], window: int | None
) -> Float[Array, "b s h d"]:
    seq = query.shape[1]
    local = (window - 1, 0) if window and window < seq else None
    # JAX refuses its gradient at an odd length. No token sees one that is added at the end.
    even = [jnp.pad(x, [(0, 0), (0, seq % 2), (0, 0), (0, 0)]) for x in (query, key, value)]
    return jax.nn.dot_product_attention(*even, is_causal=True, local_window_size=local, implementation="cudnn")[:, :seq]
