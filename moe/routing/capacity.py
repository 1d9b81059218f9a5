"""How many slots an expert has, and who gets them."""

import math
import numbers
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TypeVar, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe.errors import UsageError, check_choice, check_counts, counted
from moe.ops import selection
from moe.routing.types import Routing, RoutingContext

T = TypeVar("T")

# One factor for a whole model, or one for each of its MoE layers. `None` is dropless.
Capacity = float | Sequence[float | None] | None
DROPLESS = "dropless"


def check_capacity_factor(name: str, factor: object) -> None:
    if factor is None:
        return
    if isinstance(factor, bool) or not isinstance(factor, numbers.Real) or not 0 < float(factor) < math.inf:
        raise UsageError(f"{name} must be a finite number above 0, or None for dropless; got {factor!r}.")


def by_layer(name: str, given: T | Sequence[T], layers: int) -> tuple[T, ...]:
    """Returns a setting for each MoE layer, from one for all of them or a list of one for each."""
    values = tuple(given) if isinstance(given, Sequence) and not isinstance(given, str) else (given,) * layers
    if len(values) != layers:
        raise UsageError(
            f"{name} lists {counted(len(values), 'value')}, for {counted(layers, 'MoE layer')}. "
            "Give one for each, or a single one outside a list."
        )
    return cast(tuple[T, ...], values)


def factors_by_layer(name: str, capacity: Capacity, layers: int) -> tuple[float | None, ...]:
    factors: tuple[float | None, ...] = by_layer(name, capacity, layers)
    for factor in factors:
        check_capacity_factor(name, factor)
    return factors


def loosest(capacity: Capacity) -> float | None:
    factors = capacity if isinstance(capacity, Sequence) else [capacity]
    return max(factors, key=lambda factor: factor or math.inf)


def capacity_name(capacity: Capacity) -> str:
    """Returns a label such as 1.25, dropless, or by layer 0.5/dropless."""
    factors = capacity if isinstance(capacity, Sequence) else [capacity]
    names = [DROPLESS if factor is None else str(float(factor)) for factor in factors]
    return names[0] if len(set(names)) == 1 else "/".join(names)


# Slots from tokens, experts, top_k and the factor. Other codebases compute in floating point, and so do we for them.
_CONVENTIONS: dict[str, Callable[[int, int, int, float], int]] = {
    "ragged-moe": lambda t, e, k, f: max(1, math.ceil(Fraction(str(f)) * t * k / e)),
    "megatron": lambda t, e, k, f: math.ceil(t * k / e * f),
    "maxtext": lambda t, e, k, f: int(max(math.ceil(t * k / e) * f, f)),
    "megablocks": lambda t, e, k, f: int(f * (t * k / e)),
    "vmoe": lambda t, e, k, f: 4 * math.ceil(t * k * f / e / 4),
    "flaxformer": lambda t, e, k, f: round(f * t / e),
}


@overload
def expert_capacity(
    tokens: int, num_experts: int, top_k: int, capacity_factor: float, *, convention: str = ...
) -> int: ...
@overload
def expert_capacity(
    tokens: int, num_experts: int, top_k: int, capacity_factor: None, *, convention: str = ...
) -> None: ...
def expert_capacity(
    tokens: int, num_experts: int, top_k: int, capacity_factor: float | None, *, convention: str = "ragged-moe"
) -> int | None:
    """Returns the slots per expert: `ceil(capacity_factor * tokens * top_k / num_experts)`, and at least 1.

    The factor is read as the decimal it prints as, so 1.1 is exactly 11/10. Dropless (`None`) gives `None`.

    Args:
      convention: "megatron", "maxtext", "megablocks", "vmoe" or "flaxformer" gives what that codebase makes of the
        same factor, before any minimum that it is configured with.

    Returns:
      The number of slots, or None.

    Example:
      assert moe.expert_capacity(tokens=128, num_experts=8, top_k=2, capacity_factor=1.25) == 40
    """
    check_counts(0, tokens=tokens)
    check_counts(num_experts=num_experts, top_k=top_k)
    check_capacity_factor("capacity_factor", capacity_factor)
    check_choice("convention", convention, _CONVENTIONS)
    if capacity_factor is None:
        return None
    return _CONVENTIONS[convention](int(tokens), int(num_experts), int(top_k), capacity_factor)


