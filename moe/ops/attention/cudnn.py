"""cuDNN's attention. It brings its own gradient, so it is called in place of a forward and a backward kernel."""

import jax
from jaxtyping import Array, Float


def attend(
    query: Float[Array, "b s h d"], key: Float[Array, "b s kv d"], value: Float[Array, "b s kv d"], window: int | None
) -> Float[Array, "b s h d"]:
    local = (window - 1, 0) if window and window < query.shape[1] else None
    return jax.nn.dot_product_attention(
        query, key, value, is_causal=True, local_window_size=local, implementation="cudnn"
    )
