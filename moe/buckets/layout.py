"""What a file is to a run or a sweep, by its path in the folder."""

import re
from collections.abc import Collection
from typing import NamedTuple

LEASE = ".lease"
MARKER = "_CHECKPOINT_METADATA"
MANIFESTS = ("run.json", "sweep.json")

_IN_CHECKPOINT = re.compile(r"((?:.*?/)?checkpoints)/(\d+)(\.damaged[-\d]*|)/")
_LOGS = re.compile(r"(.*/seed-\d+/)?(tensorboard|wandb)/")
_PASSING = re.compile(r"\.(.*lock|claim|lease|nfs\w+)|__pycache__|.*\.(tmp|deleting|orbax-checkpoint-tmp.*)")


class Checkpoint(NamedTuple):
    folder: str
    step: int
    suffix: str  # That of one which was set aside as damaged.

    @property
    def marker(self) -> str:
        return f"{self.folder}/{self.step}{self.suffix}/{MARKER}"

    @property
    def is_base(self) -> bool:
        """Whether it holds the weights under a run's adapters."""
        return self.folder.endswith("frozen_weights/checkpoints")


def split(url: str) -> tuple[str, str]:
    """Returns the URL of a run or a sweep, and the path of any step, tokenizer or chat template in it."""
    found = re.fullmatch(r"(\w+://.+)/(checkpoints/\d+|tokenizer\.json|chat_template\.jinja)", url)
    return (found[1], found[2]) if found else (url, "")


def checkpoint_of(key: str) -> Checkpoint | None:
    return Checkpoint(found[1], int(found[2]), found[3]) if (found := _IN_CHECKPOINT.match(key)) else None


def whole_checkpoints(keys: Collection[str]) -> set[Checkpoint]:
    """Returns the checkpoints that have their marker, which is uploaded last and deleted first."""
    return {own for own in map(checkpoint_of, keys) if own and (own.suffix or own.marker in keys)}


def is_superseded(old: Checkpoint, others: Collection[Checkpoint]) -> bool:
    """Returns whether a run can have deleted or renamed `old` in favour of one of `others`."""
    if "last_finite" in old.folder.split("/"):
        return True
    return any(own.folder == old.folder and (own.step >= old.step or own.is_base) for own in others)


def is_passing(key: str) -> bool:
    """Returns whether it is a lock, or is being written or deleted."""
    return any(map(_PASSING.fullmatch, key.split("/")))


def is_ending(key: str) -> bool:
    """Returns whether the file says that a run has ended."""
    return key.rpartition("/")[2] in ("summary.json", "failure.json", "result.json")


def is_needed_to_write(key: str) -> bool:
    """Returns False for the arrays of a checkpoint, and for logs that are never read again."""
    if checkpoint := checkpoint_of(key):
        return key == checkpoint.marker
    return not _LOGS.match(key)


def is_needed_to_read(key: str) -> bool:
    """Also returns False for the lists of what a run trained on, which can be long."""
    return is_needed_to_write(key) and not key.endswith(("trained_on.npy", "trained_before.npy"))
