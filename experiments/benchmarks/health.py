"""What each block's figures add to the time of a run: `python -m experiments.benchmarks.health CONFIG [key=value]`."""

import sys
from collections.abc import Callable

import jax
import numpy as np

from moe.config.building import build_mesh
from moe.config.capacity import capacity_in
from moe.config.loading import load_config
from moe.config.schema import Config
from moe.diagnostics.timing import interleaved
from moe.runtime import setup
from moe.sources.dataset import without_files
from moe.training.building import build
from moe.training.probe import Probe
from moe.training.resolving import resolve

ROUNDS = 60


def from_row_to_row(config: Config, mesh: jax.sharding.Mesh) -> Callable[[], None]:
    parts, train, capacity = build(config, open_data=without_files), config.train, capacity_in(config, 1)
    step = parts.step(config, mesh)
    ids = np.random.default_rng(0).integers(0, config.model.vocab_size or 1, (train.batch_size, train.seq_len + 1))
    batch = step.placed(parts.data.collate([{"tokens": row} for row in ids]))
    state, probe = step.initialize(config.seed), Probe(step, train.log_every)

    def call() -> None:
        nonlocal state
        if train.log_blocks:
            jax.block_until_ready(probe(state, batch, capacity))
        for _ in range(train.log_every):
            state, _ = jax.block_until_ready(step(state, batch, capacity))

    return call


def main(file: str, *overrides: str) -> None:
    configs = {on: resolve(load_config(file, [*overrides, f"train.log_blocks={on}"])) for on in (False, True)}
    with jax.set_mesh(mesh := build_mesh(configs[True].mesh, jax.devices())):
        seconds = interleaved({on: from_row_to_row(config, mesh) for on, config in configs.items()}, ROUNDS)
    low, median, high = np.percentile(np.divide(seconds[True], seconds[False]), [25, 50, 75])
    print(f"With train.log_blocks, steps take {median:.3f} of the time (quartiles {low:.3f} to {high:.3f}).")


if __name__ == "__main__":
    setup.quiet_logs()
    setup.keep_freed_memory()
    main(*sys.argv[1:])
