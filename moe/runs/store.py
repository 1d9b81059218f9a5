"""A run's checkpoints, one folder per step: which to load, which to keep, and what becomes of damaged ones."""

import contextlib
import itertools
import re
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from moe.buckets.mirror import address, fetch
from moe.buckets.writer import Writer
from moe.errors import Diverged, RunError, UsageError, is_out_of_memory, warn
from moe.runs import checkpoint
from moe.runs.checkpoint import Trees
from moe.runs.record import Damaged, Progress, read_record
from moe.runtime import processes

# Held-out losses are comparable where these agree. A checkpoint that does not note one agrees in it.
_CONDITIONS = ("val_tokens", "eval_capacity")
SAVED = "saved"  # In the progress of a checkpoint that no training wrote.


class Found(NamedTuple):
    step: int
    trees: Trees
    progress: Progress
    damaged: dict[int, str]  # The newer steps that were passed over, and why.


class Best(NamedTuple):
    loss: float
    step: int


class Checkpoints:
    """A run's checkpoints. They are saved in the background, and only the leading process moves or deletes any."""

    def __init__(self, folder: Path, keep: int | None = None, keep_best: bool = False) -> None:
        self.folder = folder.resolve()
        self.writer: Writer | None = None  # It uploads them, if the run is in a bucket.
        self._keep = keep
        self._keep_best = keep_best
        self._pending: tuple[int, Future[object]] | None = None
        self._watcher = ThreadPoolExecutor(1)

    def path(self, step: int) -> Path:
        return self.folder / str(step)

    def steps(self) -> list[int]:
        """Returns the steps, oldest first, damaged or not. One that Orbax is still writing has another name."""
        return sorted(int(path.name) for path in self.folder.glob("*") if re.fullmatch("[1-9][0-9]*", path.name))

    def exist(self) -> bool:
        return bool(self.steps() or any(self.folder.glob("*.damaged*")))

    def progress(self) -> dict[int, Progress]:
        """Returns the progress of each step whose record can be read."""
        found = {}
        for step in self.steps():
            with contextlib.suppress(Damaged):
                found[step] = read_record(self.path(step))["progress"]
        return found

    def check_resumable(self) -> None:
        """Refuses what `moe.save` wrote, which has no optimizer to go on with."""
        if any(progress.get(SAVED) for progress in self.progress().values()):
            run = address(self.folder.parent)
            raise UsageError(
                f"{run} holds a model that moe.save wrote, without an optimizer, so it can be neither resumed nor "
                f"branched. Train it with init_from={run}, in a new run_dir."
            )

    def best(self, like: Progress | None = None) -> Best | None:
        """Returns the lowest held-out loss among the steps that were evaluated as `like`, by default the latest."""
        scored = {step: progress for step, progress in self.progress().items() if "val_loss" in progress}
        if not scored:
            return None
        latest = like or scored[max(scored)]

        def is_comparable(progress: Progress) -> bool:
            return all(progress[name] == latest[name] for name in _CONDITIONS if name in progress and name in latest)

        comparable = (Best(progress["val_loss"], step) for step, progress in scored.items() if is_comparable(progress))
        return min(comparable, default=None)

    def read(self, abstract: Trees, step: int | None) -> Trees:
        """Returns a step's arrays, by default the newest whole one's. It is safe while the run trains."""
        if step is not None:
            return checkpoint.restore(self.path(step), abstract).trees
        found = self.newest_whole(abstract)
        for why in found.damaged.values():
            warn(f"{why}. Step {found.step} is loaded instead.")
        return found.trees

    def newest_whole(self, abstract: Trees) -> Found:
        damaged: dict[int, str] = {}
        # Listed afresh each time, since a run that is training deletes old steps as it adds new ones.
        while untried := set(processes.gather(self.steps())[0]) - damaged.keys():
            step = max(untried)
            try:
                restored = checkpoint.restore(self.path(step), abstract)
            except Damaged as error:
                damaged[step] = str(error)
            else:
                newer = {other: why for other, why in damaged.items() if other > step}
                return Found(step, restored.trees, restored.progress, newer)
        causes = "".join(f"\n  {why}" for why in damaged.values())
        raise Damaged(
            f"No checkpoint in {address(self.folder)} is whole. "
            f"Restore one from a backup, or use another run_dir.{causes}"
        )

    def set_aside(self, step: int) -> Path:
        numbered = (f"{step}.damaged-{number}" for number in itertools.count(2))
        places = (self.folder / name for name in itertools.chain([f"{step}.damaged"], numbered))
        return fetch(self.path(step)).rename(next(place for place in places if not place.exists()))

    def save(self, step: int, trees: Trees, progress: Progress) -> None:
        self.wait()
        try:
            self.folder.mkdir(exist_ok=True)
            self._pending = step, self._watcher.submit(checkpoint.save(self.path(step), trees, progress))
        except Exception as error:
            if isinstance(error, Diverged) or is_out_of_memory(error):
                raise
            raise self._failed(step, error) from error

    def check(self) -> None:
        """Reports a save that has failed, without waiting for one that is under way."""
        if self._pending is not None and self._pending[1].done():
            self.wait()
        if self.writer:
            self.writer.check()

    def wait(self) -> None:
        """Waits for a save to be whole, and only then deletes older steps."""
        if self._pending is None:
            return
        step, response = self._pending
        self._pending = None
        try:
            response.result()
        except Exception as error:
            raise self._failed(step, error) from error
        self.prune()
        if self.writer:
            self.writer.upload_soon()

    def prune(self) -> None:
        """Deletes the steps that are not to be kept, but no unreadable one. No save may be under way."""
        if not processes.is_leader():
            return
        progress = self.progress()
        # The best under each way of evaluating, so that trying another way deletes nothing.
        ways = {tuple(map(own.get, _CONDITIONS)): own for own in progress.values() if "val_loss" in own}
        kept = {best.step for like in ways.values() if self._keep_best and (best := self.best(like))}
        for old in list(progress)[: -self._keep] if self._keep else []:
            if old not in kept:
                # Renamed first, so that a half-deleted step never looks like a checkpoint.
                self.path(old).rename(self.folder / f"{old}.deleting")
        for leftover in (*self.folder.glob("*.deleting"), *self.folder.glob("*.orbax-checkpoint-tmp*")):
            shutil.rmtree(leftover)

    def _failed(self, step: int, error: Exception) -> RunError:
        cause = str(error).strip().partition(" [source locations")[0][:400]
        return RunError(f"Could not save step {step} in {self.folder}: {cause}. Earlier checkpoints are untouched.")
