"""What a run minimises: the cross-entropy, or an objective that the user names."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from moe.config import parts
from moe.config.keys import Tree
from moe.data.batch import Batch
from moe.errors import UsageError
from moe.model import interface
from moe.model.interface import Model
from moe.routing.stats import Stats
from moe.training.metrics import OUR_NAMES


class Outcome(NamedTuple):
    loss: Float[Array, ""]  # Without `stats.aux_loss`.
    stats: Stats
    values: dict[str, Float[Array, ""]]  # For the row of metrics.
    # Where `stats` add several up, since each call of a layer has its own busiest device.
    kept_by_microbatch: Int[Array, "microbatches layers experts"] | None = None

    @property
    def kept_by_call(self) -> Int[Array, "*microbatches layers experts"]:
        return self.stats.kept if self.kept_by_microbatch is None else self.kept_by_microbatch


class Shares(NamedTuple):
    """A microbatch's tokens, over the mean of its step's microbatches."""

    scored: Float[Array, "*microbatches"]
    routed: Float[Array, "*microbatches"]

    @classmethod
    def of(cls, microbatches: Batch) -> "Shares":
        mask = jnp.ones_like(microbatches.weights) if microbatches.mask is None else microbatches.mask
        sums = microbatches.weights.sum((1, 2)), mask.sum((1, 2))
        return cls(*(_over(own * len(own), own.sum()) for own in sums))

    def weigh(self, outcome: Outcome) -> Outcome:
        """Scales an outcome so that a plain mean over the microbatches counts every token alike."""
        loss, values = jax.tree.map(lambda mean: self.scored * mean, (outcome.loss, outcome.values))
        means = {
            name: self.routed * getattr(outcome.stats, name)
            for name in ("aux_loss", "balance_loss", "z_loss", "entropy")
        }
        return Outcome(loss, dataclasses.replace(outcome.stats, **means), values)


Objective = Callable[[Model, Batch], tuple]


def cross_entropy(model: Model, batch: Batch) -> tuple[Float[Array, ""], Stats, dict[str, Array]]:
    token_losses = interface.token_losses(model, right_padded=True)
    losses, stats = token_losses(batch.tokens, batch.targets, batch.mask, segment_ids=batch.segment_ids)
    return weighted_mean(losses, batch.weights), stats, {}


def weighted_mean(losses: Float[Array, "batch seq"], weights: Float[Array, "batch seq"]) -> Float[Array, ""]:
    return _over((losses * weights).sum(), weights.sum())


def _over(total: Array, weight: Array) -> Array:
    """Divides a weighted sum by its weight, and leaves it at zero where nothing is scored."""
    return total / jnp.where(weight > 0, weight, 1)


def reads_the_mask(objective: Objective, model: Model, batch: Batch) -> bool:
    """Returns whether the objective uses `batch.mask` at all. Neither the model nor the batch needs values."""
    traced = jax.make_jaxpr(lambda mask, model, batch: objective(nnx.clone(model), batch._replace(mask=mask))[0])
    jaxpr = traced(batch.mask, model, batch).jaxpr
    return any(operand is jaxpr.invars[0] for equation in jaxpr.eqns for operand in equation.invars)


def build_objective(name: str | None, options: Tree) -> Objective:
    key = "train.objective"
    part = parts.configured(key, name, options, {}, allow_import=True, given=("model", "batch"))
    if part is None:
        return cross_entropy
    is_class = inspect.isclass(getattr(part, "func", part))
    parts.check_arguments(key, str(name), part, *() if is_class else ("model", "batch"))
    return part() if is_class else part


def checked_outcome(given: object) -> Outcome:
    if not isinstance(given, tuple) or len(given) != 3 or not isinstance(given[2], Mapping):
        raise UsageError("train.objective must return the loss, the stats, and a dictionary of further numbers.")
    loss, stats, values = given
    if taken := [name for name in values if name in OUR_NAMES or not isinstance(name, str)]:
        raise UsageError(f"train.objective cannot call a number {taken[0]!r}. Choose a name that rows do not have.")
    for name, value in {"its loss": loss, **values}.items():
        if not isinstance(value, Array | int | float) or jnp.ndim(value):
            raise UsageError(f"train.objective must give {name} as a single number, got {value!r:.60}.")
    loss, values = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), (loss, dict(values)))
    return Outcome(loss, interface.as_stats(stats, "train.objective"), values)
