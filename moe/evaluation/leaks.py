"""Why later tokens can change a model's earlier outputs, if they can."""

import contextlib
import math
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from flax import nnx

from moe.causality import check_causality, outputs_of, tolerance
from moe.config import capacity as capacity_keys
from moe.config.models import layer_factory
from moe.config.parts import imported_parts, name_of
from moe.config.schema import Config
from moe.evaluation.scoring import at_capacity
from moe.layers.finding import moe_layers, with_same_rule
from moe.layers.moe import MoE
from moe.model import interface
from moe.model.generation import can_generate
from moe.model.interface import Model
from moe.routing.capacity import Capacity, factors_by_layer
from moe.routing.types import NoRouterInputError


def _tightest(capacities: Iterable[Capacity], layers: int) -> list[float | None]:
    """Returns each layer's lowest factor among the capacities."""
    factors = [factors_by_layer("A capacity factor", capacity, layers) for capacity in capacities]
    return [min(filter(None, (own[layer] for own in factors)), default=None) for layer in range(layers)]


def _name(part: object) -> str:
    part = getattr(part, "__wrapped__", part)
    return name_of(part) or name_of(type(part)) or type(part).__name__


def _declared(layer: MoE, factor: float | None, in_training: bool) -> str | None:
    router = layer.router_traits
    if router.leaks == "always" or (in_training and router.leaks == "in_training"):
        return f"model.moe.router={_name(layer.router)} weighs each token against later ones"
    can_overflow = factor is not None and factor < layer.choices / layer.top_k
    if can_overflow and layer.rule_leaks:
        return f"model.moe.drop={_name(layer.drop)} lets a later token take an earlier one's slot"
    return None


def _tried(layer: MoE, factor: float | None, in_training: bool) -> str | None:
    layer = nnx.clone(layer)
    layer.set_capacity(factor)
    layer.set_view(deterministic=not in_training)
    try:
        is_causal = bool(check_causality(layer))
    except NoRouterInputError:  # `leak_of_model` tries such a part with its block.
        is_causal = True
        with jax.set_mesh(None), contextlib.suppress(NoRouterInputError):
            is_causal = bool(check_causality(with_same_rule(layer)))
    if is_causal:
        return None
    return f"moe.check_causality found a leak with router={_name(layer.router)} and drop={_name(layer.drop)}"


def _distinct(layers: Sequence[MoE], factors: Sequence[float | None]) -> list[int]:
    """Returns the index of one layer for each way of routing, since trying a layer out compiles it."""
    kinds = [(type(own.router), id(own.drop), own.num_experts, own.choices, own.top_k) for own in layers]
    return list({kind: index for index, kind in enumerate(zip(kinds, factors, strict=True))}.values())


def leak_of_layers(layers: Sequence[MoE], capacities: Sequence[Capacity]) -> str | None:
    """Returns why a layer leaks in evaluation, if one does. A router or rule that does not say is tried out."""

    def leak(layer: MoE, factor: float | None) -> str | None:
        declared = _declared(layer, factor, in_training=False)
        is_known = layer.router_traits.leaks is not None and layer.rule_traits.leaks is not None
        return declared if declared or is_known else _tried(layer, factor, in_training=False)

    factors = _tightest(capacities, len(layers))
    return next(filter(None, (leak(layers[index], factors[index]) for index in _distinct(layers, factors))), None)


def _leak(config: Config, model: Model, capacities: Sequence[Capacity], in_training: bool) -> str | None:
    if (keys := config.model.moe) is None or not (layers := moe_layers(model)):
        return None
    factors = _tightest(capacities, len(layers))
    if layers[0].router_traits.experts_choose:
        factors = [factor or layer.capacity_factor for factor, layer in zip(factors, layers, strict=True)]
    if declared := next(filter(None, map(_declared, layers, factors, [in_training] * len(layers))), None):
        return declared
    if not any(key.startswith("model.moe.") for key, _ in imported_parts(config.model)):
        return None
    make_layer = layer_factory(keys, config.model.dtype, allow_import=True)
    with jax.set_mesh(None):  # Routing is the same on any mesh, and here every process can read the result.
        for index in _distinct(layers, factors):
            layer = make_layer(d_model=layers[index].d_model, **keys.of_layer(index), rngs=nnx.Rngs(config.seed))
            if leak := _tried(layer, factors[index], in_training):
                return leak
    return None


def leak_when_evaluated(config: Config, model: Model, capacities: Sequence[Capacity]) -> str | None:
    """Returns why the MoE layers leak in evaluation at these capacities, if they do. Training may differ."""
    return _leak(config, model, capacities, in_training=False)


def leak_of_run(config: Config, model: Model) -> str | None:
    """Returns why the MoE layers leak in a run's training or evaluations, if they do. `model` needs no weights."""
    if config.model.moe is None:
        return None
    in_training = _leak(config, model, capacity_keys.capacities(config), in_training=True)
    return in_training or leak_when_evaluated(config, model, [config.model.moe.eval_capacity_factor])


def _dropless(model: Model) -> Model | None:
    """Returns a dropless copy in evaluation mode, or None if the model has no such form."""
    return at_capacity(model, None) if can_generate(model) else None


def leak_of_model(model: Model, seq_len: int, *, in_training: bool = True) -> str | None:
    """Tries a user's architecture or mixer out, on the current mesh. Each layer keeps its own capacity in training."""
    if not (name := interface.own_code(model)) or seq_len < 2:
        return None
    shape = math.lcm(2, interface.batch_unit(model)), seq_len
    tokens = np.random.default_rng(0).integers(0, interface.vocab_size(model), shape)
    for copy in [model] * in_training + [_dropless(model)]:
        if copy is not None and not check_causality(copy, tokens):
            return f"moe.check_causality found a leak in {name}"
    return None


def keeps_documents_apart(model: Model, seq_len: int) -> bool:
    """Whether a document that is packed second has the logits that it has when it is packed first."""
    if not interface.own_code(model) or seq_len < 2:
        return True
    if (copy := _dropless(model)) is None:
        return False
    first, shape = seq_len // 2, (interface.batch_unit(model), seq_len)
    tokens = np.random.default_rng(0).integers(0, interface.vocab_size(model), shape)
    segments = np.broadcast_to(np.arange(seq_len) >= first, shape).astype(np.int32)
    packed, _ = outputs_of(copy, tokens, segments)
    swapped, _ = outputs_of(copy, np.roll(tokens, -first, 1), 1 - np.roll(segments, -first, 1))
    return bool(np.abs(packed[:, first:] - swapped[:, :-first]).max() <= 10 * tolerance(copy) * packed.std())
