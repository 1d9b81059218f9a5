"""A whole sweep, from its plan to its report."""

import os
from collections.abc import Mapping, Sequence

from moe.config.loading import FileOrMapping
from moe.config.overrides import Overrides, as_changes, as_tree
from moe.errors import UsageError, counted, warn
from moe.runs.folder import Row
from moe.study import runner
from moe.study.folder import Job, SweepFolder
from moe.study.planning import Plan, plan_apart
from moe.study.report import write_report
from moe.study.results import read_study


def sweep(sweep: FileOrMapping, overrides: Overrides = None) -> list[Row]:
    """Trains every setting at every seed as `moe sweep` does, or resumes that, and writes the report.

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
    plan = plan_apart(source, changes)
    if crashes := carry_out(plan, plan.jobs, f"moe.sweep({source!r}, {dict(changes)!r})"):
        warn(f"{counted(crashes, 'run')} crashed, as the rows' status and error say. The same call tries again.")
    return read_study(SweepFolder(plan.sweep.run_dir)).table()


def carry_out(plan: Plan, jobs: Sequence[Job], command: str) -> int:
    """Does what is left of `jobs`, which may be a shard of the plan's. Returns how many crashed."""
    SweepFolder(plan.sweep.run_dir).begin(plan.sweep, plan.jobs, command)
    crashes = runner.run(jobs, plan.cards)
    print(write_report(plan.sweep.run_dir))
    return crashes
