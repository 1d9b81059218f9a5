"""One attempt at a job: it starts the tasks, has them save in time, and queues the job again if it was cut short."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import filelock
import tenacity

from moe.cluster import slurm
from moe.errors import RunError, note
from moe.runs.folder import RunFolder
from moe.runtime import setup
from moe.study.folder import record_crash
from moe.study.runner import CLAIM

_MOST_TIMES_AT_ONE_STEP = 3  # The first may have spent its time on filling the caches.
_TERMINATED = 128 + signal.SIGTERM

# A busy controller lets calls time out, and no user is there to try again.
_ask = tenacity.retry(stop=tenacity.stop_after_attempt(3), wait=tenacity.wait_fixed(2), reraise=True)(slurm.call)


@contextlib.contextmanager
def _process_flags() -> Iterator[list[str]]:
    """Yields the flags by which several tasks find the first, which runs on this node."""
    if int(os.environ.get("SLURM_NTASKS") or os.environ["SLURM_JOB_NUM_NODES"]) == 1:
        yield []
        return
    host = _ask("sinfo", "--all", "--noheader", f"--nodes={os.environ['SLURMD_NODENAME']}", "--format=%o")
    with socket.socket() as reservation:  # It never listens, so the task can, and no other job is given its port.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((host, 0))
        yield ["--cluster=slurm", f"--coordinator={host}:{reservation.getsockname()[1]}"]


class _Attempt:
    def __init__(self, order: slurm.Order) -> None:
        self._order = order
        self._job_id = os.environ["SLURM_JOB_ID"]
        self._log = slurm.log_file(order["run_dir"])
        self._log.touch()
        self._log_start = self._log.stat().st_size
        self._is_warned = False
        self._is_ending = False

    def _facts(self) -> dict[str, str]:
        """Returns what Slurm knows of the job. A path may look like a field, and comes after those that count."""
        return dict(reversed(re.findall(r"(\w+)=(\S*)", _ask("scontrol", "show", "job", self._job_id))))

    def _output(self) -> str:
        with self._log.open("rb") as log:
            log.seek(self._log_start)
            return log.read().decode(errors="replace")

    def _pass_warning_on(self, *_: object) -> None:
        self._is_warned = True
        with contextlib.suppress(RunError):
            self._is_ending = self._facts()["JobState"] != "RUNNING"
            if not self._is_ending:  # Otherwise Slurm has told the tasks itself.
                slurm.call("scancel", "--signal=TERM", self._job_id)

    @contextlib.contextmanager
    def _tasks(self) -> Iterator[subprocess.Popen[bytes]]:
        """Starts the tasks, and at the end waits for them."""
        # In place of any that suited the login node.
        variables = {"JAX_PLATFORMS": "cpu" if self._order["platform"] == "cpu" else "", "JAX_NUM_CPU_DEVICES": "1"}
        if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):  # The srun of Slurm 22.05 does not inherit it.
            variables["SRUN_CPUS_PER_TASK"] = cpus
        # Whatever the site's defaults, a task that has saved must not bring down one that is still saving.
        srun = ["srun", "--export=ALL", "--kill-on-bad-exit=0", "--wait=0"]
        with _process_flags() as flags, tempfile.TemporaryFile("w+") as order:
            json.dump(self._order, order)
            order.seek(0)
            signal.signal(signal.SIGTERM, self._pass_warning_on)
            with subprocess.Popen(
                [*srun, *slurm.JOB, "--task", *flags], stdin=order, env=os.environ | variables
            ) as own:
                yield own

    def _record_crash(self, cause: str) -> None:
        if self._order["kind"] == "run":
            record_crash(Path(self._order["run_dir"]), cause)

    def _check_progress(self) -> None:
        """Raises if one time limit after another finds the run at the same step."""
        run_dir = self._order["run_dir"]
        step = max(RunFolder(run_dir).checkpoints.steps(), default=0)
        with slurm.own_file(run_dir, "steps.txt").open("a+") as steps:
            print(step, file=steps)
            steps.seek(0)
            times = steps.read().split().count(str(step))
        if times >= _MOST_TIMES_AT_ONE_STEP:
            cause = (
                f"The job ran out of time {times} times at step {step}, so it is not queued again. Submit it with a "
                "longer --time, or if saving is what takes too long, with more seconds in --signal=B:TERM@SECONDS."
            )
            self._record_crash(cause)
            raise RunError(cause)

    def _last_words(self) -> str:
        lines = [line for line in self._output().splitlines() if line.strip()]
        ours = [line.removeprefix("Error: ") for line in lines if line.startswith("Error: ")]
        # How a task was killed says more than whatever it printed last.
        others = [line for line in lines if not re.match("srun: (?!error: .*: (Killed|Out Of Memory|Segm))", line)]
        return (ours or others or ["It printed nothing."])[-1]

    def run(self) -> int:
        with self._tasks() as tasks:
            # Slurm kills an ending job within seconds, and this process with it, so it cannot wait for a long save.
            while (code := tasks.poll()) is None and not self._is_ending:
                time.sleep(0.2)
            return 0 if code == 0 else self._after_stop(code or _TERMINATED)

    def _after_stop(self, code: int) -> int:
        """Queues the job again if it was cut short, and returns its exit code."""
        facts = self._facts()
        is_running = facts["JobState"] == "RUNNING"
        is_preempted = facts.get("PreemptTime", "None") != "None"
        # The code alone does not tell: a task that outlives another by a moment fails with an error of its own.
        if is_running and not (code == _TERMINATED or self._is_warned or is_preempted):
            self._record_crash(self._last_words())
            return code
        # Once a job is ending, only its log tells scancel from the end of a pre-emption's grace time.
        is_cancelled = re.search(rf"\*\*\* JOB {self._job_id} ON \S+ CANCELLED AT \S+ \*\*\*", self._output())
        if not (is_running or facts["Reason"] == "TimeLimit" or (is_preempted and not is_cancelled)):
            return _TERMINATED  # It was cancelled, or Slurm has queued it again already.
        if not is_preempted:
            self._check_progress()
        note(f"Job {self._job_id} {'was pre-empted' if is_preempted else 'is out of time'}, and is queued again.")
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _ask("scontrol", "requeue", self._job_id)
        return _TERMINATED


def supervise(order: slurm.Order) -> int:
    """Does an attempt, and returns its exit code. A run of a sweep is claimed first."""
    setup.keep_off_the_gpus()
    if order["kind"] != "run":
        return _Attempt(order).run()
    try:
        with filelock.FileLock(Path(order["run_dir"], CLAIM), timeout=1):  # `moe submit` holds it for a moment.
            return _Attempt(order).run()
    except filelock.Timeout:
        note("This run is left to another sweep on this folder.")
        return 0
