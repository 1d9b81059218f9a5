"""What a call of the layer computes: route, drop, mix and count."""

import dataclasses
import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int

from moe import sharding
from moe.layers import assignment, parallel
from moe.layers.buffers import Buffers, buffer_rows
from moe.layers.call import Call
from moe.layers.experts import MLP, HasPenalty, traits_of
from moe.layers.mixture import mix_on_device
from moe.ops.remat import spare
from moe.ops.transports import transport_in_use
from moe.routing.ledger import Ledger
from moe.routing.stats import Stats, measure
from moe.routing.types import Routing, RoutingContext

if TYPE_CHECKING:
    from moe.layers.moe import MoE


# Jitted here, so that a notebook's second call compiles nothing.
@jax.jit
def mixture(layer: "MoE", call: Call) -> tuple[Float[Array, "batch seq d_model"], Stats]:
    layout = jax.typeof(call.x).sharding.spec, P()
    return sharding.with_auto_axes(_mixture, layout)(layer, call)


@jax.jit
def routing(layer: "MoE", call: Call) -> Routing:
    layout = P(*jax.typeof(call.x).sharding.spec[:2])
    return sharding.with_auto_axes(_routing, layout)(layer, call)


def continued(
    layer: "MoE", call: Call, ledger: Ledger, places: Int[Array, "batch seq"]
) -> tuple[Float[Array, "batch seq d_model"], Ledger]:
    """The mixture for the tokens at `places`, as it would be in the ledger's whole groups. Needs Auto axes."""
    x = _without_padding(layer, call.x, call.mask)
    # The ledger has the capacity. These tokens may lie in several groups, so only their number bounds the buffers.
    room_for_all = assignment.capacity(layer, x.shape[1], None)
    context = dataclasses.replace(assignment.context_of(layer, call), capacity=room_for_all, _slots=None, _key=call.key)
    final, ledger = assignment.assign_in_turn(layer, x, context, ledger, places)
    return _output(layer, x, call, final, context), ledger


def _mixture(layer: "MoE", call: Call) -> tuple[Float[Array, "batch seq d_model"], Stats]:
    x = _without_padding(layer, call.x, call.mask)
    context = assignment.context_of(layer, call)
    requested, final = assignment.assign(layer, x, call, context)
    return _output(layer, x, call, final, context), _stats(layer, requested, final, context, call.is_flat)


def _routing(layer: "MoE", call: Call) -> Routing:
    x = _without_padding(layer, call.x, call.mask)
    return assignment.assign(layer, x, call, assignment.context_of(layer, call)).final


def _output(
    layer: "MoE", x: Float[Array, "b s d"], call: Call, final: Routing, context: RoutingContext
) -> Float[Array, "b s d"]:
    x = x.astype(layer.dtype or x.dtype)
    y = _mix(layer, x, final, context, is_replay=call.recorded is not None)
    if layer.shared is not None:
        shared = parallel.apply(MLP.__call__, layer.shared, x, sequence_parallel=layer.sequence_parallel)
        y += _without_padding(layer, shared, call.mask, fill=0)
    return y


def _without_padding(
    layer: "MoE", x: Float[Array, "b s d"], mask: Bool[Array, "b s"] | None, fill: int = 1
) -> Float[Array, "b s d"]:
    # Whatever padding holds, a NaN included, must reach no gradient. Ones, since a router may divide by the norm.
    x = x if mask is None else jnp.where(mask[..., None], x, fill)
    return sharding.constrain(x, *sharding.activations(layer.sequence_parallel))


def buffers(
    layer: "MoE", *, batch: int, seq: int, group: int, capacity: int, peers: int, is_replay: bool = False
) -> Buffers:
    """Those of a device that holds `batch` sequences, of which `group` share `capacity` slots of each expert."""
    return buffer_rows(
        batch=batch,
        seq=seq,
        sequences_per_group=group,
        capacity=capacity,
        num_experts=layer.num_experts,
        slots=layer.slots_per_token,
        pool=layer.capacity_pool,
        repeats=1 if layer.has_trusted_routing and not is_replay else layer.slots_per_token,
        peers=peers,
    )


def _mix(
    layer: "MoE", x: Float[Array, "b s d"], final: Routing, context: RoutingContext, is_replay: bool
) -> Float[Array, "b s d"]:
    peers = sharding.shard_count("num_experts")
    on_device = functools.partial(
        mix_on_device,
        num_experts=layer.num_experts,
        peers=peers,
        buffers=buffers(
            layer,
            batch=len(x) // sharding.shard_count("batch"),
            seq=x.shape[1],
            group=context.sequences_per_group,
            capacity=context.capacity,
            peers=peers,
            is_replay=is_replay,
        ),
        transport=transport_in_use(layer.transport),
        sparse=layer.router_traits.slot_per_expert,
    )
    choices = spare((final.experts, final.weights, final.kept))
    splits = traits_of(layer.experts).splits
    return parallel.apply(
        on_device, layer.experts, x, *choices, sequence_parallel=layer.sequence_parallel, splits=splits
    )


def _stats(layer: "MoE", requested: Routing, final: Routing, context: RoutingContext, is_flat: bool) -> Stats:
    if is_flat:  # Counted as one sequence.
        requested, final, mask = jax.tree.map(lambda x: x.swapaxes(0, 1), (requested, final, context.mask))
        context = dataclasses.replace(context, mask=mask)
    stats = measure(
        requested,
        final,
        context,
        balance_weight=layer.balance_weight,
        z_weight=layer.z_weight,
        per_sequence=layer.balance_scope == "sequence",
    )
    if isinstance(layer.experts, HasPenalty):
        return dataclasses.replace(stats, aux_loss=stats.aux_loss + layer.experts.penalty())
    return stats
