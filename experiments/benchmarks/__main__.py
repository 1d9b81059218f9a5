"""Times forward plus backward beside the peers, on one device, and writes a table and a plot."""

import argparse
import functools
import importlib.metadata
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from experiments.benchmarks import commands, compiled
from experiments.benchmarks.cases import SIZES
from experiments.benchmarks.report import HEADER, Result, against_pytorch, hardware_name, table_row, write_report
from experiments.benchmarks.suites import HAS_TORCH, SUITES, Comparison
from moe.diagnostics.timing import interleaved
from moe.runtime.hardware import has_nvidia_gpu
from moe.runtime.setup import keep_freed_memory

_FAR_BEHIND = 6  # Times the first contender's time for the same work.


def measure(suite: str, comparison: Comparison, rounds: int, turn: float) -> Iterator[Result]:
    """Times the contenders. Those far behind meet the first apart, where their memory traffic disturbs no other."""
    contenders = comparison.contenders
    calls, first = {name: contender.call for name, contender in contenders.items()}, next(iter(contenders))
    rounds, turn = (min(rounds, 3), 0) if comparison.is_long else (rounds, turn)
    timed = functools.partial(interleaved, pause=turn / 10, turn=turn)
    behind = []
    if len(calls) > 2:
        trial = {name: interleaved({name: call}, 1)[name][0] / contenders[name].work for name, call in calls.items()}
        behind = [name for name in calls if trial[name] > _FAR_BEHIND * trial[first]]
    far = timed({name: calls[name] for name in (first, *behind)}, min(rounds, 3)) if behind else {}
    close = timed({name: call for name, call in calls.items() if name not in behind}, rounds)
    for name, contender in contenders.items():
        seconds = far if name in behind else close
        low, median, high = np.percentile(seconds[name], [25, 50, 75])
        ratio, q1, q3 = np.percentile(np.divide(seconds[name], seconds[first]), [50, 25, 75])
        gflops, mib = comparison.flops * contender.work / median / 1e9, contender.peak_bytes / 2**20
        yield Result(suite, comparison.case, name, 1e3 * median, 1e3 * (high - low), ratio, q1, q3, gflops, mib)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.benchmarks", description=__doc__)
    parser.add_argument(
        "--suites",
        nargs="+",
        choices=[*SUITES, "commands", "compiled"],
        default=list(SUITES),
        help="default: all but the last two",
    )
    parser.add_argument("--sizes", choices=SIZES, help="default: by the device")
    parser.add_argument("--against", default="HEAD", metavar="COMMIT", help="what the commands are compared with")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--turn", type=float, default=0.5, help="seconds for each contender in each round")
    switch: dict[str, Any] = {"action": argparse.BooleanOptionalAction, "default": True}
    parser.add_argument("--keep-freed-memory", **switch, help="tune glibc as `moe train` does, for all contenders")
    parser.add_argument("--compile", **switch, help="add torch.compile, which takes about a minute for each case")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    arguments = parser.parse_args(argv)
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    # PyTorch needs room on the card too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Or JAX, on missing CUDA's libraries, turns off the GPU compiler too.
    if "compiled" in arguments.suites and not has_nvidia_gpu():
        jax.config.update("jax_platforms", "cpu")
    if arguments.keep_freed_memory:
        keep_freed_memory()
    if "compiled" in arguments.suites:
        compiled.write_table(arguments.out)
    if timed := [suite for suite in (*SUITES, "commands") if suite in arguments.suites]:
        _time(timed, arguments, f"{parser.prog} {' '.join(argv)}".strip())


def _time(suites: list[str], arguments: argparse.Namespace, command: str) -> None:
    sizes = SIZES[arguments.sizes or ("cpu" if jax.default_backend() == "cpu" else "gpu")]
    packages = ["jax", "flax", *["torch", "transformers"] * HAS_TORCH]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    setting = f"`{command}` on {hardware_name()}, in {sizes.main[0].dtype}, with {versions}."
    if flags := os.environ.get("MOE_CXXFLAGS"):
        setting += f" The native kernels were built with `{flags}`."
    if not HAS_TORCH:
        setting += " PyTorch is not installed, so it is left out."
    print(setting, HEADER, sep="\n\n", flush=True)
    results = []
    for suite in suites:
        for comparison in (
            SUITES[suite](sizes, arguments.compile) if suite in SUITES else commands.comparisons(arguments.against)
        ):
            results += (measured := list(measure(suite, comparison, arguments.rounds, arguments.turn)))
            print(*map(table_row, measured), sep="\n", flush=True)
            del comparison  # Its arrays would stay on the card while the next comparison is set up.
            write_report(results, setting, arguments.out)
    print(f"\n{against_pytorch(results)}\n\nWritten to {arguments.out}")


if __name__ == "__main__":
    main(sys.argv[1:])
