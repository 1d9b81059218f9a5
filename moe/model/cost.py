"""What a model costs: its parameters, and the FLOPs of training it."""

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
