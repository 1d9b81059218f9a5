"""Counts of parameters, bytes, FLOPs and exchanged rows."""

import math
from typing import NamedTuple

import jax
from flax import nnx
from jaxtyping import PyTree

from moe import sharding
from moe.layers.assignment import capacity
from moe.layers.forward import buffers
from moe.layers.moe import MoE
from moe.layers.tensor_train import TensorTrainExperts
from moe.model.transformer import Transformer
from moe.routing.capacity import Capacity, factors_by_layer


def _size(module: nnx.Module, kind: type[nnx.Param] = nnx.Param) -> int:
    return sum(x.size for x in jax.tree.leaves(nnx.state(module, kind)))


def _bytes(tree: PyTree) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(tree))


class Cost(NamedTuple):
    parameters: int
    active_parameters: int  # For one token that keeps all its assignments, and picks its share of null experts.
    trained_parameters: int
    dense_flops_per_token: int
    flops_per_assignment: int

    def flops(self, tokens: int, kept_assignments: int) -> int:
        return tokens * self.dense_flops_per_token + kept_assignments * self.flops_per_assignment


def cost(model: Transformer, seq_len: int) -> Cost:
    """Model FLOPs: 6 per weight used, or 4 if it is frozen, plus causal attention. Recomputation does not count."""
    trained = nnx.LoRAParam if _size(model, nnx.LoRAParam) else nnx.Param
    layers = model.moe_layers

    def flops(module: nnx.Module) -> int:
        return 4 * _size(module) + 2 * _size(module, trained)

    dense = flops(model) - sum(flops(layer.experts) for layer in layers)
    if model.head is not None:  # Then the embedding is only looked up.
        dense -= flops(model.embed)
    for mixer in (block.attention for block in model.blocks):
        window = min(mixer.window or seq_len, seq_len)
        dense += 6 * (2 * window - window**2 // seq_len) * mixer.num_heads * (mixer.head_dim + mixer.value_dim) // 2
    idle = sum(_size(layer.experts) - _size(layer.experts) * layer.top_k // layer.choices for layer in layers)
    return Cost(
        parameters=_size(model),
        active_parameters=_size(model) - idle,
        trained_parameters=_size(model, trained),
        dense_flops_per_token=dense,
        flops_per_assignment=flops(layers[0].experts) // layers[0].num_experts if layers else 0,
    )


def most_assignments(layer: MoE, factor: float | None, batch: int, seq: int) -> int:
    """That the layer can carry out in one call. Where tokens get varying numbers of experts, at the mean number."""
    group = batch if layer.sequences_per_group == "batch" else layer.sequences_per_group
    tokens = group * seq
    wanted = tokens * layer.top_k * layer.num_experts // layer.choices
    if layer.router_traits.experts_choose:
        wanted = tokens * layer.num_experts
    return batch // group * min(wanted, layer.num_experts * capacity(layer, tokens, factor))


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


def exchange_fill(model: Transformer, factors: Capacity, batch: int, seq: int) -> float:
    """The rows that even routing sends on the current mesh, over those of each exchange's smaller buffer."""
    layers, peers = model.moe_layers, sharding.shard_count("num_experts")
    if not layers:
        return 0
    own = batch // sharding.shard_count("batch")
    sent, room = 0.0, 0
    for layer, factor in zip(layers, factors_by_layer("capacity_factor", factors, len(layers)), strict=True):
        group = batch if layer.sequences_per_group == "batch" else layer.sequences_per_group
        slots = capacity(layer, group * seq, factor)
        rows = buffers(layer, batch=own, seq=seq, group=group, capacity=slots, peers=peers)
        sent += own * seq * devices_per_token(layer, factor, batch, seq, peers)
        room += min(rows.send, rows.landing(layer.transport).tokens)
    return sent / room


def sizes(model: Transformer, optimizer_state: PyTree) -> dict[str, int]:
    """Over all devices, with each array counted once."""
    found = {"parameter_bytes": _bytes(nnx.state(model, nnx.Param)), "optimizer_bytes": _bytes(optimizer_state)}
    if trains := [layer.experts for layer in model.moe_layers if isinstance(layer.experts, TensorTrainExperts)]:
        found["pruned_parameters"] = _size(model) - sum(_size(experts) - experts.pruned_size() for experts in trains)
    return found
