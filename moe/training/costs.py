"""The FLOPs of a run: those of its step, and how many steps a budget pays for."""

import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PyTree

from moe.config.capacity import stages
from moe.config.models import set_by_layer
from moe.config.parts import imported_by_run, importing_late, is_import
from moe.config.schema import Config
from moe.errors import UsageError
from moe.layers.finding import moe_layers
from moe.model import flops, weights
from moe.model.cost import Cost, cost_of
from moe.model.interface import Model
from moe.model.transformer import Transformer
from moe.routing.capacity import Capacity
from moe.routing.stats import Stats
from moe.training.objective import Batch, Objective, build_objective, checked_outcome, cross_entropy

# A sweep asks about each model many times. Only built-in parts are remembered, since a user's code may change.
_KNOWN: dict[tuple[str, Capacity, int, int], Cost] = {}


def _loss(objective: Objective, model: Model, batch: Batch) -> tuple[Float[Array, ""], tuple[Stats, PyTree]]:
    outcome = checked_outcome(objective(model, batch))
    return outcome.loss + outcome.stats.aux_loss, (outcome.stats, outcome.values)


def step_cost(
    config: Config, model: Model, capacity: Capacity, objective: Objective | None = None, *, has_chats: bool = False
) -> Cost:
    """Returns the cost of a microbatch on `model`, which needs no weights. By default it builds the run's objective."""
    count = functools.partial(_counted, config, model, capacity, objective, has_chats)
    if imported_by_run(config):
        return count()
    train = config.train
    key = config.model.model_dump_json(), capacity, train.batch_size // train.microbatches, train.seq_len
    if key not in _KNOWN:
        _KNOWN[key] = count()
    return _KNOWN[key]


def _counted(config: Config, model: Model, capacity: Capacity, objective: Objective | None, has_chats: bool) -> Cost:
    model = nnx.clone(model)
    set_by_layer(model, "capacity_factor", capacity)
    train = config.train
    batch, seq = shape = train.batch_size // train.microbatches, train.seq_len
    ids, floats, mask = (jax.ShapeDtypeStruct(shape, dtype) for dtype in (jnp.int32, jnp.float32, bool))
    is_packed = has_chats or train.document_end is not None
    data = Batch(ids, ids, floats, ids if is_packed else None, mask if has_chats else None)  # type: ignore[arg-type]

    def under(objective: Objective) -> Cost:
        trained = weights.trained_kind(config.model.lora.rank)
        return cost_of(functools.partial(_loss, objective), model, data, batch=batch, seq=seq, trained=trained)

    with importing_late(config):
        cost = under(objective or build_objective(train))
        is_ours = getattr(getattr(model, "flops_per_token", None), "__func__", None) is Transformer.flops_per_token
        if is_ours or (stated := flops.stated(model, seq)) is None:
            return cost
        added_by_objective = cost.dense_flops_per_token - under(cross_entropy).dense_flops_per_token
    dense = stated + added_by_objective
    most = cost.most_flops + batch * seq * (dense - cost.dense_flops_per_token)
    return cost._replace(dense_flops_per_token=dense, most_flops=most)


def _spans(config: Config, model: Model) -> Iterator[tuple[int, float, int]]:
    """Yields the steps that are done before and after each capacity, and the FLOPs of one. The last never ends."""
    all_stages = stages(config)
    with importing_late(config):
        objective = build_objective(config.train)
    for stage, end in zip(all_stages, [*(stage.done for stage in all_stages[1:]), math.inf], strict=True):
        # Every assignment that the capacity has room for is paid for, since the drops are not known beforehand.
        yield (
            stage.done,
            end,
            config.train.microbatches * step_cost(config, model, stage.capacity, objective).most_flops,
        )


def most_flops(config: Config, model: Model, done: int, last: int) -> int:
    """Returns the FLOPs of the steps after `done`, up to `last`. `model` needs no weights."""
    return sum(max(0, int(min(end, last)) - max(start, done)) * each for start, end, each in _spans(config, model))


def steps_within(budget: float, config: Config, model: Model) -> int:
    _check_assignments_are_known(config, model)
    left = int(budget)
    for start, end, per_step in _spans(config, model):
        steps = start + left // per_step
        if steps < end:
            break
        left -= (int(end) - start) * per_step
    return steps


def _check_assignments_are_known(config: Config, model: Model) -> None:
    moe = config.model.moe
    if moe is None or not is_import(moe.router):
        return
    if any(layer.top_k == layer.choices and not layer.router_traits.experts_choose for layer in moe_layers(model)):
        raise UsageError(
            f"train.flops needs to know how many experts a token uses, and {moe.router} has a slot for each. Give its "
            "class traits = moe.RouterTraits(slot_per_expert=True), and set model.moe.top_k to the mean number. "
            "Or give train.tokens."
        )
