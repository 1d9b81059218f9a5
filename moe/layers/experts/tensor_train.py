"""Experts whose matrices are tensor trains with learned ranks, after CoMERA (Yang et al., arXiv 2405.14377).

A matrix of [m * n, p * q] is four cores, of [m, r0], [r0, n, r1], [r1, p, r2] and [r2, q]. Between two cores stands
a gate for each unit of rank. A gate at or below zero is shut, and pruning removes it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from moe import sharding
from moe.errors import UsageError, check_counts, check_non_negative, check_positive
from moe.layers.experts.networks import FeedForward
from moe.ops.activations import Activation
from moe.ops.dot import ragged_dot
from moe.ops.table import RAGGED_DOT

_core_init = nnx.initializers.lecun_normal(batch_axis=0)
# Adam moves a number by about its rate in a step. Stored this much smaller, a gate can shut within a short run.
_GATE_UNIT = 0.25
_gate_init = nnx.initializers.constant(_GATE_UNIT)


class StepCount(nnx.Variable):
    """Counts optimizer steps. It is no `Param`, so no optimizer touches it."""


def _near_square(size: int) -> tuple[int, int]:
    small = next(n for n in range(math.isqrt(size), 0, -1) if size % n == 0)
    return small, size // small


class TensorTrain(nnx.Module):
    """A linear map per expert. Cores are stored as matrices, which is what optimizers expect."""

    def __init__(
        self, d_in: int, d_out: int, num_experts: int, rank: int, implementation: str | None, rngs: nnx.Rngs
    ) -> None:
        self.modes, self.implementation = (*_near_square(d_in), *_near_square(d_out)[::-1]), implementation
        m, n, p, q = self.modes
        ranks = r0, r1, r2 = min(rank, m), min(rank, d_in, d_out), min(rank, q)

        def param(init: Any, *shape: int) -> nnx.Param:
            return sharding.param(init, rngs.params(), (num_experts, *shape), "num_experts", *["whole"] * len(shape))

        self.cores = nnx.List(param(_core_init, *shape) for shape in ((m, r0), (r0 * n, r1), (r1, p * r2), (r2, q)))
        self.rank_gates = nnx.List(param(_gate_init, size) for size in ranks)

    @property
    def gates(self) -> list[Float[Array, "experts rank"]]:
        return [jax.nn.relu(gate[...]) / _GATE_UNIT for gate in self.rank_gates]

    def size(self, r0: Any, r1: Any, r2: Any) -> Any:
        """Returns the number of one expert's parameters at these ranks."""
        m, n, p, q = self.modes
        return m * r0 + r0 * n * r1 + r1 * p * r2 + r2 * q + r0 + r1 + r2

    def __call__(self, rows: Float[Array, "m d_in"], group_sizes: Int[Array, " experts"]) -> Float[Array, "m d_out"]:
        """Joins each half of the train, at a cost that no row adds to, and passes the rows through the middle rank."""
        (first, second, third, fourth), (g0, g1, g2) = (core[...] for core in self.cores), self.gates
        experts, middle = g1.shape
        left = (first * g0[:, None]) @ second.reshape(*g0.shape, -1)
        right = third.reshape(experts, -1, g2.shape[1]) @ (g2[..., None] * fourth)
        for half in (left.reshape(experts, -1, middle) * g1[:, None], right.reshape(experts, middle, -1)):
            rows = ragged_dot(rows, half.astype(rows.dtype), group_sizes, self.implementation)
        return rows

    def open_ranks(self) -> list[int]:
        """Returns the ranks that pruning leaves. Experts share an array, so each is the largest among them."""
        return [max(1, int((gate > 0).sum(1).max())) for gate in self.gates]

    def prune(self) -> None:
        keep = [
            np.argsort(-np.asarray(gate))[:, :rank] for gate, rank in zip(self.gates, self.open_ranks(), strict=True)
        ]
        for index, (core, mode) in enumerate(zip(self.cores, self.modes, strict=True)):
            before = self.rank_gates[index - 1].shape[1] if index else 1
            array = np.asarray(core[...]).reshape(len(core), before, mode, -1)
            array = array if index == 0 else np.take_along_axis(array, keep[index - 1][:, :, None, None], 1)
            array = array if index == 3 else np.take_along_axis(array, keep[index][:, None, None], 3)
            shape = (-1, array.shape[3]) if index < 2 else (array.shape[1], -1)
            core.set_value(sharding.place(array.reshape(len(array), *shape), ("num_experts",)))
        for gate, kept in zip(self.rank_gates, keep, strict=True):
            gate.set_value(sharding.place(np.take_along_axis(np.asarray(gate[...]), kept, 1), ("num_experts",)))


