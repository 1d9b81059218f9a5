"""A whole sweep, from its plan to its report."""

import functools
import os
import signal
from collections.abc import Callable, Mapping
from pathlib import Path

from moe.buckets.writer import on_sigterm, writing
from moe.config.loading import FileOrMapping
from moe.config.overrides import Overrides, as_changes, as_tree
from moe.errors import UsageError, counted, warn
from moe.runs.folder import Row
from moe.study import runner
from moe.study.folder import Plan, SweepFolder
from moe.study.jobs import in_subprocess, plan_again, plan_here
from moe.study.ladder import read_ladder
from moe.study.report import write_report


def sweep(sweep: FileOrMapping, overrides: Overrides = None) -> list[Row]:
    """Trains every setting at every size and seed as `moe sweep` does, or resumes that, and writes the report.

    Runs happen in other processes, so the code that a config names must be in a file.

    Args:
      sweep: A sweep file, or a mapping of the same keys.
      overrides: Keys of the sweep, such as `seeds` or `run_dir`, and config keys for every run.

    Returns:
      The rows of `results.csv`, with numbers as numbers and None in empty cells.

    Example:
      sweep = {"base": "configs/tiny.yaml", "grid": {"model.moe.capacity_factor": [1.0, None]}, "seeds": [0]}
      rows = moe.sweep(sweep, {"run_dir": "runs/two"})
    """
    if not isinstance(sweep, str | os.PathLike | Mapping):
        raise UsageError(f"sweep must be the path of a YAML file or a mapping, got {sweep!r:.60}.")
    source = as_tree(sweep) if isinstance(sweep, Mapping) else os.fspath(sweep)
    # Not dotted yet, since the sweep's own keys are replaced whole.
    changes = list(as_tree(overrides).items()) if isinstance(overrides, Mapping) else as_changes(overrides)
    plan = in_subprocess(plan_here, source, changes)
    if crashes := run_plan(
        plan, f"moe.sweep({source!r}, {dict(changes)!r})", functools.partial(in_subprocess, plan_again)
    ):
        warn(f"{counted(crashes, 'run')} crashed, as the lines above say. The same call tries again.")
    return read_ladder(SweepFolder(plan.sweep.run_dir)).table()


def run_plan(plan: Plan, command: str, next_plan: Callable[[Plan], Plan], shard: str | None = None) -> int:
    """Does what is left of a shard, and plans again for as long as tuning decides more. Returns how many crashed."""
    with writing(SweepFolder(plan.sweep.run_dir).path, "sweep.json") as writer:
        if writer is None:
            return _run_plan(plan, command, next_plan, shard, lambda: None)
        with on_sigterm(signal.default_int_handler):  # So that it outlives its runs, and uploads what they save.
            return _run_plan(plan, command, next_plan, shard, writer.check)


def _run_plan(
    plan: Plan, command: str, next_plan: Callable[[Plan], Plan], shard: str | None, check: Callable[[], None]
) -> int:
    crashes = 0
    crashed: set[Path] = set()
    while True:
        jobs = [job for job in runner.shard(plan.jobs, shard) if not job.waits and job.run_dir not in crashed]
        SweepFolder(plan.sweep.run_dir).begin(plan, command)
        crashes += runner.run(jobs, plan.cards, check)
        crashed |= {job.run_dir for job in jobs if job.status() not in runner.SETTLED}
        if not any(job.waits for job in plan.jobs) or (later := next_plan(plan)).tunings == plan.tunings:
            break
        plan = later
    print(write_report(SweepFolder(plan.sweep.run_dir).path))  # A bucket then gets it too.
    return crashes
