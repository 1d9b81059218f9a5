"""The forward pass before a logged step, which gives each block's activations and largest logits.

It is a program of its own, so that the other steps pay nothing for it.
"""

import functools

import jax
import numpy as np

from moe import sharding
from moe.data.batch import Batch
from moe.errors import first_line, warn
from moe.layers import parts
from moe.model import interface
from moe.model.measuring import Figures
from moe.routing.capacity import Capacity
from moe.training.step import State, Step

_SHARE = 1 / 80  # Of the sequences that are trained on between two rows. A forward pass is a third of a step.


class Probe:
    """Measures a step's model on the first sequences of its batch. Make and use it under the step's mesh."""

    def __init__(self, step: Step, log_every: int) -> None:
        self._step = step
        microbatches, size, _ = step.batch.tokens.shape
        unit = interface.batch_unit(step.spec.abstract)
        self._sequences = int(np.clip(microbatches * size * log_every * _SHARE // unit * unit, unit, size))

    def __call__(self, state: State, batch: Batch, capacity: Capacity) -> list[Figures]:
        return self.compiled[capacity](state, batch) if self.compiled else []

    @functools.cached_property
    def compiled(self) -> dict[Capacity, jax.stages.Compiled]:
        """A program for each capacity, or none for a model that trains and cannot be measured."""
        step = self._step
        measure = jax.jit(self._measure, static_argnums=0, out_shardings=jax.NamedSharding(step.mesh, jax.P()))
        capacities = list(step.traced)
        try:
            lowered = {own: measure.lower(own, step.abstract_state, step.batch) for own in capacities}
        except Exception as error:  # A user's part may rely on the batch's size, for one.
            warn(
                "The rows get no activations or logits by block, since measure_blocks fails on this model. "
                f"train.log_blocks=false turns that off. {type(error).__name__}: {first_line(error)}"
            )
            return {}
        return {own: program.compile() for own, program in lowered.items()}

    def _measure(self, capacity: Capacity, state: State, batch: Batch) -> list[Figures]:
        first = jax.tree.map(lambda x: sharding.constrain(x[0, : self._sequences], "batch"), batch)
        model = self._step.model(state, capacity)
        measure = model.measure_blocks  # type: ignore[attr-defined]
        # As in the step, since some kernels take no mask.
        return measure(
            first.tokens, first.mask, segment_ids=first.segment_ids, **parts.accepted(measure, right_padded=True)
        )
