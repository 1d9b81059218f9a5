"""From tokens to rows sorted by expert, and back. Both directions gather, and so do their gradients."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from moe.routing.capacity import sort_by_expert


class Permutation(NamedTuple):
    """Pairs each kept assignment, or slot, with a row. Rows past the kept ones are dead and may hold anything."""

    group_sizes: Int[Array, " experts"]
    slot_of_row: Int[Array, " rows"]
    row_of_slot: Int[Array, "tokens k"]
    kept: Bool[Array, "tokens k"]

    @property
    def token_of_row(self) -> Int[Array, " rows"]:
        return self.slot_of_row // self.kept.shape[1]

    @property
    def live(self) -> Bool[Array, "rows 1"]:
        return jnp.arange(self.slot_of_row.size)[:, None] < self.group_sizes.sum()


def permutation(experts: Int[Array, "tokens k"], kept: Bool[Array, "tokens k"], count: int, rows: int) -> Permutation:
    """`rows` must be no fewer than the kept assignments."""
    order, starts = sort_by_expert(experts.ravel(), kept.ravel(), count)
    # On integers, this is cheaper than a second sort.
    inverse = jnp.zeros_like(order).at[order].set(jnp.arange(order.size, dtype=order.dtype), unique_indices=True)
    return Permutation(jnp.diff(starts), order[:rows], inverse.reshape(kept.shape), kept)


def take(x: Array, index: Array) -> Array:
    return jnp.take(x, index, axis=0, mode="clip")


def sum_over_slots(rows: Float[Array, "rows d"], weights: Array, plan: Permutation) -> Float[Array, "tokens d"]:
    # Slot by slot, so that no [tokens, k, d] array is made.
    terms = (
        jnp.where(plan.kept[:, k, None], weights[:, k, None] * take(rows, plan.row_of_slot[:, k]), 0)
        for k in range(plan.kept.shape[1])
    )
    return sum(terms, start=jnp.zeros((), weights.dtype)).astype(rows.dtype)


@jax.custom_vjp
def dispatch(x: Float[Array, "tokens d"], plan: Permutation) -> Float[Array, "rows d"]:
    return take(x, plan.token_of_row)


def _dispatch_backward(plan: Permutation, grad: Array) -> tuple[Array, None]:
    return sum_over_slots(grad, jnp.ones(plan.kept.shape, jnp.float32), plan), None


@jax.custom_vjp
def combine(rows: Float[Array, "rows d"], weights: Float[Array, "tokens k"], plan: Permutation) -> Array:
    """Each token's kept rows, summed in float32 by their gates."""
    return sum_over_slots(rows, weights, plan)


def _combine_backward(saved: Any, grad: Array) -> tuple[Array, Array, None]:
    rows, weights, plan = saved
    grad = take(grad, plan.token_of_row).astype(jnp.promote_types(grad.dtype, jnp.float32))
    rows_grad = jnp.where(plan.live, grad * take(weights.ravel(), plan.slot_of_row)[:, None], 0)
    weights_grad = jnp.where(plan.kept, take((grad * rows).sum(-1), plan.row_of_slot), 0)
    return rows_grad.astype(rows.dtype), weights_grad.astype(weights.dtype), None


dispatch.defvjp(lambda x, plan: (dispatch(x, plan), plan), _dispatch_backward)
combine.defvjp(lambda *args: (combine(*args), args), _combine_backward)


# Expert choice has a slot per expert, nearly all empty. Visiting every slot would cost tokens x experts x d.


def dispatch_sparse(x: Float[Array, "tokens d"], plan: Permutation) -> Float[Array, "rows d"]:
    return jnp.where(plan.live, take(x, plan.token_of_row), 0)


def combine_sparse(rows: Float[Array, "rows d"], weights: Float[Array, "tokens k"], plan: Permutation) -> Array:
    terms = jnp.where(plan.live, rows, 0) * take(weights.ravel(), plan.slot_of_row)[:, None]
    return jax.ops.segment_sum(terms, plan.token_of_row, len(weights)).astype(rows.dtype)
