"""Counts of parameters, bytes, FLOPs and exchanged rows."""

import math
from typing import NamedTuple

import jax
from flax import nnx
from jaxtyping import PyTree

from moe import sharding
from moe.layers.finding import moe_layers
from moe.layers.moe import MoE
from moe.model import flops
from moe.model.attention import BaseAttention
from moe.model.flops import size
from moe.model.interface import Model
from moe.model.vocabulary import Embedding
from moe.routing.capacity import Capacity, factors_by_layer

_FROZEN = nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam))


def _bytes(tree: PyTree) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(tree))


class Cost(NamedTuple):
    parameters: int
    active_parameters: int  # For one token that keeps all its assignments, and picks its share of null experts.
    trained_parameters: int
    dense_flops_per_token: int
    flops_per_assignment: int  # The mean over the layers.

    def flops(self, tokens: int, kept_assignments: int) -> int:
        return tokens * self.dense_flops_per_token + kept_assignments * self.flops_per_assignment


def _of_each_expert(layer: MoE, kind: nnx.filterlib.Filter = nnx.Param) -> int:
    """The weights that one expert has to itself."""
    own = nnx.All(kind, lambda _, variable: sharding.has_expert_axis(variable))
    return size(layer.experts, own) // layer.num_experts


def _per_assignment(layer: MoE, kind: nnx.filterlib.Filter = nnx.Param) -> int:
    """The weights that a row passes through: its expert's, and those that all share."""
    return size(layer.experts, kind) - (layer.num_experts - 1) * _of_each_expert(layer, kind)


def _dense_flops(model: Model, seq_len: int) -> int:
    """What the model states. Or else those of its products, or 6 for each weight if that is more."""
    if (own := flops.stated(model, seq_len)) is not None:
        return own
    layers, modules = moe_layers(model), [module for _, module in nnx.iter_modules(model)]
    tables = [module for module in modules if isinstance(module, nnx.Embed | Embedding)]
    weights = size(model) - sum(map(size, [*tables, *(layer.experts for layer in layers)]))
    batch = math.lcm(*(layer.group_size(1) for layer in layers))
    products = flops.traced(model, jax.ShapeDtypeStruct((batch, seq_len), "int32"))
    products += 6 * sum(size(layer.router) for layer in layers)
    scores = sum(module.score_flops(seq_len) for module in modules if isinstance(module, BaseAttention))
    return max(6 * weights, products) + scores


def cost(model: Model, seq_len: int) -> Cost:
    """Model FLOPs: 6 per weight used, or 4 if it is frozen, plus causal attention. Recomputation does not count."""
    layers, dense = moe_layers(model), _dense_flops(model, seq_len)
    per_assignment = [6 * _per_assignment(layer) for layer in layers]
    if adapters := size(model, nnx.LoRAParam):
        unused = [*(layer.experts for layer in layers), model.embed if model.head else None]  # type: ignore[attr-defined]
        dense -= 2 * (size(model, _FROZEN) - sum(size(part, _FROZEN) for part in unused))
        per_assignment = [6 * _per_assignment(layer) - 2 * _per_assignment(layer, _FROZEN) for layer in layers]
    own = [(_of_each_expert(layer) * layer.num_experts, layer) for layer in layers]
    idle = sum(weights - weights * layer.top_k // layer.choices for weights, layer in own)
    return Cost(
        parameters=size(model),
        active_parameters=size(model) - idle,
        trained_parameters=adapters or size(model),
        dense_flops_per_token=dense,
        flops_per_assignment=sum(per_assignment) // max(len(layers), 1),
    )


def most_assignments(layer: MoE, factor: float | None, batch: int, seq: int) -> int:
    """That the layer can carry out in one call. Where tokens get varying numbers of experts, at the mean number."""
    group = layer.group_size(batch)
    tokens = group * seq
    wanted = tokens * layer.top_k * layer.num_experts // layer.choices
    if layer.router_traits.experts_choose:
        wanted = tokens * layer.num_experts
    return batch // group * min(wanted, layer.num_experts * layer.capacity(tokens, factor))


def assignments(model: Model, factors: Capacity, batch: int, seq: int) -> int:
    """`most_assignments` of all the model's layers."""
    layers = moe_layers(model)
    pairs = zip(layers, factors_by_layer("capacity_factor", factors, len(layers)), strict=True)
    return sum(most_assignments(layer, factor, batch, seq) for layer, factor in pairs)


def devices_per_token(layer: MoE, factor: float | None, batch: int, seq: int, peers: int) -> float:
    """How many of `peers` devices a token travels to on average, its own included, under even routing.

    That is: any set of experts is as likely as any other, and whatever exceeds the capacity is dropped at random.
    """
    local, slots = layer.num_experts // peers, layer.slots_per_token
    real_slots = batch * seq * slots * layer.num_experts / layer.choices
    kept = min(most_assignments(layer, factor, batch, seq) / real_slots, 1)

    def chance(here: int) -> float:
        """That so many of a token's slots are for one device's experts."""
        elsewhere = math.comb(layer.choices - local, slots - here)
        return math.comb(local, here) * elsewhere / math.comb(layer.choices, slots)

    return peers * sum(chance(here) * (1 - (1 - kept) ** here) for here in range(1, min(local, slots) + 1))


class Fill(NamedTuple):
    """What even routing puts into a device's buffers, as shares of their sizes."""

    exchange: float = 1  # Of each exchange's smaller buffer.
    experts: float = 1  # Of the rows that the experts have room for.


def even_fill(model: Model, factors: Capacity, batch: int, seq: int) -> Fill:
    """On the current mesh."""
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
    return Fill(sent / exchange_room, assignments(model, factors, batch, seq) * own / batch / experts_room)


def sizes(model: Model, optimizer_state: PyTree) -> dict[str, int]:
    """Over all devices, with each array counted once."""
    found = {"parameter_bytes": _bytes(nnx.state(model, nnx.Param)), "optimizer_bytes": _bytes(optimizer_state)}
    if prunable := [layer.experts for layer in moe_layers(model) if hasattr(layer.experts, "pruned_size")]:
        found["pruned_parameters"] = size(model) - sum(size(experts) - experts.pruned_size() for experts in prunable)
    return found