def capacity_of_each(tokens: Int[Array, "..."], most: int, num_experts: int, top_k: int, factor: float) -> Array:
    """Returns `expert_capacity` for counts of up to `most` that are known only on the device. A table is exact."""
    per_token = min(Fraction(str(factor)) * top_k / num_experts, Fraction(top_k))
    counts = np.arange(most + 1).astype(object)
    table = -(-counts * per_token.numerator // per_token.denominator)
    return jnp.asarray(table.astype(np.int32))[tokens]


def count_each(index: Int[Array, "..."], chosen: Bool[Array, "..."], size: int) -> Int[Array, " size"]:
    return jnp.zeros(size, jnp.int32).at[index.ravel()].add(chosen.ravel().astype(jnp.int32))


def sort_by_expert(
    experts: Int[Array, " n"], kept: Bool[Array, " n"], num_experts: int
) -> tuple[Int[Array, " n"], Int[Array, " experts+1"]]:
    """Returns the stable order of assignments by expert, dropped ones last, and where each expert's run starts."""
    return selection.sort(jnp.where(kept, experts, num_experts), num_experts + 1)


def first_refused(pools: Int[Array, " n"], wanted: Bool[Array, " n"], slots: Int[Array, " pools"]) -> Array:
    """Returns, for each pool, the index of the first wanted assignment that finds it full, or `n` if none does."""
    order, starts = sort_by_expert(pools, wanted, len(slots))
    overflow = starts[:-1] + slots
    return jnp.where(overflow < starts[1:], jnp.take(order, overflow, mode="clip"), pools.size)


def first_come(
    experts: Int[Array, "groups ..."], kept: Bool[Array, "groups ..."], context: RoutingContext
) -> Bool[Array, "groups ..."]:
    """Serves each group's assignments in the order they are laid out, until their expert's pool is full."""

    def serve(pools: Array, kept: Array, slots: Array) -> Array:
        return kept & (jnp.arange(pools.size) < first_refused(pools, kept, slots)[pools])

    if context._slots is None and context.capacity * context.capacity_pool >= experts[0].size:
        return kept
    groups = len(kept)
    pools = experts.reshape(groups, -1) // context.capacity_pool
    slots = jnp.broadcast_to(context.slots, (groups, context.pools))
    return jax.vmap(serve)(pools, kept.reshape(groups, -1), slots).reshape(kept.shape)


def keep_highest(routing: Routing, priority: Float[Array, "groups tokens top_k"], context: RoutingContext) -> Routing:
    """Keeps each expert's assignments of highest `priority`, for use in a drop rule. Ties go to the earlier token.

    Experts that share a pool count as one.
    With the gates as priority, this is batch-prioritised routing (Riquelme et al., arXiv 2106.05974).

    Returns:
      `routing`, with `kept` cleared where an assignment gets no slot.

    Example:
      def highest_gates(routing, context):
          return moe.keep_highest(routing, routing.weights, context)
    """
    priority = lax.stop_gradient(jnp.broadcast_to(priority, routing.kept.shape)).astype(jnp.float32)
    experts, kept, priority = (x.reshape(len(x), -1) for x in (routing.experts, routing.kept, priority))
    index = lax.broadcasted_iota(jnp.int32, kept.shape, 1)
    _, index, experts, kept = lax.sort((-priority, index, experts, kept), num_keys=1)
    _, kept = lax.sort((index, first_come(experts, kept, context)), num_keys=1)
    return routing.replace(kept=kept.reshape(routing.kept.shape))
