"""What attention's back ends take and return."""

from typing import NamedTuple

from jaxtyping import Array, Float

from moe.ops.attention.mask import Visibility


class Inputs(NamedTuple):
    query: Float[Array, "batch seq heads dim"]
    key: Float[Array, "batch seq kv_heads dim"]
    value: Float[Array, "batch seq kv_heads dim"]
    seen: Visibility


class Results(NamedTuple):
    out: Float[Array, "batch seq heads dim"]
    log_total: Float[Array, "batch seq heads 1"]  # Of each softmax's denominator, in at least float32.


Gradients = tuple[Array, Array, Array]  # Of the query, key and value.
