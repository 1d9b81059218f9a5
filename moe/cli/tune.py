"""Time tile sizes and back ends for a config's experts on this GPU, and save the best for later runs."""

import argparse
import os

from moe.cli import shared
from moe.diagnostics.tune import CANDIDATES
from moe.diagnostics.tuning import tune_kernels
from moe.errors import check_counts
from moe.ops.tuning import tuning_file

USAGE = f"{shared.CONFIG_USAGE} [--candidates N]"


def add_arguments(command: argparse.ArgumentParser) -> None:
    shared.add_config(command)
    command.add_argument(
        "--candidates", type=int, default=len(CANDIDATES), metavar="N", help="sizes to try; default: %(default)s"
    )


def run(arguments: argparse.Namespace) -> int:
    from moe.training.resolving import resolve

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Mosaic is timed in a second process.
    check_counts(0, **{"--candidates": arguments.candidates})
    for tuned in tune_kernels(resolve(shared.given_config(arguments)), CANDIDATES[: arguments.candidates]):
        print(tuned, flush=True)
    print(f"Saved in {tuning_file()}")
    return 0
