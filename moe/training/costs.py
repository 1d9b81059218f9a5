"""The FLOPs of a run: those of its step, and how many steps a budget pays for."""

import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from moe.config.capacity import stages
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

_KNOWN: dict[tuple[str, int, int], Cost] = {}  # A sweep asks about each model many times. A user's code may change.


def _loss(objective: Objective, model: Model, batch: Batch) -> tuple[Float[Array, ""], tuple[Stats, PyTree]]:
    outcome = checked_outcome(objective(model, batch))
    return outcome.loss + outcome.stats.aux_loss, (outcome.stats, outcome.values)


def step_cost(config: Config, model: Model, objective: Objective | None = None, *, has_chats: bool = False) -> Cost:
    """Returns the cost of a run's objective on `model`, which needs no weights. By default it builds the objective."""
    if imported_by_run(config):
        return _counted(config, model, objective, has_chats)
    train = config.train
    key = config.model.model_dump_json(), train.batch_size // train.microbatches, train.seq_len
    if key not in _KNOWN:
        _KNOWN[key] = _counted(config, model, objective, has_chats)
    return _KNOWN[key]


def _counted(config: Config, model: Model, objective: Objective | None, has_chats: bool) -> Cost:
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
    return cost._replace(dense_flops_per_token=stated + added_by_objective)


def most_flops_of_a_step(config: Config, model: Model, cost: Cost, capacity: Capacity) -> int:
    """Every assignment that the capacity has room for is paid for, since the drops are not known beforehand."""
    train = config.train
    batch = train.batch_size // train.microbatches
    return train.microbatches * cost.flops(batch * train.seq_len, cost.most_kept(model, capacity, batch, train.seq_len))


def _spans(config: Config, model: Model) -> Iterator[tuple[int, float, int]]:
    """Yields the steps that are done before and after each capacity, and the FLOPs of one. The last never ends."""
    cost, all_stages = step_cost(config, model), stages(config)
    for stage, end in zip(all_stages, [*(stage.done for stage in all_stages[1:]), math.inf], strict=True):
        yield stage.done, end, most_flops_of_a_step(config, model, cost, stage.capacity)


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
