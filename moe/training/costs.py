"""The FLOPs of a run: those of its step, and how many steps a budget pays for."""

import functools
import math
from collections.abc import Iterator

from flax import nnx
from jaxtyping import Array, Float, PyTree

from moe.config.capacity import stages
from moe.config.models import set_by_layer
from moe.config.parts import imported_parts, importing_late, is_import
from moe.config.schema import Config
from moe.data.batch import Batch, Collator
from moe.errors import UsageError
from moe.layers.finding import moe_layers
from moe.model import flops, weights
from moe.model.cost import Cost, cost_of
from moe.model.interface import Model
from moe.model.transformer import Transformer
from moe.routing.capacity import Capacity
from moe.routing.stats import Stats
from moe.training.objective import Objective, checked_outcome, cross_entropy

# A sweep asks about each model many times. Only built-in parts are remembered, since a user's code may change.
_KNOWN: dict[tuple[str, Capacity, int, int], Cost] = {}


def _loss(objective: Objective, model: Model, batch: Batch) -> tuple[Float[Array, ""], tuple[Stats, PyTree]]:
    outcome = checked_outcome(objective(model, batch))
    return outcome.loss + outcome.stats.aux_loss, (outcome.stats, outcome.values)


def microbatch_cost(config: Config, model: Model, objective: Objective, collate: Collator, capacity: Capacity) -> Cost:
    """Returns the cost of the objective and its gradient on `model`, which needs no weights."""
    batch = collate.shapes(config.train.batch_size // config.train.microbatches)
    if imported_parts(config.model) or objective is not cross_entropy:
        return _counted(config, model, objective, batch, capacity)
    key = config.model.model_dump_json(), capacity, len(batch.tokens), collate.seq_len
    if key not in _KNOWN:
        _KNOWN[key] = _counted(config, model, objective, batch, capacity)
    return _KNOWN[key]


def _counted(config: Config, model: Model, objective: Objective, data: Batch, capacity: Capacity) -> Cost:
    model = nnx.clone(model)
    set_by_layer(model, "capacity_factor", capacity)
    batch, seq = data.tokens.shape

    def under(objective: Objective) -> Cost:
        trained = weights.trained_kind(config.model.lora.rank)
        return cost_of(functools.partial(_loss, objective), model, data, batch=batch, seq=seq, trained=trained)

    with importing_late(config):
        cost = under(objective)
        is_ours = getattr(getattr(model, "flops_per_token", None), "__func__", None) is Transformer.flops_per_token
        if is_ours or (stated := flops.stated(model, seq)) is None:
            return cost
        added_by_objective = cost.dense_flops_per_token - under(cross_entropy).dense_flops_per_token
    dense = stated + added_by_objective
    most = cost.most_flops + batch * seq * (dense - cost.dense_flops_per_token)
    return cost._replace(dense_flops_per_token=dense, most_flops=most)


def _spans(config: Config, model: Model, objective: Objective, collate: Collator) -> Iterator[tuple[int, float, int]]:
    """Yields the steps that are done before and after each capacity, and the FLOPs of one. The last never ends."""
    all_stages = stages(config)
    for stage, end in zip(all_stages, [*(stage.done for stage in all_stages[1:]), math.inf], strict=True):
        # Every assignment that the capacity has room for is paid for, since the drops are not known beforehand.
        each = microbatch_cost(config, model, objective, collate, stage.capacity).most_flops
        yield stage.done, end, config.train.microbatches * each


def most_flops(config: Config, model: Model, objective: Objective, collate: Collator, done: int, last: int) -> int:
    """Returns the FLOPs of the steps after `done`, up to `last`. `model` needs no weights."""
    spans = _spans(config, model, objective, collate)
    return sum(max(0, int(min(end, last)) - max(start, done)) * each for start, end, each in spans)


def last_step_within(
    budget: int, config: Config, model: Model, objective: Objective, collate: Collator, done: int
) -> int:
    """Returns the last step that a budget of FLOPs pays for, once `done` steps are behind."""
    _check_assignments_are_known(config, model)
    for start, end, per_step in _spans(config, model, objective, collate):
        first = max(start, done)
        steps = first + budget // per_step
        if steps < end:
            break
        budget -= max(0, int(end) - first) * per_step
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
