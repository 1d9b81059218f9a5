"""The expert path: send tokens to their experts' devices, and there sort, compute and combine. Inside `shard_map`."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from moe.layers import exchange, parts
from moe.layers.buffers import Buffers
from moe.layers.experts import fused_form
from moe.ops import cards
from moe.ops.dispatch import Choices, Permutation, combine, dispatch
from moe.ops.remat import spare
from moe.routing.capacity import sort_by_expert


def mix_on_device(
    module: nnx.Module,
    x: Float[Array, "batch seq d"],
    experts: Int[Array, "batch seq slots"],
    gates: Float[Array, "batch seq slots"],
    kept: Bool[Array, "batch seq slots"],
    *,
    num_experts: int,
    peers: int,
    buffers: Buffers,
    transport: str,
    sparse: bool,
) -> Float[Array, "batch seq d"]:
    """`module` holds this device's experts, and the arrays its part of the batch. `sparse`: most slots are empty."""
    tokens, *by_slot = (array.reshape(-1, array.shape[-1]) for array in (x, experts, gates, kept))
    choices, local = Choices(*by_slot), num_experts // peers
    rows = buffers.landing(transport).assignments
    mix = functools.partial(_mix_local, local=local, rows=rows)
    if peers == 1:
        return mix(module, tokens, choices, sparse=sparse).reshape(x.shape)
    # Tokens arrive fullest first, which makes empty slots cheap without the sparse form's scatter.
    mix = functools.partial(mix, have_arrived=True)
    y = exchange.apply_across_devices(
        mix, module, tokens, choices, local=local, buffers=buffers, transport=transport, sparse=sparse
    )
    return y.reshape(x.shape)


def _mix_local(
    module: nnx.Module,
    tokens: Float[Array, "tokens d"],
    choices: Choices,
    *,
    local: int,
    rows: int,
    sparse: bool = False,
    have_arrived: bool = False,
) -> Float[Array, "tokens d"]:
    """For tokens that keep at most `rows` assignments, all to this device's `local` experts."""
    experts, gates, kept = choices
    with jax.named_scope("dispatch"):
        order, starts = sort_by_expert(experts.ravel(), kept.ravel(), local)
        plan = spare(
            Permutation.from_order(
                order, jnp.diff(starts), kept, rows=rows, is_sparse=sparse, is_fullest_first=have_arrived
            )
        )

    if mix := fused_form(module, tokens.dtype, cards.expected_platform()):
        with jax.named_scope("experts"):
            return mix(tokens, gates, plan).astype(tokens.dtype)

    with jax.named_scope("dispatch"):
        inputs = dispatch(tokens, plan)
        if have_arrived:  # A user's module is spared whatever an exchange leaves in dead rows.
            inputs = jnp.where(plan.live, inputs, 0)
    with jax.named_scope("experts"):
        results = parts.checked_rows(parts.call("expert module", module, inputs, plan.group_sizes), inputs)
    with jax.named_scope("combine"):
        return combine(results, gates, plan)
