"""Runs a sweep's jobs, in worker processes, side by side where there are several GPUs."""

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock
from tqdm import tqdm

from moe.config.keys import Tree
from moe.errors import UsageError, counted
from moe.study.folder import Job, read_result, record_crash
from moe.study.tuning import MAX_WIDENINGS

WORKER = [sys.executable, "-P", "-m", "moe.study.worker"]
LOG = "log.txt"
CLAIM = ".claim"  # Whoever does a run holds this lock in its folder.
SETTLED = ("finished", "diverged", "given up")  # A crash may have been the machine's fault, so it is tried again.


def shard(jobs: Sequence[Job], which: str | None) -> list[Job]:
    """Returns the jobs of shard I/N. Shards 0 and N are the same, so a job array may count from either 0 or 1.

    Every shard has all runs that tune, so none depends on another that may not have started.
    """
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", "0/1" if which is None else which)
    index, count = map(int, match.groups()) if match else (0, 0)
    if not count or index > count:
        raise UsageError(f"--shard {which} must be I/N with I from 0 to N, such as 2/4.")
    # Tuned runs go by name, since shards must agree before they know the values.
    reported = _distinct([job for job in jobs if not job.tunes], lambda job: job.title if job.tuned else job.run_dir)
    own = [*(job for job in jobs if job.tunes), *reported[index % count :: count]]
    return _distinct(own, lambda job: job.title if job.waits else job.run_dir)


def _distinct(jobs: Sequence[Job], key: Callable[[Job], Hashable]) -> list[Job]:
    """Returns the first job with each key, since settings with equal configs share their runs."""
    first = {key(job): job for job in reversed(jobs)}
    return [job for job in jobs if first[key(job)] is job]


def listing(jobs: Sequence[Job], trunk_flops: int, under_way: Mapping[Path, str] | None = None) -> str:
    """Returns the table that a dry run prints. A trunk counts once, with the FLOPs of one that has not begun.

    Args:
      under_way: The status of the runs in these folders, in place of their result's.
    """
    statuses = [(not job.waits and (under_way or {}).get(job.run_dir)) or job.status() for job in jobs]
    rows = [("Run", "Parameters", "Steps", "FLOPs", "Status", "Folder")]
    for job, status in zip(jobs, statuses, strict=True):
        figures = f"{job.parameters:,}", f"{job.config.train.steps:,}", f"{job.flops:.3g}"
        rows.append((job.title, *figures, status, "" if job.waits else str(job.run_dir)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(format, row, map("{}{}".format, "<>>><<", widths))).rstrip() for row in rows]

    def flops(of: Sequence[Job]) -> int:
        return sum(job.flops for job in of) + trunk_flops * len({job.trunk.run_dir for job in of if job.trunk})

    left = [job for job, status in zip(jobs, statuses, strict=True) if status not in SETTLED]
    untrained = [job for job, status in zip(jobs, statuses, strict=True) if status not in (*SETTLED, "to evaluate")]
    steps = sum(job.config.train.steps - (job.trunk.step if job.trunk else 0) for job in jobs)
    steps += sum({job.trunk.run_dir: job.trunk.step for job in jobs if job.trunk}.values())
    lines.append(f"{steps:,} steps and up to {flops(jobs):.3g} FLOPs in all, {flops(untrained):.3g} in unfinished runs")
    carried = dict.fromkeys((job.size, job.tuned_at) for job in jobs if job.size != job.tuned_at)
    lines += [f"Size {size} takes the values that are tuned at size {source}" for size, source in carried]
    if any(job.waits for job in jobs):
        lines.append(f"Tuning may add runs, for up to {MAX_WIDENINGS} more values of each key")
    return "\n".join([*lines, f"{counted(len(jobs), 'run')}, {len(left)} still to do"])


