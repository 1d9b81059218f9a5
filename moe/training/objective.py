"""What a run minimises: the cross-entropy, or an objective that the user names."""

import inspect
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe.config import parts
from moe.config.schema import TrainConfig
from moe.errors import UsageError
from moe.model import interface
from moe.model.interface import Model
from moe.routing.stats import Stats
from moe.training.metrics import OUR_NAMES


class Batch(NamedTuple):
    """One microbatch, over all devices.

    Attributes:
      targets: The token after each of `tokens`.
      weights: How much each target counts. For plain text they are all one.
      segment_ids: The documents within each row, if `train.document_end` is set.

    Example:
      def objective(model, batch):
          losses, stats = model.token_losses(batch.tokens, batch.targets, segment_ids=batch.segment_ids)
          return jnp.average(losses, weights=batch.weights), stats, {}
    """

    tokens: Int[Array, "batch seq"]
    targets: Int[Array, "batch seq"]
    weights: Float[Array, "batch seq"]
    segment_ids: Int[Array, "batch seq"] | None


class Outcome(NamedTuple):
    loss: Float[Array, ""]  # Without `stats.aux_loss`.
    stats: Stats
    values: dict[str, Float[Array, ""]]  # For the row of metrics.


Objective = Callable[[Model, Batch], tuple]


def cross_entropy(model: Model, batch: Batch) -> tuple[Float[Array, ""], Stats, dict[str, Array]]:
    losses, stats = interface.token_losses(model)(batch.tokens, batch.targets, segment_ids=batch.segment_ids)
    return jnp.average(losses, weights=batch.weights), stats, {}


def find_objective(config: TrainConfig) -> Objective:
    """A class is yet to be built."""
    key, name = "train.objective", config.objective
    part = parts.configured(key, name, config.objective_options, {}, allow_import=True, given=("model", "batch"))
    if part is None:
        return cross_entropy
    is_class = inspect.isclass(getattr(part, "func", part))
    parts.check_arguments(key, str(name), part, *() if is_class else ("model", "batch"))
    return part


def build_objective(config: TrainConfig) -> Objective:
    objective = find_objective(config)
    return objective() if inspect.isclass(getattr(objective, "func", objective)) else objective  # type: ignore[call-arg,return-value]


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
