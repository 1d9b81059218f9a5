"""Cross-entropy from hidden states, without the logits of the whole batch."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe.ops.tile_loop import wide_dot

CHUNK_LOGITS = 1 << 26  # 256 MiB in float32.


def cross_entropy(
    head: Float[Array, "d vocab"], hidden: Float[Array, "batch seq d"], targets: Int[Array, "batch seq"]
) -> Float[Array, "batch seq"]:
    """Each token's loss in nats, or NaN if its target is no id. Logits are made in chunks, and again for gradients."""

    def losses(hidden: Float[Array, "tokens d"], targets: Int[Array, " tokens"]) -> Float[Array, " tokens"]:
        logits = wide_dot("td,dv->tv", hidden, head.astype(hidden.dtype))
        is_target = targets[:, None] == jnp.arange(logits.shape[1])
        loss = jax.nn.logsumexp(logits, axis=1) - jnp.where(is_target, logits, 0).sum(1)
        return jnp.where((targets >= 0) & (targets < logits.shape[1]), loss, jnp.nan)

    flat = hidden.reshape(targets.size, -1), targets.ravel()
    chunks = -(-targets.size * head.shape[1] // CHUNK_LOGITS)
    if chunks == 1:
        return losses(*flat).reshape(targets.shape)

    def split(x: Array) -> Array:
        # Whole multiples of 8 rows suit tensor cores.
        return jnp.pad(x, [(0, -len(x) % (8 * chunks)), *[(0, 0)] * (x.ndim - 1)]).reshape(chunks, -1, *x.shape[1:])

    chunked = lax.map(lambda chunk: jax.checkpoint(losses)(*chunk), tuple(map(split, flat)))
    return chunked.ravel()[: targets.size].reshape(targets.shape)
