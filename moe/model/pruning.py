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
from moe.routing.routers.linear import LinearRouter


def group_size(layer: MoE) -> int:
    """The experts in each of the groups that the router first picks among. Without any, all."""
    return layer.num_experts // (getattr(layer.router, "expert_groups", None) or 1)


def _checked(keep: Sequence[int], layer: MoE, index: int) -> list[int]:
    """In the order of the router's groups."""
    if not isinstance(layer.router, LinearRouter) or not layer.router_traits.trusted:
        raise UsageError(f"prune_experts cannot take experts out of the router {type(layer.router).__name__}.")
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
        raise UsageError(f"capacity_pool={layer.capacity_pool} does not divide the {len(keep)} experts that are kept.")
    sharding.check_divides("The number of experts kept", len(keep), "num_experts")
    return sorted(keep, key=lambda expert: expert // size)


def _take(module: nnx.Module, index: Sequence[int], axis: int) -> None:
    for _, variable in nnx.iter_graph(module):
        if sharding.is_variable(variable) and (axis or sharding.has_expert_axis(variable)):
            axes = sharding.logical_axes(variable)

            def take(array: jax.Array, axes: tuple[str, ...] = axes) -> jax.Array:
                return sharding.constrain(jnp.take(array, jnp.array(index), axis), *axes)

            take_on_mesh = sharding.with_auto_axes(take, sharding.spec(*axes))
            variable.set_value((jax.jit(take_on_mesh) if sharding.is_split() else take_on_mesh)(variable[...]))


def prune_experts(model: Transformer, keep: Sequence[Sequence[int]]) -> Transformer:
    """A copy that has only these experts, and routes as if the router had never scored the others.

    Args:
      keep: For each MoE layer, the numbers of the experts to keep, as many in each. They are numbered anew in this
        order, but for a router with `expert_groups`, which needs as many from each group and keeps the groups in order.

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
    if len(lengths := set(map(len, lists))) > 1:
        raise UsageError(f"Every layer must keep as many experts, and keep has lists of {sorted(lengths)}.")
    model = nnx.clone(model)
    for index, (layer, own) in enumerate(zip(model.moe_layers, lists, strict=True)):
        experts = _checked(own, layer, index)
        choices = [*experts, *range(layer.num_experts, layer.choices)]
        _take(layer.experts, experts, axis=0)
        _take(layer.router, choices, axis=-1)
        layer.num_experts = len(experts)
        layer.router.num_experts = len(choices)
    return model
