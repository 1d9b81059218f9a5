"""Products that accumulate in at least float32."""

import jax
import jax.numpy as jnp
from jaxtyping import Array


def wide_type(x: Array | jax.Ref) -> jnp.dtype:
    return jnp.promote_types(x.dtype, jnp.float32)


def wide_dot(subscripts: str, lhs: Array, rhs: Array) -> Array:
    return jnp.einsum(subscripts, lhs, rhs, preferred_element_type=wide_type(lhs))
