"""Send a run or a sweep to Slurm, which goes on through time limits and pre-emption, or show what is left of it."""

import argparse
import itertools
import shlex
from collections.abc import Sequence
from pathlib import Path

from moe.cli import shared, sweep
from moe.cluster import slurm
from moe.errors import UsageError

USAGE = "{train [CONFIG] | sweep SWEEP} [key=value ...] [--gpus-per-node N] [--dry-run] [--SBATCH-OPTION=VALUE ...]"


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("kind", choices=("train", "sweep"), help="the command to run in Slurm")
    command.add_argument("words", nargs="*", metavar="FILE key=value", help="as that command takes them")
    command.add_argument(
        "--gpus-per-node", default="0", metavar="[TYPE:]N", help="the most that a job takes of one node. default: CPU"
    )
    command.add_argument("--dry-run", action="store_true", help="check the config, print the script, and stop")
    command.epilog = "Any other option goes to sbatch, such as --partition=gpu or --time=4:00:00."


def _sbatch_options(words: Sequence[str]) -> list[str]:
    options = [word for word in words if word.startswith("-") and word != "--"]
    for word, following in itertools.pairwise([*words, "--"]):
        is_value = not following.startswith("-") and "=" not in following and not Path(following).is_file()
        if word in options and (not word.startswith("--") or ("=" not in word and is_value)):
            raise UsageError(f"Write {word} in sbatch's long form, as one word, such as --partition=gpu.")
    return options


def run(arguments: argparse.Namespace) -> int:
    words = [word for word in arguments.words if not word.startswith("-")]
    cluster = slurm.Cluster(arguments.gpus_per_node, _sbatch_options(arguments.words), arguments.dry_run)
    cluster.check()
    if arguments.kind == "train":
        given = shared.given_config(argparse.Namespace(words=words))
        from moe.cluster.runs import submit_run

        submit_run(given, cluster)
        return 0
    if not words:
        raise UsageError("moe submit sweep needs a sweep's file.")
    changes = sweep.given_changes(words[1:])
    from moe.cluster.sweeps import submit_sweep

    gpus = [f"--gpus-per-node={cluster.gpus_per_node}"] if cluster.platform == "gpu" else []
    submit_sweep(words[0], changes, shlex.join(["moe", "submit", "sweep", *words, *gpus]), cluster)
    return 0
