"""What a model costs: its parameters, and the FLOPs of training it."""

import collections
import math
from collections.abc import Callable, Sequence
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
    """Model FLOPs leave out recomputation, dropped assignments, and attention scores that are masked.

    Attributes:
      active_parameters: For one token that keeps all its assignments, and picks its share of null experts.
      dense_flops_per_token: All but those of the assignments that the stats count.
      flops_per_assignment: For each call of a layer that the stats have a row for.
      layers: The layer of each such call.
    """

    parameters: int
    active_parameters: int
    trained_parameters: int
    dense_flops_per_token: int
    flops_per_assignment: tuple[int, ...]
    layers: tuple[int, ...]

    def expert_flops(self, kept: Sequence[int]) -> int:
        """Returns the FLOPs of so many kept assignments in each call."""
        return sum(int(rows) * each for rows, each in zip(kept, self.flops_per_assignment, strict=True))

    def flops(self, tokens: int, kept: Sequence[int]) -> int:
        return tokens * self.dense_flops_per_token + self.expert_flops(kept)

    def most_kept(self, model: nnx.Module, capacity: Capacity, batch: int, seq: int) -> list[int]:
        """Returns the assignments that each call keeps if nothing but `capacity` holds it back."""
        layers = moe_layers(model)
        factors = factors_by_layer("capacity_factor", capacity, len(layers))
        return [layers[number].most_assignments(batch, seq, factors[number]) for number in self.layers]


def _idle_parameters(model: nnx.Module, calls: Sequence[MoE]) -> int:
    """Returns how many a token leaves out. Experts that several calls share have a chance in each."""
    used: dict[int, Fraction] = collections.defaultdict(Fraction)
    for layer in calls:
        for variable in filter(sharding.has_expert_axis, _parameters(layer.experts)):
            used[id(variable)] += Fraction(layer.top_k, layer.choices)
    return sum(math.ceil(own.size * max(0, 1 - used[id(own)])) for own in _parameters(model) if id(own) in used)


def _per_assignment(layer: MoE, calls: Sequence[flops.ExpertCall]) -> int:
    """A call that takes no gradient may share the weights, and the stats are those of one that does."""
    own = set(map(id, _parameters(layer.experts)))
    alike = [call for call in calls if call.variables == own] or [call for call in calls if call.variables & own]
    return round(max((call.flops_of_rows / call.rows for call in alike), default=0))


def cost_of(
    loss: Loss, model: nnx.Module, data: PyTree, *, batch: int, seq: int, trained: type[nnx.Param] = nnx.Param
) -> Cost:
    """Returns the cost of `loss(model, data)` and its gradient, where `data` holds `batch` sequences."""
    counted = flops.count(loss, model, data, tokens=batch * seq, trained=trained)
    layers = moe_layers(model)
    numbers = layers_of_calls(counted.results[0], len(layers))
    per_assignment = [_per_assignment(layer, counted.calls) for layer in layers]
    most = [layer.most_assignments(batch, seq, layer.factor_in_force) for layer in layers]
    dense = counted.flops - sum(most[number] * per_assignment[number] for number in numbers)
    return Cost(
        parameters=size(model),
        active_parameters=size(model) - _idle_parameters(model, [layers[number] for number in numbers]),
        trained_parameters=size(model, trained),
        dense_flops_per_token=round(dense / (batch * seq)),
        flops_per_assignment=tuple(per_assignment[number] for number in numbers),
        layers=tuple(numbers),
    )
