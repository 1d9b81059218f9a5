"""Checks and measures the GPU path on this machine, and writes one folder with a report."""

import argparse
import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

from experiments.qualify.report import SKIPPED, Outcome, write_report
from experiments.qualify.stages import STAGES, Command, Options

ROOT = Path(__file__).parents[2]
STAGE_SECONDS, TOTAL_SECONDS = 470, 1770
_RESERVED_SECONDS = 130  # For each stage still to come, so that one which hangs starves no other.
_OTHER_BYTES = 2 * 10**9  # Beside the largest checkpoint: profiles, logs and the small runs.


class Machine(NamedTuple):
    """What `probe.py` prints."""

    description: str
    cards: int
    why_no_card: str | None
    checkpoint_bytes: int


def _probe(keys: list[str]) -> Machine:
    command = [sys.executable, "-m", "experiments.qualify.probe", *keys]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    if done.returncode:
        _parser().error(done.stderr.strip().rpartition("\n")[2])
    return Machine(**json.loads(done.stdout))


def _check_disk(out: Path, needed: int) -> None:
    free = shutil.disk_usage(next(folder for folder in (out, *out.parents) if folder.exists())).free
    if free < needed:
        sizes = f"{free / 1e9:.1f} GB free, and these stages need {needed / 1e9:.1f}"
        _parser().error(f"The disk of {out} has {sizes}. Make room, or choose another --out.")


def _run(command: Command, log: TextIO, environment: dict[str, str], deadline: float) -> str:
    print(f"$ {shlex.join(command)}", file=log, flush=True)
    with subprocess.Popen(command, stdout=log, stderr=log, cwd=ROOT, env=environment, process_group=0) as process:
        try:
            code = process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):  # Its workers must not go on holding a card.
                os.killpg(process.pid, signal.SIGKILL)
    return f"failed with exit code {code}" if code else "passed"


def run_stage(stage: str, options: Options, seconds: float, machine: str) -> Outcome:
    """Runs a stage from its start, since a run that was resumed would measure nothing."""
    shutil.rmtree(options.out / stage, ignore_errors=True)
    (options.out / f"{stage}.json").unlink(missing_ok=True)
    environment = os.environ | {"MOE_TILES": str(options.out / "tiles.json"), "PYTHONUNBUFFERED": "1"}
    start = time.monotonic()
    with (options.out / f"{stage}.log").open("a") as log:
        log.truncate(0)
        statuses = [_run(command, log, environment, start + seconds) for command in STAGES[stage](options)]
    for checkpoints in list((options.out / stage).glob("**/checkpoints")):  # Gigabytes, which prove nothing more.
        shutil.rmtree(checkpoints)
    status = next((status for status in statuses if status != "passed"), "passed" if statuses else SKIPPED)
    return Outcome(status, time.monotonic() - start, machine)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m experiments.qualify", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="of the config, such as for a smaller card")
    parser.add_argument("--stage", action="append", choices=STAGES, help="may be repeated; default: all")
    parser.add_argument("--config", type=Path, help="to tune for and train; default: one_gpu.yaml on one card")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes that run on a CPU, and measure nothing")
    parser.add_argument("--out", type=Path, default=Path("runs/qualify"), help="default: %(default)s")
    return parser


def main(argv: Sequence[str]) -> int:
    start, parser = time.monotonic(), _parser()
    arguments = parser.parse_intermixed_args(argv)
    config = arguments.config and arguments.config.resolve()
    options = Options(arguments.out.resolve(), config, arguments.overrides, arguments.smoke)
    if stray := [word for word in options.overrides if "=" not in word]:
        parser.error(f"{stray[0]} is no key=value. Name a stage with --stage, and a file with --config.")
    if config and not config.is_file():
        parser.error(f"--config {arguments.config} is no file.")
    # Stages clear their own folders, which must be nobody else's.
    mark = options.out / ".qualify"
    if options.out.exists() and not mark.exists() and (options.out.is_file() or any(options.out.iterdir())):
        parser.error(f"--out {arguments.out} holds something else. Choose a new folder.")
    stages = [stage for stage in STAGES if stage in (arguments.stage or STAGES)]
    found = _probe(options.keys)
    if not found.cards and not options.smoke:
        parser.error(f"{found.why_no_card} To try the stages on a CPU, add --smoke.")
    checkpoint_bytes = found.checkpoint_bytes if "train" in stages else 0
    _check_disk(options.out, checkpoint_bytes + (0 if options.smoke else _OTHER_BYTES))
    options = options._replace(cards=found.cards)
    machine = found.description + (", at smoke size" if options.smoke else "")
    options.out.mkdir(parents=True, exist_ok=True)
    mark.touch()

    failures = 0
    for done, stage in enumerate(stages, 1):
        left = TOTAL_SECONDS - (time.monotonic() - start) - _RESERVED_SECONDS * (len(stages) - done)
        print(f"{stage}: ", end="", flush=True)
        outcome = run_stage(stage, options, min(STAGE_SECONDS, left), machine)
        print(f"{outcome.status}, {outcome.seconds:.0f} s", flush=True)
        outcome.save(options.out, stage)
        report = write_report(options.out)
        failures += outcome.status not in ("passed", SKIPPED)
    print(f"The report is {report}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
