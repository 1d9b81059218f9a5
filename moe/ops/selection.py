"""The two integer steps of routing: picking the best scores, and sorting the picks. On CPU they are native."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe.ops import native
from moe.ops.native import shortcuts
from moe.ops.varying import zeros_like

Sorted = tuple[Int[Array, " n"], Int[Array, " kinds"]]


def top_k(scores: Float[Array, "*batch n"], k: int) -> Int[Array, "*batch k"]:
    """Returns the indices that `lax.top_k` would."""
    shape = (*scores.shape[:-1], k)

    def plain(scores: Array) -> Array:
        return lax.top_k(scores, k)[1]

    def kernel(scores: Array) -> Array:
        return native.call("top_k", [scores], [shape], [k], "int32")[0]

    if scores.dtype != jnp.float32 or not 0 < k <= scores.shape[-1]:
        return plain(scores)
    like = zeros_like(scores, shape, jnp.int32)
    return shortcuts.without_gradient("top_k", plain, kernel, lax.stop_gradient(scores), like=like)


def sort(keys: Int[Array, " n"], kinds: int) -> Sorted:
    """Returns the stable order of keys that lie below `kinds`, and where each kind starts in it."""

    def plain(keys: Array) -> Sorted:
        index = jnp.arange(keys.size, dtype=jnp.int32)
        if kinds * keys.size < 2**31:
            # One packed operand sorts several times faster than a pair.
            keys, order = jnp.divmod(lax.sort(keys * keys.size + index, is_stable=False), keys.size)
        else:
            keys, order = lax.sort((keys, index), num_keys=1)
        return order, jnp.searchsorted(keys, jnp.arange(kinds), method="scan_unrolled")

    def kernel(keys: Array) -> Sorted:
        order, starts = native.call("sort", [keys], [keys.shape, (kinds,)], dtype="int32")
        return order, starts

    return shortcuts.without_gradient("sort", plain, kernel, keys, like=(keys, zeros_like(keys, (kinds,))))
