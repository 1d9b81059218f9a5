"""A sweep's plan. Making it starts JAX, which would take the GPUs from the runs, so Python leaves that to a process."""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from moe.config.keys import Tree
from moe.config.overrides import Changes
from moe.errors import RunError, UsageError
from moe.runtime import hardware, setup
from moe.study import runner
from moe.study.folder import Plan, SweepFolder
from moe.study.jobs import plan_jobs
from moe.study.sweep_file import load_sweep


def plan_here(source: str | Tree, changes: Changes) -> Plan:
    """For commands. This process then keeps off the GPUs for good."""
    setup.keep_off_the_gpus()
    sweep = load_sweep(source, changes, lambda run_dir: SweepFolder(run_dir).kept_keys())
    return plan_jobs(sweep, hardware.usable_cards())


def plan_again(earlier: Plan) -> Plan:
    """With what tuning has found since."""
    setup.keep_off_the_gpus()
    plan = plan_jobs(earlier.sweep, earlier.cards, warns=False)
    if {job.run_dir for job in earlier.jobs if job.tunes and not job.widens} - {job.run_dir for job in plan.jobs}:
        raise RunError(
            "The data, the code or the first weights have changed since the sweep began. Start it again, and it redoes "
            "what that touches."
        )
    return plan


def apart(planner: Callable[..., Plan], *arguments: object) -> Plan:
    """That process also sees what the runs will: the user's files as they are now, and nothing of a notebook."""
    with tempfile.TemporaryDirectory(prefix="moe-") as scratch:
        exchange = Path(scratch, "plan")
        exchange.write_bytes(pickle.dumps((planner, arguments)))
        command = [sys.executable, "-P", "-c", f"import {__name__}; {__name__}._main()", str(exchange)]
        if code := subprocess.run(command, env=runner.environment(), check=False).returncode:
            raise RunError(f"Checking the sweep failed with exit code {code}. Its own output says why.")
        answer = pickle.loads(exchange.read_bytes())
    if isinstance(answer, Exception):
        raise answer
    return answer


def _main() -> None:
    exchange = Path(sys.argv[1])
    setup.for_a_command()
    planner, arguments = pickle.loads(exchange.read_bytes())
    try:
        answer = planner(*arguments)
    except (UsageError, RunError) as error:
        answer = error
    exchange.write_bytes(pickle.dumps(answer))
