"""`moe submit sweep`: a job for each run that can start, and one that follows them to queue more or to report."""

import dataclasses
from pathlib import Path

import filelock
import pydantic

from moe.cluster import slurm
from moe.config import yaml_text
from moe.config.keys import Tree
from moe.config.overrides import Changes
from moe.errors import RunError, UsageError, counted, note
from moe.files import is_url, read_json, write_json
from moe.runs.folder import RunFolder
from moe.study import runner
from moe.study.folder import MOST_CRASHES, Job, Plan, SweepFolder
from moe.study.jobs import check_unchanged, plan_again, plan_here
from moe.study.report import write_report
from moe.study.sweep_file import SweepFile

_SUBMISSION = "submission.json"


class _Submission(pydantic.BaseModel):
    """A sweep as it was last submitted, for the jobs that follow its runs. Later edits of its files do not count.

    Attributes:
      planned: The runs that every later plan must have.
      tries: How many jobs each run has had. One that crashed or was cancelled waits for the user's next command.
    """

    name: str
    source: Tree
    changes: Changes
    command: str
    cluster: slurm.Cluster
    planned: list[Path] = []
    tries: dict[Path, int] = {}


def _is_claimed(run_dir: Path) -> bool:
    try:
        if (run_dir / runner.CLAIM).exists():
            with filelock.FileLock(run_dir / runner.CLAIM, timeout=0):
                pass
    except filelock.Timeout:
        return True
    return False


class _Stage:
    """Queues the runs of a plan that can start.

    Attributes:
      queued: The job of each run and trunk that has one.
      elsewhere: The runs that a `moe sweep` is doing.
    """

    def __init__(self, plan: Plan, submission: _Submission) -> None:
        self.plan = plan
        self.runs = runner.shard(plan.jobs, None)
        self._tries = submission.tries
        self._cluster = submission.cluster
        self._queue = self._cluster.queue()
        self._by_name = dict(self._queue)
        self.queued: dict[Path, slurm.Queued] = {}
        self.elsewhere: list[Path] = []
        for run in self.runs:
            if not run.waits:
                self._take(run)

    def _find(self, run_dir: Path) -> slurm.Queued | None:
        if job := self._by_name.get(slurm.job_name(run_dir)):
            self.queued[run_dir] = job
            self._tries.setdefault(run_dir, 1)
        return self.queued.get(run_dir)

    def _submit(self, kind: slurm.Kind, run_dir: Path, run: Job, after: str | None = None) -> slurm.Queued:
        job = self._cluster.submit(kind, str(run_dir), runner.order(run), run.config.mesh.fewest_devices, after)
        self.queued[run_dir] = job
        self._tries[run_dir] = self._tries.get(run_dir, 0) + 1
        return job

    def _take(self, run: Job) -> None:
        trunk = run.trunk and self._find(run.trunk.run_dir)
        if self._find(run.run_dir) or (status := run.status()) in runner.SETTLED:
            return
        if self._tries.get(run.run_dir, 0) >= (MOST_CRASHES if run.widens and status == "crashed" else 1):
            return
        if not self._cluster.is_dry and _is_claimed(run.run_dir):
            self.elsewhere.append(run.run_dir)
        elif run.trunk and not run.trunk.checkpoint.exists() and not RunFolder(run.run_dir).checkpoints.exist():
            trunk = trunk or self._submit("trunk", run.trunk.run_dir, run)
            self._submit("run", run.run_dir, run, f"afterok:{trunk.job_id}")
        else:
            self._submit("run", run.run_dir, run)

    def follower(self) -> slurm.Queued:
        """Returns the job that plans again after the tuning, or else reports after all runs."""
        run_dir = self.plan.sweep.run_dir
        for name, job in self._queue:
            if name == slurm.job_name(run_dir) and job.state == "PENDING":  # One that runs may have had its turn.
                return job
        tuning = [self.queued[run.run_dir] for run in self.runs if run.tunes and run.run_dir in self.queued]
        after = ":".join(["afterany", *(job.job_id for job in tuning or self.queued.values())])
        # With one device, since a partition or an option that suits the runs may refuse a job that has no GPU.
        return self._cluster.submit("sweep", run_dir, {}, 1, after)

    def listing(self) -> str:
        jobs = {} if self._cluster.is_dry else {run_dir: str(job) for run_dir, job in self.queued.items()}
        return runner.listing(self.runs, self.plan.trunk_flops, jobs | dict.fromkeys(self.elsewhere, "in moe sweep"))


