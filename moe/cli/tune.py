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
    from moe.diagnostics.tune import CANDIDATES
    from moe.diagnostics.tuning import tune_kernels
    from moe.ops.tuning import tuning_file
    from moe.training.resolving import resolve

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Mosaic is timed in a second process.
    for tuned in tune_kernels(resolve(given), CANDIDATES[: arguments.candidates]):
        print(tuned, flush=True)
    print(f"Saved in {tuning_file()}")
    return 0
