"""Counts of bytes and exchanged rows."""

import math
from typing import NamedTuple

import jax
from flax import nnx
from jaxtyping import PyTree

from moe import sharding
from moe.layers.finding import moe_layers
from moe.layers.moe import MoE
from moe.model.cost import size
from moe.model.interface import Model
from moe.routing.capacity import Capacity, factors_by_layer


def _bytes(tree: PyTree) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(tree))


def _assignments(model: Model, factors: Capacity, batch: int, seq: int) -> int:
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


def even_fill(model: Model, factors: Capacity, batch: int, seq: int) -> Fill:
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


def sizes(model: Model, optimizer_state: PyTree) -> dict[str, int]:
    """Returns the bytes of the weights and of the optimizer's state, over all devices and each array once."""
    found = {"parameter_bytes": _bytes(nnx.state(model, nnx.Param)), "optimizer_bytes": _bytes(optimizer_state)}
    if prunable := [layer.experts for layer in moe_layers(model) if hasattr(layer.experts, "pruned_size")]:
        found["pruned_parameters"] = size(model) - sum(size(experts) - experts.pruned_size() for experts in prunable)
    return found