class TensorTrainExperts(FeedForward):
    """Experts whose matrices are tensor trains with learned ranks. Call `after_step` once per optimizer step.

    After CoMERA (arXiv 2405.14377).

    Args:
      rank: The ranks at the start, where the sizes allow it.
      size_weight: The weight of the size penalty in `aux_loss`. The penalty is the experts' size, counting each rank as
        the sum of its gates, divided by the size of full matrices.
      compression: The target, as the size of full matrices over the size after `prune`.
      steer_steps: `(first, last)`. The penalty ends at the first step. The weakest gates in excess of the target then
        fade, and reach zero by the last.

    Example:
      layer = moe.MoE(32, 16, 4, 2, experts=functools.partial(moe.TensorTrainExperts, rank=4), rngs=nnx.Rngs(0))
    """

    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        num_experts: int,
        *,
        rank: int = 32,
        size_weight: float = 0.1,
        compression: float | None = None,
        steer_steps: Sequence[int] | None = None,
        activation: str = "swiglu",
        activation_options: Mapping[str, float] | None = None,
        implementation: str | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_counts(d_model=d_model, d_hidden=d_hidden, num_experts=num_experts, rank=rank)
        check_non_negative(size_weight=size_weight)
        RAGGED_DOT.check_name(implementation)

        def linear(sizes: dict[str, int]) -> TensorTrain:
            d_in, d_out = sizes.values()
            return TensorTrain(d_in, d_out, num_experts, rank, implementation, rngs)

        super().__init__(linear, d_model, d_hidden, Activation.checked(activation, activation_options))
        self.size_weight, self.full_size = size_weight, len(self.projections) * d_model * d_hidden
        self.target, self.steer_steps = self._checked_target(compression, steer_steps)
        zeros, axes = jnp.zeros(num_experts, jnp.int32), ("num_experts",)
        self.steps = sharding.declare(StepCount(sharding.place(zeros, axes), starts_with_each_run=True), *axes)

    def _checked_target(self, compression: Any, steps: Any) -> tuple[int | None, tuple[int, int]]:
        if compression is None and steps is None:
            return None, (0, 0)
        if compression is None or not isinstance(steps, Sequence) or len(steps) != 2:
            raise UsageError("compression and steer_steps=[first, last] go together: set both or neither.")
        check_positive(compression=compression)
        check_counts(0, **{"The first of steer_steps": steps[0]})
        check_counts(steps[0] + 1, **{"The last of steer_steps": steps[1]})
        if compression > (most := self.full_size / sum(train.size(1, 1, 1) for train in self.projections)):
            raise UsageError(f"compression={compression} is out of reach: ranks of 1 give {most:.3g}.")
        return int(self.full_size / compression), (steps[0], steps[1])

    def __call__(self, rows: Float[Array, "m d"], group_sizes: Int[Array, " experts"]) -> Float[Array, "m d"]:
        return self._apply(jnp.asarray(rows), group_sizes)

    def penalty(self) -> Float[Array, ""]:
        """Returns the weighted size penalty, which the layer adds to `Stats.aux_loss`."""
        sizes = sum(train.size(*(gate.sum(1) for gate in train.gates)) for train in self.projections)
        applies = self.target is None or self.steps[...] < self.steer_steps[0]
        return self.size_weight * jnp.mean(applies * sizes) / self.full_size

    def after_step(self) -> None:
        """Counts an optimizer step, and with a `compression` target steers the gates towards it."""
        self.steps[...] += 1
        if self.target is not None:
            gates = [gate for train in self.projections for gate in train.rank_gates]
            steer = sharding.with_auto_axes(self._steered, sharding.spec("num_experts"))
            for gate, value in zip(gates, steer([gate[...] for gate in gates], self.steps[...]), strict=True):
                gate.set_value(value)

    def warning_for(self, steps: int) -> str | None:
        if (last := self.steer_steps[1]) <= steps:
            return None
        return f"steer_steps ends at {last}, after train.steps={steps}, so compression may be missed."

    def _steered(self, gates: list[Array], steps: Int[Array, " experts"]) -> list[Array]:
        """Fades the gates below one threshold of strength: the lowest at which the experts fit the target."""
        strengths = [jnp.sort(jax.nn.relu(gate), 1).mean(0) for gate in gates]
        thresholds = jnp.sort(jnp.concatenate([jnp.zeros(1), *strengths]))
        ranks = [jnp.maximum(1, (strength > thresholds[:, None]).sum(1)) for strength in strengths]
        sizes = sum(train.size(*ranks[3 * i : 3 * i + 3]) for i, train in enumerate(self.projections))
        choice, (first, last) = jnp.argmax(jnp.less_equal(sizes, self.target or 0)), self.steer_steps
        fade = jnp.where(steps > first, 1 - 1 / jnp.maximum(last - steps + 1, 1), 1)[:, None]
        places = [jnp.argsort(jnp.argsort(-gate)) for gate in gates]
        return [jnp.where(p < rank[choice], g, g * fade) for g, p, rank in zip(gates, places, ranks, strict=True)]

    def pruned_size(self) -> int:
        """Returns the number of parameters that `prune` leaves, over all experts."""
        return len(self.steps) * sum(train.size(*train.open_ranks()) for train in self.projections)

    def prune(self) -> None:
        """Removes the units of each rank whose gate is zero, in place. The outputs stay the same."""
        for train in self.projections:
            train.prune()
