"""The MoE layers within any model, and what is done to all of them at once."""

import collections
import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from flax import nnx

from moe.errors import UsageError, counted
from moe.layers.moe import MoE
from moe.routing.capacity import Capacity, factors_by_layer
from moe.routing.stats import Stats, pool, rows_of


def moe_layers(model: nnx.Module) -> list[MoE]:
    """Returns the model's MoE layers, sorted by their numbers. Without numbers, those of `blocks` come first."""

    def rank(found: tuple[tuple[object, ...], MoE]) -> tuple[float, bool]:
        path, layer = found
        return math.inf if layer.number is None else layer.number, path[:1] != ("blocks",)

    found = [(path, module) for path, module in nnx.iter_modules(model) if isinstance(module, MoE)]
    return [layer for _, layer in sorted(found, key=rank)]


def set_capacity(model: nnx.Module, capacity: Capacity) -> None:
    layers = moe_layers(model)
    if not layers and capacity is not None:
        raise UsageError("The model is dense, so it has no capacity.")
    for layer, factor in zip(layers, factors_by_layer("capacity_factor", capacity, len(layers)), strict=True):
        layer.set_capacity(factor)


def layers_of_calls(stats: Stats, layers: int) -> list[int]:
    """Returns the layer that each row of a model's stats comes from. Their shapes are enough."""
    calls = len(stats.requested) if stats.requested.ndim > 1 else 1
    numbers = list(stats._numbers or (call % max(layers, 1) for call in range(calls)))
    if set(numbers) != set(range(layers)) or (stats._numbers is None and calls % max(layers, 1)):
        raise UsageError(
            f"The model has {counted(layers, 'MoE layer')}, and its stats are those of {counted(calls, 'call')}. "
            "Return moe.stack_stats([...]) of every layer's, or a layer's losses and counts are lost."
        )
    return numbers


def stats_by_layer(stats: Stats, layers: int) -> list[Stats]:
    """Returns each layer's stats. Where a layer was called several times, its counts add up."""
    rows, by_layer = rows_of(stats), collections.defaultdict(list)
    for number, row in zip(layers_of_calls(stats, layers), rows, strict=True):
        by_layer[number].append(row)
    return [_pooled(by_layer[number]) for number in range(layers)]


def _pooled(calls: list[Stats]) -> Stats:
    plain = [dataclasses.replace(stats, _numbers=None) for stats in calls]
    return calls[0] if len(calls) == 1 else pool(jax.tree.map(lambda *x: jnp.stack(x), *plain))


def update_balance(model: nnx.Module, stats: Stats) -> None:
    """Updates each router once, with the stats of all calls of all layers that hold it."""
    layers, by_router = moe_layers(model), {}  # type: ignore[var-annotated]
    for layer, own in zip(layers, stats_by_layer(stats, len(layers)), strict=True):
        owner = layer.router if hasattr(layer.router, "update_balance") else layer
        by_router.setdefault(id(owner), (layer, []))[1].append(own)
    for layer, calls in by_router.values():
        layer.update_balance(_pooled(calls))


def after_step(model: nnx.Module, stats: Stats) -> None:
    """Makes every change of state that follows an optimizer step. A part that several layers share changes once."""
    getattr(model, "update_balance", functools.partial(update_balance, model))(stats)
    held = {id(part): part for layer in moe_layers(model) for part in (layer.router, layer.experts)}
    for part in held.values():
        if hasattr(part, "after_step"):
            part.after_step()


def with_same_rule(layer: MoE) -> MoE:
    """Returns a tiny layer that drops as `layer` does, behind a built-in router, for trying the rule out by itself."""
    router = "threshold" if layer.router_traits.slot_per_expert and layer.top_k < layer.num_experts else "top_k"
    shared = ("capacity_factor", "eval_capacity_factor", "capacity_pool", "null_experts", "drop", "deterministic")
    settings = {name: getattr(layer, name) for name in shared}
    return MoE(8, 8, layer.num_experts, layer.top_k, router=router, **settings, rngs=nnx.Rngs(0))


def guest_experts(model: nnx.Module) -> int:
    """Returns the most guests that any of the model's layers has room for."""
    return max((layer.guest_experts for layer in moe_layers(model)), default=0)
