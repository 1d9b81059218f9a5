"""A checksum that each device works out on its own shards, and that is the same on any mesh."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Shaped, UInt32

from moe import sharding
from moe.ops.hashing import mix


class Checksum(NamedTuple):
    value: int
    finite: bool


@jax.jit
def _on_device(x: Shaped[Array, "..."]) -> tuple[UInt32[Array, ""], Bool[Array, ""]]:
    def fold(x: Array) -> tuple[Array, Array]:
        bits = x if x.dtype == bool else lax.bitcast_convert_type(x, f"uint{8 * min(4, x.dtype.itemsize)}")
        place = jnp.ones(bits.shape, jnp.uint32)
        for axis in range(bits.ndim):
            stride = jnp.uint32(math.prod(bits.shape[axis + 1 :]) % 2**32)
            place += lax.broadcasted_iota(jnp.uint32, bits.shape, axis) * stride
        # Integers wrap, so their sum does not depend on the order.
        return mix(bits.astype(jnp.uint32) ^ mix(place)).sum(dtype=jnp.uint32), jnp.isfinite(x).all()

    return sharding.with_auto_axes(fold, jax.P())(x)


def checksum(x: Shaped[Array, "..."]) -> Checksum:
    """Returns a sum that any change to one 32-bit word changes. Other damage goes unseen once in 2**32 times."""
    value, finite = jax.device_get(_on_device(x))
    return Checksum(int(value), bool(finite))
