"""A job's size and script, and the calls to Slurm that queue and find it."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict

import filelock

from moe.config.keys import Tree
from moe.errors import RunError, UsageError, counted
from moe.files import is_url, write_text

JOB = [sys.executable, "-P", "-m", "moe.cli.job"]
_SECONDS_TO_SAVE = 300
_SIZES = re.compile(r"--(nodes|ntasks|ntasks-per-node|gpus|gpus-per-task)(=|$)|--gres=(.*,)?gpu")
_OURS = re.compile(r"--(array|chdir|clusters|error|job-name|no-requeue|open-mode|output|test-only|wait|wrap)(=|$)")
# A job that queues others would hand them its own size, and a default for the other commands could hide a job.
_NOT_INHERITED = re.compile(r"SLURM_(?!CONF|CLUSTERS|JWT)|SRUN_CPUS_PER_TASK|SQUEUE_|SINFO_|SCANCEL_")

Kind = Literal["train", "run", "trunk", "sweep"]  # A run alone, a sweep's run, its trunk, and its next stage.


class Order(TypedDict):
    """What a job does. It stands in the script, so that no later edit of a config reaches the job."""

    kind: Kind
    run_dir: str
    platform: str
    work: Tree


class Queued(NamedTuple):
    job_id: str
    state: str

    def __str__(self) -> str:
        return f"job {self.job_id}, {self.state.lower()}"


def call(*command: str, script: str = "") -> str:
    """Runs a command of Slurm's, and returns what it printed."""
    environment = {name: value for name, value in os.environ.items() if not _NOT_INHERITED.match(name)}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)  # A job imports what this process does.
    done = subprocess.run(command, input=script, env=environment, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RunError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout.strip()


def job_name(run_dir: str | Path) -> str:
    """Returns the name of the job that works in a folder. It is all that finding that job takes."""
    place = str(run_dir).rstrip("/") if is_url(str(run_dir)) else str(Path(run_dir).expanduser().resolve())
    words = re.sub(r"[^A-Za-z0-9.]+", "-", "-".join(place.split("/")[-2:]))[-48:].strip("-")
    return f"{words}-{hashlib.sha256(os.fsencode(place)).hexdigest()[:8]}"


def home(run_dir: str | Path) -> Path:
    """Returns the local folder of a job's `log.txt`, and of its other files under `slurm/`."""
    return Path("runs", job_name(run_dir)) if is_url(str(run_dir)) else Path(run_dir).expanduser()


def own_file(run_dir: str | Path, name: str) -> Path:
    return home(run_dir) / "slurm" / name


def log_file(run_dir: str | Path) -> Path:
    return home(run_dir) / "log.txt"


@contextlib.contextmanager
def _writing(run_dir: str | Path) -> Iterator[None]:
    try:
        own_file(run_dir, "").mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UsageError(f"run_dir: cannot write to {home(run_dir)}: {error.strerror}.") from error


def _directive(option: str) -> str:
    """Returns an option as a line of the script. sbatch reads those by its own rules, and not by the shell's."""
    if not option.isprintable():
        raise UsageError(f"Slurm cannot take the line break or control character in {option!r}. Remove it.")
    name, _, value = option.partition("=")
    if re.search(r"""[\s"'#\\]""", value):
        option = f"{name}={json.dumps(value, ensure_ascii=False)}"
    return f"#SBATCH {option}"


def _as_pattern(path: Path) -> str:
    """Returns the pattern that Slurm expands to this file. With a backslash anywhere, it leaves % alone."""
    text = str(path.absolute())
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")


@dataclasses.dataclass(frozen=True)
class Cluster:
    """How the user wants jobs queued.

    Attributes:
      gpus_per_node: A count, perhaps after a type as in "h100:8". With 0, each device is a process on CPU.
      options: Further options of sbatch.
      is_dry: Prints the scripts, and neither writes a file nor asks Slurm.
    """

    gpus_per_node: str
    options: list[str]
    is_dry: bool = False

    def check(self) -> None:
        if not re.fullmatch(r"([\w.+-]+:)?[0-9]{1,4}", self.gpus_per_node):
            raise UsageError(f"--gpus-per-node is {self.gpus_per_node!r}. Give a count, such as 8 or h100:8.")
        for option in self.options:
            if _SIZES.match(option):
                raise UsageError(
                    f"{option}: a job's size follows from its mesh. Give --gpus-per-node, and mesh.data for more "
                    "copies of the model."
                )
            if _OURS.match(option):
                raise UsageError(f"{option} would keep moe submit from following its jobs. Leave it out.")
        if not self.is_dry and not shutil.which("sbatch"):
            raise UsageError("There is no sbatch on PATH. Run this on a login node, or see the script with --dry-run.")

    @property
    def _gpus(self) -> int:
        return int(self.gpus_per_node.rpartition(":")[2])

    @property
    def platform(self) -> str:
        return "gpu" if self._gpus else "cpu"

    def _nodes(self, devices: int) -> int:
        """Returns the fewest nodes that share the GPUs evenly."""
        return next(nodes for nodes in itertools.count(1) if devices % nodes == 0 and devices <= nodes * self._gpus)

    def size_in_words(self, devices: int) -> str:
        if not self._gpus:
            return f"{counted(devices, 'task')} on CPU"
        return f"{counted(devices, 'GPU')} on {counted(self._nodes(devices), 'node')}"

    def _size(self, devices: int) -> list[str]:
        if not self._gpus:
            return [f"--ntasks={devices}"]
        nodes, (kind, colon, _) = self._nodes(devices), self.gpus_per_node.rpartition(":")
        # One process for each node: with one for each GPU, JAX 0.10 takes a slow path for the ragged exchange.
        return [f"--nodes={nodes}", "--ntasks-per-node=1", f"--gpus-per-node={kind}{colon}{devices // nodes}"]

    def _seconds_to_save(self) -> int:
        """Returns how long before its time limit a job is told to save: at most a quarter of a short one."""
        limits = (re.fullmatch(r"--time=(?:0+:(?=\d+:))?(\d+)(:\d+)?", option) for option in self.options)
        return min([_SECONDS_TO_SAVE, *(int(limit[1]) * 60 // 4 or _SECONDS_TO_SAVE for limit in limits if limit)])

    def _options(self, run_dir: str, devices: int, after: str | None) -> list[str]:
        return [
            f"--job-name={job_name(run_dir)}",
            *self._size(devices),
            f"--output={_as_pattern(log_file(run_dir))}",
            "--open-mode=append",
            "--requeue",
            f"--signal=B:TERM@{self._seconds_to_save()}",
            *self.options,
            *([f"--dependency={after}", "--kill-on-invalid-dep=yes"] if after else []),
        ]

    def script(self, kind: Kind, run_dir: str, work: Tree, devices: int, after: str | None = None) -> str:
        order = Order(kind=kind, run_dir=run_dir, platform=self.platform, work=work)
        lines = [
            "#!/bin/bash",
            *map(_directive, self._options(run_dir, devices, after)),
            "trap '' TERM  # Until Python listens for it.",
            f"cd {shlex.quote(str(Path.cwd()))} || exit",
            f"exec {shlex.join(JOB)} <<'ORDER'",
            json.dumps(order),
            "ORDER\n",
        ]
        return "\n".join(lines)

    def submit(self, kind: Kind, run_dir: str, work: Tree, devices: int, after: str | None = None) -> Queued:
        """Queues a job, which starts `after` a dependency in sbatch's words."""
        script = self.script(kind, run_dir, work, devices, after)
        if self.is_dry:
            print(script)
            return Queued(job_name(run_dir), "PENDING")
        with _writing(run_dir):
            write_text(own_file(run_dir, "job.sh"), script)
            own_file(run_dir, "steps.txt").unlink(missing_ok=True)
        try:
            # Again as arguments, since variables such as SBATCH_PARTITION overrule a script.
            answer = call("sbatch", "--parsable", *self._options(run_dir, devices, after), script=script)
        except RunError as error:
            raise UsageError(
                f"{error}\nThat job needs {self.size_in_words(devices)}. The same command queues what is left."
            ) from error
        return Queued(answer.rpartition("\n")[2].partition(";")[0], "PENDING")

    def queue(self) -> list[tuple[str, Queued]]:
        """Returns the user's jobs that have not ended, each with its name."""
        listing = "" if self.is_dry else call("squeue", "--me", "--all", "--noheader", "--format=%i %T %j")
        rows = (line.split(" ", 2) for line in listing.splitlines())
        return [(row[2], Queued(row[0], row[1])) for row in rows if len(row) == 3]

    def alone_in(self, run_dir: str) -> contextlib.AbstractContextManager[object]:
        """Returns the lock under which to look at the queue and add to it, so that two commands do not both add."""
        if self.is_dry:
            return contextlib.nullcontext()
        with _writing(run_dir):
            own_file(run_dir, ".lock").touch()
        return filelock.FileLock(own_file(run_dir, ".lock"))
