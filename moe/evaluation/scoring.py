"""A model's loss and routing over batches of tokens, at several capacities."""

import collections
from collections.abc import Iterable, Sequence
from typing import TypeVar

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from moe import sharding
from moe.data import roles
from moe.data.documents import Rows
from moe.layers.finding import guest_experts, moe_layers, set_capacity
from moe.layers.load import DeviceLoad
from moe.model import interface
from moe.model.interface import Model
from moe.routing.capacity import Capacity
from moe.routing.stats import Stats

Batch = TypeVar("Batch", bound=tuple)

_COUNTS = ("requested", "kept", "dropped", "tokens_dropped", "requested_by_position", "dropped_by_position")


class Score:
    """Sums in 64 bits on the host, where the order of the terms no longer shows.

    Attributes:
      tokens: Those that were scored. Start tokens are routed too.
      counts: Those of `Stats`, with their leading layer axis.
      load: For the current mesh, with room for `guests` on each device.
    """

    def __init__(self, guests: int) -> None:
        self._guests = guests
        self.load = DeviceLoad()
        self.nats = 0.0
        self.tokens = 0
        self._routed = 0
        self.counts: dict[str, Int[np.ndarray, "layers _"]] = collections.defaultdict(lambda: np.zeros((), np.int64))
        self._entropy = 0.0

    def add(self, losses: Float[np.ndarray, " scored"], stats: Stats, routed: int) -> None:
        self.nats += float(losses.sum(dtype=np.float64))
        self.tokens += len(losses)
        self._routed += routed
        self._entropy += float(np.sum(stats.entropy, dtype=np.float64)) * routed
        counts = np.asarray(stats.requested), np.asarray(stats.kept)
        self.load = self.load.plus(DeviceLoad.of(*counts, sharding.shard_count("num_experts"), self._guests))
        for name in _COUNTS:
            self.counts[name] = self.counts[name] + getattr(stats, name).astype(np.int64)

    @property
    def layers(self) -> int:
        return len(self.counts["requested"])

    @property
    def loss(self) -> float:
        return self.nats / max(1, self.tokens)

    @property
    def drop_rate(self) -> float:
        return int(self.counts["dropped"].sum()) / max(1, int(self.counts["requested"].sum()))

    @property
    def token_drop_rate(self) -> float:
        return int(self.counts["tokens_dropped"].sum()) / max(1, self.layers * self._routed)

    @property
    def entropy(self) -> float:
        return self._entropy / max(1, self.layers * self._routed)


def for_evaluation(model: Model) -> Model:
    """A copy at the model's evaluation capacity. It forgets the training one, which would only cost a compile."""
    model = _evaluating(model)
    for layer in moe_layers(model):
        layer.set_capacity(layer.factor_in_force)
    return model


def at_capacity(model: Model, capacity: Capacity) -> Model:
    """A copy in evaluation mode."""
    model = _evaluating(model)
    set_capacity(model, capacity)
    return model


def _evaluating(model: Model) -> Model:
    model = nnx.clone(model)
    model.eval()
    for layer in moe_layers(model):
        layer.count_padding = False  # Or a figure would depend on how much padding the windows happen to need.
    return model


def for_batch(model: Model, number: Int[Array, ""]) -> Model:
    """A copy with a fresh random draw for each batch."""
    model = nnx.clone(model)
    for layer in moe_layers(model):
        if layer.noise is not None:
            layer.noise.count[...] += number
    return model


@jax.jit
def _losses(
    model: Model, rows: Rows, segment_ids: Int[Array, "batch seq"] | None, number: Int[Array, ""]
) -> tuple[Float[Array, "batch seq"], Stats]:
    def losses(model: Model, rows: Rows, segment_ids: Array | None, number: Array) -> tuple[Array, Stats]:
        mask = rows.segment_ids > 0
        token_losses = interface.token_losses(for_batch(model, number), right_padded=True)
        return sharding.replicate(token_losses(rows.inputs, rows.targets, mask, segment_ids=segment_ids))

    return sharding.with_auto_axes(losses, jax.P())(model, rows, segment_ids, number)


def placed(rows: Batch) -> Batch:
    """Every process has every batch on its host, and hands its devices their part."""
    mesh = jax.sharding.get_mesh()
    if mesh.empty:
        return rows
    layout = jax.NamedSharding(mesh, sharding.spec("batch"))
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, layout, x.__getitem__), rows)


def score(
    models: Sequence[Model], batches: Iterable[Rows], *, always_packed: bool = False, unscored: int | None = None
) -> list[Score]:
    """Of each model, on the current mesh.

    Args:
      always_packed: Gives attention its segments even where each row has one. Without them, it can use cuDNN.
      unscored: An id whose loss as a target does not count.
    """
    scores = [Score(guest_experts(model)) for model in models]
    for number, rows in enumerate(batches):
        on_devices = placed(rows.without_roles())
        is_packed = always_packed or rows.segment_ids.max() > 1
        is_scored = (rows.segment_ids > 0) & (rows.targets != unscored) & roles.is_scored(rows.targets)
        for model, total in zip(models, scores, strict=True):
            results = _losses(model, on_devices, on_devices.segment_ids if is_packed else None, np.uint32(number))
            losses, stats = jax.device_get(results)
            total.add(losses[is_scored], stats, rows.tokens)
    return scores