def _advance(plan: Plan, submission: _Submission) -> bool:
    """Queues what can start, or else writes the report. Returns whether runs are left that nothing will do."""
    run_dir, cluster = plan.sweep.run_dir, submission.cluster
    while True:
        if not cluster.is_dry:
            SweepFolder(run_dir).begin(plan, submission.command)
        stage = _Stage(plan, submission)
        # The last tuning run may have ended since the plan was made.
        if stage.queued or not any(run.waits for run in plan.jobs):
            break
        if (later := plan_again(plan)).tunings == plan.tunings:
            break
        plan = later
    if cluster.is_dry:
        if stage.queued:
            stage.follower()
        note(stage.listing())
        return False
    submission.planned = [run.run_dir for run in plan.jobs if not run.waits and not run.widens]
    # What the user had the first jobs wait for is long past when later ones are queued.
    options = [option for option in cluster.options if not option.startswith("--dependency")]
    submission.cluster = dataclasses.replace(cluster, options=options)
    write_json(slurm.own_file(run_dir, _SUBMISSION), submission.model_dump(mode="json"))
    print(stage.listing())
    if not stage.queued:
        print(write_report(run_dir))
        return any(run.status() not in runner.SETTLED for run in stage.runs) and not stage.elsewhere
    follower = stage.follower()
    sizes = sorted({run.config.mesh.fewest_devices for run in stage.runs if run.run_dir in stage.queued} or {1})
    print(f"{counted(len(stage.queued), 'job')} in the queue, with {' or '.join(map(cluster.size_in_words, sizes))}.")
    print(f"Job {follower.job_id} then queues the rest or writes the report. Its log is {slurm.log_file(run_dir)}")
    print(f"To stop the sweep: scancel {' '.join(job.job_id for job in (follower, *stage.queued.values()))}")
    return False


def submit_sweep(path: str, changes: Changes, command: str, cluster: slurm.Cluster) -> None:
    file = SweepFile(path)
    if is_url(place := str(dict(changes).get("run_dir", file.tree.get("run_dir")))):
        raise UsageError(f"run_dir is {place}, and a sweep's jobs share files and locks. Give a folder that all see.")
    plan = plan_here(path, changes, cluster.platform)
    run_dir, base = plan.sweep.run_dir, plan.sweep.keys.base
    if isinstance(base, str):
        base = yaml_text.read_mapping(file.folder / Path(base).expanduser())
    changes = [*changes, ("base", base), ("run_dir", run_dir)]
    with cluster.alone_in(run_dir):
        _advance(plan, _Submission(name=file.name, source=file.tree, changes=changes, command=command, cluster=cluster))


def go_on(run_dir: str) -> None:
    """Plans a submitted sweep again, in the job that follows its runs."""
    with filelock.FileLock(slurm.own_file(run_dir, ".lock")):
        submission = _Submission.model_validate(read_json(slurm.own_file(run_dir, _SUBMISSION)))
        try:
            plan = plan_here(submission.source, submission.changes, submission.cluster.platform)
            check_unchanged(plan, submission.planned)
            plan = plan._replace(sweep=dataclasses.replace(plan.sweep, name=submission.name))
            is_stuck = _advance(plan, submission)
        except Exception:
            print(write_report(run_dir))  # Of the runs that it has.
            raise
    if is_stuck:
        raise RunError(
            "Some runs crashed or were cancelled. Each has a log.txt, and the same command tries them again."
        )
