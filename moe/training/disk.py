"""Whether the disk can hold a run's checkpoints, found out before its first step."""

import math
import shutil

import jax

from moe.buckets.mirror import Mirror
from moe.config.schema import Config
from moe.errors import UsageError, counted
from moe.runs.checkpoint import Trees
from moe.runs.store import Checkpoints
from moe.runtime import processes


def _saves_after(config: Config, done: int) -> int:
    """Returns the most saves that follow step `done`. An evaluation is saved only if it is the best."""
    steps, checkpoint = config.train.steps, config.checkpoint
    if done >= steps:
        return 0

    def multiples(every: int) -> int:
        return (steps - 1) // every - done // every

    intervals = [every for every in (checkpoint.every, checkpoint.keep_best and config.train.eval_every) if every]
    shared = multiples(math.lcm(*intervals)) if len(intervals) == 2 else 0
    return sum(map(multiples, intervals)) - shared + 1


def further_checkpoints(config: Config, stored: list[int], branched_at: int | None) -> int:
    """Returns how many beside those `stored` can lie on disk at once. Old ones go only when the newest is whole."""
    saves = _saves_after(config, max(stored, default=branched_at or 0)) + (bool(branched_at) and not stored)
    if (keep := config.checkpoint.keep) is None:
        return saves
    return min(saves, max(keep + config.checkpoint.keep_best + 1 - len(stored), 1))


def check_room(config: Config, checkpoints: Checkpoints, trees: Trees, branched_at: int | None) -> None:
    """Refuses a run whose disk is too small for checkpoints of these `trees`, which need no values."""
    each = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(trees))
    steps = checkpoints.steps()
    # Of the steps in a bucket, only the newest is downloaded.
    here = [step for step in steps if (checkpoints.path(step) / "model").exists()]
    to_download = [step for step in steps[-1:] if step not in here]
    count = further_checkpoints(config, here + to_download, branched_at) + len(to_download)
    usage = shutil.disk_usage(checkpoints.folder if checkpoints.folder.exists() else checkpoints.folder.parent)
    # A mounted bucket may state no size. The leader's view counts, so that all processes stop or none does.
    count, total, free = processes.gather([count, usage.total, usage.free])[0]
    if total and free < count * each:
        place, move = config.run_dir, "choose another run_dir"
        if mirror := Mirror.around(checkpoints.folder):
            place, move = str(mirror.folder), "set XDG_CACHE_HOME"
        raise UsageError(
            f"The disk of {place} has {free / 1e9:,.2f} GB free, and this run needs {count * each / 1e9:,.2f} "
            f"for {counted(count, 'checkpoint')} at once. Make room, {move}, or keep fewer: "
            "checkpoint.keep=1 with checkpoint.keep_best=false needs two, and with checkpoint.every=null one."
        )