def environment() -> dict[str, str]:
    """Returns the variables under which another process imports the same modules as this one."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


def order(job: Job) -> Tree:
    """Returns all that a worker needs to know of a run, as JSON can hold it."""
    trunk = job.trunk and {
        "config": job.trunk.config.model_dump(mode="json"),
        "step": job.trunk.step,
        "inputs": job.trunk.inputs,
    }
    return {
        "config": job.config.model_dump(mode="json"),
        "capacities": job.capacities,
        "inputs": job.inputs,
        "trunk": trunk,
        "tasks": job.tasks and job.tasks.model_dump(),
        "log": str(job.run_dir / LOG),
    }


class _Worker:
    """A process that takes one job after another, so that it imports and compiles once. It ends with its input.

    It answers each order with a line. After a crash or a user's own code it ends instead, and is replaced.
    """

    def __init__(self, cards: list[str], first: Job) -> None:
        self.cards = cards
        self._uses_cache = first.config.train.compilation_cache  # JAX reads that setting once.
        variables = environment() | ({"CUDA_VISIBLE_DEVICES": ",".join(cards)} if cards else {})
        with (first.run_dir / LOG).open("ab") as log:
            # In its own session, so that Ctrl-C reaches it once, through `close`.
            self._process = subprocess.Popen(
                WORKER, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=variables, start_new_session=True
            )
        assert self._process.stdin is not None and self._process.stdout is not None
        self._orders, self._answers = self._process.stdin, self._process.stdout

    def can_take(self, job: Job, cards: list[str]) -> bool:
        is_alike = (self.cards, self._uses_cache) == (cards, job.config.train.compilation_cache)
        return is_alike and self._process.poll() is None

    def start(self, job: Job) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._orders.write(json.dumps(order(job)).encode() + b"\n")
            self._orders.flush()

    def is_done(self) -> bool:
        """Returns whether the worker has finished its job or has exited."""
        if not select.select([self._answers], [], [], 0)[0]:
            return self._process.poll() is not None
        if not os.read(self._answers.fileno(), 1):
            self._process.wait()
        return True

    def outcome(self, job: Job) -> tuple[bool, str]:
        """Records a crash, which the worker cannot. Returns whether there was one, and a line about the run."""
        code, log = self._process.returncode or 0, job.run_dir / LOG
        result = read_result(job.run_dir)
        if job.status() not in SETTLED:
            log.touch()
            last_words = log.read_text(errors="replace").strip().rpartition("\n")[2]
            error = f"Killed by signal {-code}, {signal.strsignal(-code)}." if code < 0 else last_words
            record_crash(job.run_dir, error)
            return True, f"crashed. {read_result(job.run_dir)['error']} See {log}"
        if result["status"] == "diverged":
            return False, result["error"]
        loss = result["evaluations"][job.own_capacity][job.measure.column]
        return False, f"{loss:.4f} {job.measure.unit}"

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._orders.close()
        self._process.wait()
        self._answers.close()


class _Task(NamedTuple):
    job: Job
    worker: _Worker
    claim: filelock.BaseFileLock


def _worker_for(job: Job, cards: list[str], idle: list[_Worker]) -> _Worker:
    """Returns a worker from `idle` or a new one, and ends any other idle one that holds memory on these cards."""
    for worker in [worker for worker in idle if not cards or set(cards) & set(worker.cards)]:
        idle.remove(worker)
        if worker.can_take(job, cards):
            return worker
        worker.close()
    return _Worker(cards, job)


def _claim(job: Job) -> filelock.BaseFileLock | None:
    """Returns the job's lock, or None if another sweep has the job or has done it since this one began."""
    job.run_dir.mkdir(parents=True, exist_ok=True)
    claim = filelock.FileLock(job.run_dir / CLAIM, timeout=0)
    with contextlib.suppress(filelock.Timeout):
        claim.acquire()
        if job.status() not in SETTLED:
            return claim
        claim.release()
    return None


def _next_job(waiting: Sequence[Job], active: Sequence[Job], free: Sequence[str], cards: Sequence[str]) -> Job | None:
    """Returns the first job that need not wait for a trunk, if enough cards are free for it."""
    growing = {job.trunk.run_dir for job in active if job.trunk and not job.trunk.checkpoint.exists()}
    ready = (job for job in waiting if job.trunk is None or job.trunk.run_dir not in growing)
    if (job := next(ready, None)) is None:
        return None
    has_room = job.config.mesh.fewest_devices <= len(free) if cards else not active
    return job if has_room else None


def run(jobs: Sequence[Job], cards: Sequence[str], check: Callable[[], None] = lambda: None) -> int:
    """Does what is left of `jobs`, and returns how many crashed. Without cards, they go one at a time.

    It waits for a tuning run that another sweep has, since later runs depend on it. A run that widens the
    tuning's grid is tried until it ends or is given up, and its crashes do not count. `check` is called
    all the while, and may end the sweep.
    """
    waiting = [job for job in jobs if job.status() not in SETTLED]
    place = counted(len(cards), "GPU") if cards else "CPU"
    print(f"{counted(len(jobs), 'run')}, {len(waiting)} still to do, on {place}", flush=True)
    crashes, free = 0, list(cards)
    active: list[_Task] = []
    idle: list[_Worker] = []
    layout = "{n}/{total} runs, {elapsed} gone, {remaining} left"
    bar = tqdm(initial=len(jobs) - len(waiting), total=len(jobs), bar_format=layout, smoothing=0, disable=not waiting)

    def ended(job: Job, outcome: str) -> None:
        bar.update()
        bar.write(f"[{bar.n}/{len(jobs)}] {job.title}: {outcome}")
        sys.stdout.flush()

    try:
        while waiting or active:
            for task in [task for task in active if task.worker.is_done()]:
                crashed, line = task.worker.outcome(task.job)
                crashes += crashed and not task.job.widens
                free = task.worker.cards + free
                if task.job.widens and task.job.status() == "crashed":
                    waiting.append(task.job)
                else:
                    ended(task.job, line)
                active.remove(task)
                idle.append(task.worker)
                task.claim.release()
            held = []
            while job := _next_job(waiting, [task.job for task in active], free, cards):
                waiting.remove(job)
                if claim := _claim(job):
                    count = job.config.mesh.fewest_devices
                    active.append(_Task(job, _worker_for(job, free[:count], idle), claim))
                    active[-1].worker.start(job)
                    del free[:count]
                elif job.tunes and job.status() not in SETTLED:
                    held.append(job)
                else:
                    ended(job, "left to another sweep on this folder")
            waiting[:0] = held
            check()
            time.sleep(0.5 if held else 0.05 if active else 0)
    finally:
        bar.close()
        for worker in idle:
            worker.close()
        for task in active:
            task.worker.close()
            task.claim.release()
    return crashes
