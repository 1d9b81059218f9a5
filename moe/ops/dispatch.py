"""From tokens to rows sorted by expert, and back. Both directions gather, and so do their gradients."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from moe.ops.derivatives import with_gradient, with_transpose
from moe.ops.precision import wide_type


class Choices(NamedTuple):
    """Each token's assignments. A slot that is not kept may hold any expert."""

    experts: Int[Array, "tokens k"]
    gates: Float[Array, "tokens k"]
    kept: Bool[Array, "tokens k"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Permutation:
    """Pairs each kept assignment, or slot, with a row. Rows past the kept ones are dead and may hold anything.

    Attributes:
      is_sparse: Nearly all slots are empty, as under expert choice. Visiting each would cost tokens x experts x d.
      is_fullest_first: No token keeps more slots than the one before it, and a token's kept slots come first.
    """

    group_sizes: Int[Array, " experts"]
    slot_of_row: Int[Array, " rows"]
    row_of_slot: Int[Array, "tokens k"]
    kept: Bool[Array, "tokens k"]
    is_sparse: bool = dataclasses.field(default=False, metadata={"static": True})
    is_fullest_first: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def from_order(
        cls,
        order: Int[Array, " slots"],
        group_sizes: Array,
        kept: Array,
        *,
        rows: int,
        is_sparse: bool = False,
        is_fullest_first: bool = False,
    ) -> "Permutation":
        """Builds it from `order`, the slots by expert with the dropped ones last. `rows` must hold all kept ones."""
        return cls(group_sizes, order[:rows], inverse_of(order).reshape(kept.shape), kept, is_sparse, is_fullest_first)

    @classmethod
    def identity(cls, group_sizes: Int[Array, " experts"], rows: int) -> "Permutation":
        """Returns the permutation of rows that are already sorted: each is a token with one slot."""
        index = jnp.arange(rows, dtype=jnp.int32)
        return cls(group_sizes, index, index[:, None], index[:, None] < group_sizes.sum())

    @property
    def token_of_row(self) -> Int[Array, " rows"]:
        return self.slot_of_row // self.kept.shape[1]

    @property
    def live(self) -> Bool[Array, "rows 1"]:
        return jnp.arange(self.slot_of_row.size)[:, None] < self.group_sizes.sum()

    def per_row(self, values: Shaped[Array, "tokens k"]) -> Shaped[Array, "rows 1"]:
        return take(values.ravel(), self.slot_of_row)[:, None]

    def per_slot(self, values: Float[Array, " rows"]) -> Float[Array, "tokens k"]:
        return jnp.where(self.kept, take(values, self.row_of_slot), 0)


def inverse_of(order: Int[Array, " n"]) -> Int[Array, " n"]:
    # On integers, this is cheaper than a second sort.
    return jnp.zeros_like(order).at[order].set(jnp.arange(order.size, dtype=order.dtype), unique_indices=True)


def take(x: Array, index: Array) -> Array:
    return jnp.take(x, index, axis=0, mode="clip")


def take_where(is_wanted: Array, x: Array, index: Array) -> Array:
    """Returns `x[index]` where `is_wanted`, and zero elsewhere."""
    return jnp.take(x, jnp.where(is_wanted, index, len(x)), axis=0, mode="fill", fill_value=0)


def sum_over_slots(rows: Float[Array, "rows d"], gates: Array, plan: Permutation) -> Float[Array, "tokens d"]:
    if plan.is_sparse:
        gated = jnp.where(plan.live, rows, 0) * plan.per_row(gates)
        return jax.ops.segment_sum(gated, plan.token_of_row, gates.shape[0]).astype(rows.dtype)
    tokens, slots = plan.kept.shape

    def term(k: int) -> Float[Array, "tokens d"]:
        # Where the fullest come first, the tokens that keep slot k have k + 1 rows each, so only the first few can.
        most = min(tokens, len(rows) // (k + 1)) if plan.is_fullest_first else tokens
        gated = gates[:most, k, None] * take(rows, plan.row_of_slot[:most, k])
        return jnp.pad(jnp.where(plan.kept[:most, k, None], gated, 0), ((0, tokens - most), (0, 0)))

    # Slot by slot, so that no [tokens, k, d] array is made.
    return sum(map(term, range(slots)), start=jnp.zeros((), gates.dtype)).astype(rows.dtype)


def _gather(plan: Permutation, x: Float[Array, "tokens d"]) -> Float[Array, "rows d"]:
    return take(x, plan.token_of_row)


def _gather_back(plan: Permutation, rows: Float[Array, "rows d"]) -> Float[Array, "tokens d"]:
    return sum_over_slots(rows, jnp.ones(plan.kept.shape, jnp.float32), plan)


def dispatch(x: Float[Array, "tokens d"], plan: Permutation) -> Float[Array, "rows d"]:
    if plan.is_sparse:
        return jnp.where(plan.live, _gather(plan, x), 0)
    return with_transpose("dispatch", _gather, _gather_back, plan, x)


def collect(rows: Float[Array, "rows d"], plan: Permutation) -> Float[Array, "tokens d"]:
    """Sums each token's kept rows in float32. Unlike `combine`, it keeps no row for the backward pass."""
    if plan.is_sparse:
        return _gather_back(plan, rows)
    return with_transpose("collect", _gather_back, _gather, plan, rows)


def combine(rows: Float[Array, "rows d"], gates: Float[Array, "tokens k"], plan: Permutation) -> Array:
    """Sums each token's kept rows by their gates, in float32."""
    if plan.is_sparse:
        return sum_over_slots(rows, gates, plan)
    return with_gradient("combine", lambda inputs: sum_over_slots(*inputs), _combine_backward, (rows, gates, plan))


def _combine_backward(inputs: tuple[Array, Array, Permutation], grad: Array) -> tuple[Array, Array, Permutation]:
    rows, gates, plan = inputs
    grad = take(grad, plan.token_of_row).astype(wide_type(grad))
    rows_grad = jnp.where(plan.live, grad * plan.per_row(gates), 0)
    gates_grad = plan.per_slot((grad * rows).sum(-1))
    return rows_grad.astype(rows.dtype), gates_grad.astype(gates.dtype), plan
