"""A model with fewer experts."""

import collections
import numbers
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from moe import sharding
from moe.errors import UsageError, counted
from moe.layers.moe import MoE
from moe.model.transformer import Transformer
from moe.routing.traits import name_of


def group_size(layer: MoE) -> int:
    """Returns the size of the groups that the router first picks among, or the number of experts if it has none."""
    return layer.num_experts // (getattr(layer.router, "expert_groups", None) or 1)


def _checked(keep: Sequence[int], layer: MoE, index: int) -> list[int]:
    """Returns the experts to keep, in the order of the router's groups."""
    if not layer.router_traits.prune:
        raise UsageError(
            f"prune_experts cannot take experts out of the router {name_of(layer.router)}. If the experts are the last "
            "axis of its arrays, set its `traits = moe.RouterTraits(prune=True)`."
        )
    for expert in keep:
        if not isinstance(expert, numbers.Integral) or isinstance(expert, bool) or not 0 <= expert < layer.num_experts:
            raise UsageError(
                f"keep[{index}] holds {expert!r}, and the experts count from 0 to {layer.num_experts - 1}."
            )
    if len(set(keep)) < len(keep):
        raise UsageError(f"keep[{index}] lists an expert twice.")
    size = group_size(layer)
    groups = layer.num_experts // size
    if groups > 1 and layer.null_experts:
        raise UsageError("prune_experts cannot keep expert_groups whole where they hold null experts.")
    per_group = collections.Counter(expert // size for expert in keep)
    if any(per_group[group] * groups != len(keep) for group in range(groups)):
        raise UsageError(
            f"keep[{index}] must hold as many experts from each of the router's {groups} groups of {size}."
        )
    choices = len(keep) // groups * (getattr(layer.router, "top_groups", None) or 1)
    if choices < layer.top_k:
        raise UsageError(f"keep[{index}] leaves a token {counted(choices, 'expert')}, fewer than top_k={layer.top_k}.")
    if len(keep) % layer.capacity_pool:
        raise UsageError(
            f"capacity_pool={layer.capacity_pool} does not divide the {len(keep)} experts of keep[{index}]."
        )
    sharding.check_divides(f"The length of keep[{index}]", len(keep), "num_experts")
    return sorted(keep, key=lambda expert: expert // size)


def _take(variable: nnx.Variable, index: Sequence[int], axis: int) -> None:
    axes = sharding.logical_axes(variable)

    def take(array: jax.Array) -> jax.Array:
        return sharding.constrain(jnp.take(array, jnp.array(index), axis), *axes)

    take_on_mesh = sharding.with_auto_axes(take, sharding.spec(*axes))
    variable.set_value((jax.jit(take_on_mesh) if sharding.is_split() else take_on_mesh)(variable[...]))


def _variables(part: object) -> list[nnx.Variable]:
    return [node for _, node in nnx.iter_graph(part) if sharding.is_variable(node)]


def prune_experts(model: Transformer, keep: Sequence[Sequence[int]]) -> Transformer:
    """Makes a copy that has only these experts, and routes as if the router had never scored the others.

    Args:
      keep: For each MoE layer, the numbers of the experts to keep, however many. They are renumbered in this order.
        A router with `expert_groups` needs equally many from each group, and keeps its groups in order.

    Returns:
      The copy. The model that was given stays as it is.

    Example:
      smaller = moe.prune_experts(model, [[0, 1, 3]])
    """
    if not isinstance(model, Transformer):
        raise UsageError(f"prune_experts takes a moe.Transformer, as moe.load gives; got {type(model).__name__}.")
    layers = model.moe_layers
    if not layers:
        raise UsageError("The model is dense, so it has no experts to prune.")
    try:
        lists = [list(own.tolist() if hasattr(own, "tolist") else own) for own in keep]
    except TypeError as error:
        raise UsageError(f"keep must hold a list of expert numbers for each MoE layer, got {keep!r:.60}.") from error
    if len(lists) != len(layers):
        raise UsageError(f"keep has {counted(len(lists), 'list')}, for {counted(len(layers), 'MoE layer')}.")
    model = nnx.clone(model)
    kept = [_checked(own, layer, index) for index, (layer, own) in enumerate(zip(model.moe_layers, lists, strict=True))]
    cuts: dict[int, tuple[nnx.Variable, list[int], int]] = {}  # By identity, since layers may share a part.
    for layer, experts in zip(model.moe_layers, kept, strict=True):
        choices = [*experts, *range(layer.num_experts, layer.choices)]
        found = [(own, experts, 0) for own in _variables(layer.experts) if sharding.has_expert_axis(own)]
        found += [
            (own, choices, -1) for own in _variables(layer.router) if jnp.shape(own[...])[-1:] == (layer.choices,)
        ]
        for cut in found:
            if cuts.setdefault(id(cut[0]), cut)[1] != cut[1]:
                raise UsageError("Layers that share their experts or their router must keep the same experts.")
        layer.num_experts = len(experts)
        layer.router.num_experts = len(choices)
    for cut in cuts.values():
        _take(*cut)
    return model
