"""Runs a sweep's jobs, each in its own process, side by side where there are several GPUs."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

import filelock
from tqdm import tqdm

from moe.errors import UsageError, counted
from moe.study.folder import Job, read_result, write_result

WORKER = [sys.executable, "-P", "-m", "moe.study.worker"]
_SETTLED = ("finished", "diverged")  # A crash may have been the machine's fault, so it is tried again.


def shard(jobs: Sequence[Job], which: str | None) -> list[Job]:
    """Shards 0 and n are the same, so a job array may count from either 0 or 1."""
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", "0/1" if which is None else which)
    index, count = map(int, match.groups()) if match else (0, 0)
    if not count or index > count:
        raise UsageError(f"--shard {which} must be I/N with I from 0 to N, such as 2/4.")
    distinct = {job.run_dir: job for job in reversed(jobs)}  # Settings with equal configs share their runs.
    return [job for job in jobs if distinct[job.run_dir] is job][index % count :: count]


def listing(jobs: Sequence[Job]) -> str:
    width, statuses = max((len(job.title) for job in jobs), default=0), [job.status() for job in jobs]
    lines = [f"{job.title:<{width}}  {status:<11}  {job.run_dir}" for job, status in zip(jobs, statuses, strict=True)]
    return "\n".join(
        [*lines, f"{counted(len(jobs), 'run')}, {sum(status not in _SETTLED for status in statuses)} still to do"]
    )


def environment() -> dict[str, str]:
    """For a process that is to see the very modules that this one does."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


def order(job: Job) -> bytes:
    """The line that tells a worker what to do."""
    trunk = job.trunk and {
        "config": job.trunk.config.model_dump(mode="json"),
        "step": job.trunk.step,
        "inputs": job.trunk.inputs,
    }
    fields = {
        "config": job.config.model_dump(mode="json"),
        "capacities": job.capacities,
        "inputs": job.inputs,
        "trunk": trunk,
    }
    return json.dumps(fields).encode() + b"\n"


class _Process:
    """A job at work. The worker ends when its input closes, so it never outlives the sweep."""

    def __init__(self, job: Job, cards: list[str], claim: filelock.BaseFileLock) -> None:
        self.job = job
        self.cards = cards
        self._claim = claim
        self._log = job.run_dir / "log.txt"
        variables = environment()
        if cards:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(cards)
        with self._log.open("ab") as log:
            # In its own session, so that Ctrl-C reaches it once, through `close`.
            self._worker = subprocess.Popen(
                WORKER, stdin=subprocess.PIPE, stdout=log, stderr=log, env=variables, start_new_session=True
            )
        assert self._worker.stdin is not None
        self._input = self._worker.stdin
        with contextlib.suppress(BrokenPipeError):
            self._input.write(order(job))
            self._input.flush()

    def has_ended(self) -> bool:
        return self._worker.poll() is not None

    def outcome(self) -> tuple[bool, str]:
        """Records a crash, which the worker cannot. Returns whether there was one, and a line about the run."""
        job, code = self.job, self._worker.returncode
        result = read_result(job.run_dir)
        if job.status() not in _SETTLED:
            last_words = self._log.read_text(errors="replace").strip().rpartition("\n")[2][-500:]
            error = f"Killed by signal {-code}, {signal.strsignal(-code)}." if code < 0 else last_words
            # A finished run that fails at a further capacity keeps what it has.
            status = "finished" if result["status"] == "finished" else "crashed"
            write_result(job.run_dir, result | {"status": status, "error": error})
            return True, f"crashed. {error} See {self._log}"
        if result["status"] == "diverged":
            return False, result["error"]
        return False, f"{result['evaluations'][job.own_capacity]['val_bits_per_byte']:.4f} bits per byte"

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._input.close()
        self._worker.wait()
        self._claim.release()


def _claim(job: Job) -> filelock.BaseFileLock | None:
    """None if another sweep has the job, or has done it since this one began."""
    job.run_dir.mkdir(parents=True, exist_ok=True)
    claim = filelock.FileLock(job.run_dir / ".claim", timeout=0)
    with contextlib.suppress(filelock.Timeout):
        claim.acquire()
        if job.status() not in _SETTLED:
            return claim
        claim.release()
    return None


def _next_job(waiting: Sequence[Job], active: Sequence[Job], free: Sequence[str], cards: Sequence[str]) -> Job | None:
    """The first that need not wait for a trunk, if there is room for it."""
    growing = {job.trunk.run_dir for job in active if job.trunk and not job.trunk.checkpoint.exists()}
    ready = (job for job in waiting if job.trunk is None or job.trunk.run_dir not in growing)
    if (job := next(ready, None)) is None:
        return None
    has_room = job.config.mesh.fewest_devices <= len(free) if cards else not active
    return job if has_room else None


def run(jobs: Sequence[Job], cards: Sequence[str]) -> int:
    """Does what is left of `jobs`, and returns how many crashed. Without cards, they go one at a time."""
    waiting = [job for job in jobs if job.status() not in _SETTLED]
    place = counted(len(cards), "GPU") if cards else "CPU"
    print(f"{counted(len(jobs), 'run')}, {len(waiting)} still to do, on {place}", flush=True)
    crashes, free = 0, list(cards)
    active: list[_Process] = []
    layout = "{n}/{total} runs, {elapsed} gone, {remaining} left"
    bar = tqdm(initial=len(jobs) - len(waiting), total=len(jobs), bar_format=layout, smoothing=0, disable=not waiting)

    def ended(job: Job, outcome: str) -> None:
        bar.update()
        bar.write(f"[{bar.n}/{len(jobs)}] {job.title}: {outcome}")
        sys.stdout.flush()

    try:
        while waiting or active:
            for process in [process for process in active if process.has_ended()]:
                crashed, line = process.outcome()
                crashes, free = crashes + crashed, free + process.cards
                ended(process.job, line)
                active.remove(process)
                process.close()
            while job := _next_job(waiting, [process.job for process in active], free, cards):
                waiting.remove(job)
                if claim := _claim(job):
                    count = job.config.mesh.fewest_devices
                    active.append(_Process(job, free[:count], claim))
                    del free[:count]
                else:
                    ended(job, "left to another sweep on this folder")
            time.sleep(0.25 if active else 0)
    finally:
        bar.close()
        for process in active:
            process.close()
    return crashes
