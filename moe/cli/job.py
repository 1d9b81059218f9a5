"""What the script of `moe submit` runs: once to supervise the job, and with `--task` in each of its tasks."""

import argparse
import json
import sys

from moe import cli
from moe.cli import shared, train
from moe.cluster import slurm
from moe.config.loading import to_config
from moe.errors import RunError
from moe.runtime import hardware, setup


def _check_gpus() -> None:
    """Refuses to hold GPUs while training on CPU."""
    import jax

    if (platform := jax.default_backend()) != "gpu":
        cause = hardware.idle_gpu_warning(platform) or "Its node shows no NVIDIA GPU."
        raise RunError(f"This job asked for GPUs, and JAX cannot use them. {cause}")


def run(arguments: argparse.Namespace) -> int:
    order: slurm.Order = json.load(sys.stdin)
    if not arguments.task:
        from moe.cluster.attempt import supervise

        return supervise(order)
    if order["kind"] == "sweep":
        from moe.cluster.sweeps import go_on

        go_on(order["run_dir"])
        return 0
    shared.join_processes(arguments)
    if order["platform"] == "gpu":
        _check_gpus()
    if order["kind"] == "train":
        train.train(to_config(order["work"]))
    else:
        from moe.study import worker

        setup.keep_freed_memory()
        worker.carry_out(order["work"], trunk_alone=order["kind"] == "trunk")
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.set_defaults(command="job")
    parser.add_argument("--task", action="store_true")
    shared.add_process_flags(parser)
    sys.exit(cli.execute(run, parser.parse_args()))
