"""Times a config's step with XLA's latency-hiding scheduler and without, and compares the gradients.

That scheduler runs exchanges beside other work. Others have reported corrupt gradients under it.
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from moe.config.building import build_mesh
from moe.config.capacity import capacity_in
from moe.config.loading import load_config
from moe.config.schema import Config
from moe.data.batch import Batch
from moe.diagnostics.timing import interleaved
from moe.doctor.verification import verify_kernels
from moe.runtime import setup
from moe.sources.dataset import without_files
from moe.training.building import build
from moe.training.norms import Metrics
from moe.training.resolving import resolve
from moe.training.step import State, Step

FLAG = "xla_gpu_enable_latency_hiding_scheduler"
LIMIT = 0.02  # Of an array's norm. Atomic sums alone differ by far less.
ROUNDS = 5


@jax.jit
def difference(got: PyTree, want: PyTree) -> Float[Array, ""]:
    """Returns the largest difference over the arrays, each relative to its norm."""

    def relative(got: Array, want: Array) -> Array:
        got, want = (jnp.asarray(x, jnp.float32) for x in (got, want))
        return jnp.linalg.vector_norm(got - want) / jnp.maximum(jnp.linalg.vector_norm(want), 1e-30)

    return functools.reduce(jnp.maximum, jax.tree.leaves(jax.tree.map(relative, got, want)))


class _Programs:
    """One state, which the step's two programs take turns on."""

    _state: State

    def __init__(self, config: Config, step: Step, batch: Batch) -> None:
        self._step, self._batch, self._seed = step, batch, config.seed
        self._capacity = capacity_in(config, 1)
        lowered = step.traced[self._capacity].lower()
        self._compiled = {is_on: lowered.compile({FLAG: is_on}) for is_on in (False, True)}

    def advance(self, is_on: bool) -> Metrics:
        self._step.compiled = {self._capacity: self._compiled[is_on]}
        self._state, metrics = jax.block_until_ready(self._step(self._state, self._batch, self._capacity))
        return metrics

    def gradients(self, is_on: bool) -> PyTree:
        """Returns the timed program's gradient norm and moments, which after one step follow from the gradients."""
        vars(self).pop("_state", None)  # Two states may not fit.
        self._state = self._step.initialize(self._seed)
        grad_norm = self.advance(is_on).grad_norm
        return grad_norm, self._state.optimizer


def main(file: str, *overrides: str) -> int:
    config = resolve(load_config(file, overrides))
    train, mesh = config.train, build_mesh(config.mesh, jax.devices())
    with jax.set_mesh(mesh):
        parts = build(config, open_data=without_files)
        verify_kernels(parts.model.abstract, train.seq_len, {parts.data.collate.is_packed})
        step = parts.step(config, mesh)
        ids = np.random.default_rng(0).integers(0, config.model.vocab_size or 1, (train.batch_size, train.seq_len + 1))
        programs = _Programs(config, step, step.placed(parts.data.collate([{"tokens": row} for row in ids])))
        want = programs.gradients(False)
        again, error = (float(difference(programs.gradients(is_on), want)) for is_on in (False, True))
        del want
        seconds = interleaved({is_on: functools.partial(programs.advance, is_on) for is_on in (False, True)}, ROUNDS)
    off, on = (1e3 * np.median(seconds[is_on]) for is_on in (False, True))
    print(f"A step takes {off:,.1f} ms without {FLAG}, and {on:,.1f} ms with it: {on / off:.3f} of the time.")
    print(f"With it, the gradients differ by {error:.1e}. Two steps without it differ by {again:.1e}.")
    if not error <= LIMIT:
        print(f"That is over the limit of {LIMIT}. Leave the scheduler off here.")
    return int(not error <= LIMIT)


if __name__ == "__main__":
    setup.quiet_logs()
    sys.exit(main(*sys.argv[1:]))
