"""The expert path: send tokens to their experts' devices, and there sort, compute and combine. Inside `shard_map`."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe.layers import exchange, parts
from moe.layers.buffers import Buffers
from moe.layers.experts.networks import Experts, implementation_of, is_fused, traits_of
from moe.ops import cards, fused
from moe.ops.counting import ASSIGNMENTS, Label
from moe.ops.dispatch import Choices, Permutation, combine, dispatch
from moe.ops.remat import checkpoint_names
from moe.routing.capacity import sort_by_expert


def _flat(x: Float[Array, "*tokens d"], choices: Choices) -> tuple[Float[Array, "tokens d"], Choices]:
    return jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), (x, choices))


def _converted(module: Experts, dtype: DTypeLike) -> Experts:
    """Casts the weights to the type that they compute in: once for all rounds, and before any guest travels."""
    return jax.tree.map(lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, module)


def run_experts_across_devices(
    module: nnx.Module,
    x: Float[Array, "batch seq d"],
    choices: Choices,
    *,
    local: int,
    buffers: Buffers,
    transport: str,
    sparse: bool,
) -> Float[Array, "batch seq d"]:
    """Returns the mixture for this device's part of the batch, of whose experts `module` holds only `local`."""
    # Tokens arrive fullest first, which makes empty slots cheap without the sparse form's scatter.
    rows = buffers.receive.assignments
    run = functools.partial(run_experts, local=local + buffers.guests, rows=rows, have_arrived=True)
    if isinstance(module, Experts) and traits_of(module).fused:  # Any other may need its weights as they are.
        module = _converted(module, module.dtype or x.dtype)
    y = exchange.apply_across_devices(
        run, module, *_flat(x, choices), local=local, buffers=buffers, transport=transport, sparse=sparse
    )
    return y.reshape(x.shape)


def count_experts(
    module: nnx.Module, x: Float[Array, "*tokens d"], choices: Choices, *, local: int, rows: int
) -> Float[Array, "*tokens d"]:
    """Stands in for `run_experts` in a count of FLOPs. It has the same products, on exactly `rows` assignments."""
    inputs = jnp.broadcast_to(x.reshape(-1, x.shape[-1])[0], (rows, x.shape[-1]))
    run = Label(ASSIGNMENTS, rows).on(functools.partial(parts.call, "expert module"))
    results = parts.checked_output("expert module", run(module, inputs, jnp.full(local, choices.kept.sum())), inputs)
    return (results[0] * choices.gates.sum(-1, keepdims=True)).astype(x.dtype)


def run_experts(
    module: nnx.Module,
    x: Float[Array, "*tokens d"],
    choices: Choices,
    *,
    local: int,
    rows: int,
    sparse: bool = False,
    have_arrived: bool = False,
) -> Float[Array, "*tokens d"]:
    """Returns the mixture for tokens that keep at most `rows` assignments, all to this device's experts.

    Args:
      sparse: Most slots are empty.
      have_arrived: The tokens come from an exchange, fullest first.
    """
    tokens, (experts, gates, kept) = _flat(x, choices)
    with jax.named_scope("dispatch"):
        order, starts = sort_by_expert(experts.ravel(), kept.ravel(), local)
        plan = Permutation.from_order(
            order, jnp.diff(starts), kept, rows=rows, is_sparse=sparse, is_fullest_first=have_arrived
        )
        plan = checkpoint_names(plan)

    if isinstance(module, Experts) and is_fused(module, x.dtype, cards.expected_platform()):
        dtype = module.dtype or x.dtype
        with jax.named_scope("experts"):
            y = fused.mix(module.network(dtype), tokens.astype(dtype), gates, plan, implementation_of(module))
        return y.astype(x.dtype).reshape(x.shape)

    with jax.named_scope("dispatch"):
        inputs = dispatch(tokens, plan)
        if have_arrived:  # A user's module never sees what an exchange leaves in dead rows.
            inputs = jnp.where(plan.live, inputs, 0)
    with jax.named_scope("experts"):
        results = parts.call("expert module", module, inputs, plan.group_sizes)
        results = parts.checked_output("expert module", results, inputs)
    with jax.named_scope("combine"):
        return combine(results, gates, plan).reshape(x.shape)
