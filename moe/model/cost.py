"""What a model costs: its parameters and bytes, the FLOPs of training it, and the rows that it exchanges."""

import collections
import math
from collections.abc import Callable, Collection, Sequence
from fractions import Fraction
from typing import NamedTuple

import jax
from flax import nnx
from jaxtyping import Array, Float, PyTree

from moe import sharding
from moe.layers.finding import layers_of_calls, moe_layers
from moe.layers.moe import MoE
from moe.model import flops
from moe.routing.capacity import Capacity, factors_by_layer
from moe.routing.stats import Stats

Loss = Callable[[nnx.Module, PyTree], tuple[Float[Array, "..."], tuple[Stats, PyTree]]]


def _parameters(module: nnx.Module) -> list[nnx.Variable]:
    return jax.tree.leaves(nnx.state(module, nnx.Param), is_leaf=sharding.is_variable)


def size(module: nnx.Module, kind: type[nnx.Param] = nnx.Param) -> int:
    return sum(x.size for x in jax.tree.leaves(nnx.state(module, kind)))


class Cost(NamedTuple):
    """A model's parameters and FLOPs. These leave out recomputation, dropped assignments and masked scores.

    Attributes:
      active_parameters: For one token that keeps all its assignments, and picks its share of null experts.
      dense_flops_per_token: All but those of the assignments that the stats count.
      flops_per_assignment: For each call of a layer that the stats have a row for.
      most_flops: Of one batch, if nothing but the layers' capacities holds their assignments back.
    """

    parameters: int
    active_parameters: int
    trained_parameters: int
    dense_flops_per_token: int
    flops_per_assignment: tuple[int, ...]
    most_flops: int

    def expert_flops(self, kept: Sequence[int]) -> int:
        """Returns the FLOPs of so many kept assignments in each call."""
        return sum(int(rows) * each for rows, each in zip(kept, self.flops_per_assignment, strict=True))

    def flops(self, tokens: int, kept: Sequence[int]) -> int:
        return tokens * self.dense_flops_per_token + self.expert_flops(kept)


def _idle_parameters(model: nnx.Module, calls: Sequence[MoE]) -> int:
    """Returns how many parameters a token leaves out. Experts that several calls share have a chance in each."""
    used: dict[int, Fraction] = collections.defaultdict(Fraction)
    for layer in calls:
        for variable in filter(sharding.has_expert_axis, _parameters(layer.experts)):
            used[id(variable)] += Fraction(layer.top_k, layer.choices)
    return sum(math.ceil(own.size * max(0, 1 - used[id(own)])) for own in _parameters(model) if id(own) in used)


def _per_assignment(layer: MoE, calls: Collection[flops.ExpertCall]) -> int:
    """Returns the FLOPs of one assignment to the layer's experts, which other layers may share in part."""
    own = set(map(id, _parameters(layer.experts)))
    alike = [call for call in calls if call.variables == own] or [call for call in calls if call.variables & own]
    return round(sum(call.flops_of_rows for call in alike) / max(sum(call.rows for call in alike), 1))


def cost_of(
    loss: Loss, model: nnx.Module, data: PyTree, *, batch: int, seq: int, trained: type[nnx.Param] = nnx.Param
) -> Cost:
    """Returns the cost of `loss(model, data)` and its gradient, where `data` holds `batch` sequences."""
    counted = flops.count(loss, model, data, tokens=batch * seq, trained=trained)
    layers = moe_layers(model)
    numbers = layers_of_calls(counted.results[0], len(layers))
    per_assignment = [_per_assignment(layer, counted.calls) for layer in layers]
    dense = counted.flops - sum(call.flops_of_rows for call in counted.calls)
    return Cost(
        parameters=size(model),
        active_parameters=size(model) - _idle_parameters(model, [layers[number] for number in numbers]),
        trained_parameters=size(model, trained),
        dense_flops_per_token=round(dense / (batch * seq)),
        flops_per_assignment=tuple(per_assignment[number] for number in numbers),
        most_flops=round(counted.flops),
    )


def _bytes(tree: PyTree) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(tree))


def _assignments(model: nnx.Module, factors: Capacity, batch: int, seq: int) -> int:
    """Returns the most assignments that one call of each layer carries out, in all."""
    layers = moe_layers(model)
    pairs = zip(layers, factors_by_layer("capacity_factor", factors, len(layers)), strict=True)
    return sum(layer.most_assignments(batch, seq, factor) for layer, factor in pairs)


def devices_per_token(layer: MoE, factor: float | None, batch: int, seq: int, peers: int) -> float:
    """Returns how many of `peers` devices a token travels to on average, its own included, under even routing.

    That is: any set of experts is as likely as any other, and whatever exceeds the capacity is dropped at random.
    """
    local, slots = layer.num_experts // peers, layer.slots_per_token
    real_slots = batch * seq * slots * layer.num_experts / layer.choices
    kept = min(layer.most_assignments(batch, seq, factor) / real_slots, 1)

    def chance(here: int) -> float:
        """Returns the chance that so many of a token's slots are for one device's experts."""
        elsewhere = math.comb(layer.choices - local, slots - here)
        return math.comb(local, here) * elsewhere / math.comb(layer.choices, slots)

    return peers * sum(chance(here) * (1 - (1 - kept) ** here) for here in range(1, min(local, slots) + 1))


class Fill(NamedTuple):
    """What even routing puts into a device's buffers, as shares of their sizes."""

    exchange: float = 1  # Of each exchange's smaller buffer.
    experts: float = 1  # Of the rows that the experts have room for.


def even_fill(model: nnx.Module, factors: Capacity, batch: int, seq: int) -> Fill:
    """Returns how full even routing would make the buffers, on the current mesh."""
    layers, peers = moe_layers(model), sharding.shard_count("num_experts")
    if not layers:
        return Fill()
    own = batch // sharding.shard_count("batch")
    sent, exchange_room, experts_room = 0.0, 0, 0
    for layer, factor in zip(layers, factors_by_layer("capacity_factor", factors, len(layers)), strict=True):
        group = layer.group_size(batch)
        slots = layer.capacity(group * seq, factor)
        rows = layer.buffers(batch=own, seq=seq, group=group, capacity=slots, peers=peers)
        sent += own * seq * devices_per_token(layer, factor, batch, seq, peers)
        exchange_room += min(rows.send, rows.receive.tokens)
        experts_room += rows.receive.assignments
    return Fill(sent / exchange_room, _assignments(model, factors, batch, seq) * own / batch / experts_room)


def sizes(model: nnx.Module, optimizer_state: PyTree) -> dict[str, int]:
    """Returns the bytes of the weights and of the optimizer's state, over all devices and each array once."""
    found = {"parameter_bytes": _bytes(nnx.state(model, nnx.Param)), "optimizer_bytes": _bytes(optimizer_state)}
    if prunable := [layer.experts for layer in moe_layers(model) if hasattr(layer.experts, "pruned_size")]:
        found["pruned_parameters"] = size(model) - sum(size(experts) - experts.pruned_size() for experts in prunable)
    return found
