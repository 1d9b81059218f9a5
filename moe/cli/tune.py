"""Time tile sizes and back ends for a config's experts on this GPU, and save the best for later runs."""

import argparse
import os

from moe.cli import shared
from moe.errors import check_counts

USAGE = f"{shared.CONFIG_USAGE} [--candidates N]"


def add_arguments(command: argparse.ArgumentParser) -> None:
    shared.add_config(command)
    command.add_argument("--candidates", type=int, metavar="N", help="tile sizes to try; default: all")


def run(arguments: argparse.Namespace) -> int:
    check_counts(0, **{"--candidates": arguments.candidates or 0})
    given = shared.given_config(arguments)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Mosaic is timed in a second process.
    import jax

    from moe import sharding
    from moe.config.building import mesh_shape
    from moe.diagnostics.tuning import tune_experts
    from moe.ops.tuning import tuning_file
    from moe.training.building import build
    from moe.training.planning import resolve_for_a_plan

    config, open_data = resolve_for_a_plan(given)
    mesh = mesh_shape(config.mesh, max(jax.device_count(), config.mesh.fewest_devices), "gpu")
    with jax.sharding.use_abstract_mesh(sharding.abstract_mesh(mesh)):  # One card is enough to tune for many.
        model = build(config, open_data=open_data).model.abstract
    sizes = {"microbatch": config.train.batch_size // config.train.microbatches, "seq_len": config.train.seq_len}
    for tuned in tune_experts(model, **sizes, mesh=mesh, candidates=arguments.candidates):
        print(tuned, flush=True)
    print(f"Saved in {tuning_file()}")
    return 0
