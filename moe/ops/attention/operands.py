"""What attention's back ends take and return, and which keys a query sees."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

MASKED = -1e30  # Finite, so that a block with nothing to attend to makes no NaN.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Visibility:
    real: Bool[Array, "*batch seq"] | None  # False at padding.
    reach: Int[Array, "*batch seq"] | None  # How many tokens back each query may look.
    has_segments: bool = dataclasses.field(default=False, metadata={"static": True})


def positions_in_segments(segment_ids: Int[Array, "batch seq"]) -> Int[Array, "batch seq"]:
    """Returns each token's position within its segment, which is a run of equal ids."""
    index = lax.broadcasted_iota(jnp.int32, segment_ids.shape, 1)
    return index - lax.cummax(jnp.where(segment_ids != jnp.roll(segment_ids, 1, 1), index, 0), 1)


def reach(shape: tuple[int, ...], segment_ids: Array | None, window: int | None) -> Int[Array, "batch seq"] | None:
    if segment_ids is None:
        return None if window is None or window >= shape[1] else jnp.full(shape, window - 1)
    return jnp.minimum(positions_in_segments(segment_ids), (window or shape[1]) - 1)


def is_visible(
    distance: Int[Array, "queries keys"],
    real: Bool[Array, "... 1 keys"] | None,
    reach: Int[Array, "... queries 1"] | None,
) -> Bool[Array, "... queries keys"]:
    """Returns which keys each query sees. It always sees itself, so that padding has something to attend to."""
    visible = distance >= 0 if real is None else (distance == 0) | ((distance > 0) & real)
    return visible if reach is None else visible & (distance <= reach)


class Inputs(NamedTuple):
    query: Float[Array, "batch seq heads dim"]
    key: Float[Array, "batch seq kv_heads dim"]
    value: Float[Array, "batch seq kv_heads dim"]
    seen: Visibility


class Results(NamedTuple):
    out: Float[Array, "batch seq heads dim"]
    log_total: Float[Array, "batch seq heads 1"]  # Of each softmax's denominator, in at least float32.


Gradients = tuple[Array, Array, Array]  # Of the query, key and value.
