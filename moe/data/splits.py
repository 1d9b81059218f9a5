"""A dataset's usual splits, by the names of its files and subfolders."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

TRAIN, VALIDATION, TEST = "train", "validation", "test"

_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), TEST),
}
_UNMISTAKABLE = re.compile(r"(validation|valid|val|test)([-_\d]|of)*([./]|$)", re.IGNORECASE)


def _named(path: str) -> str | None:
    """The outermost folder that names a split decides."""
    for part in PurePosixPath(path.lower()).parts:
        if named := [_WORDS[word] for word in re.split(r"[-_.=\d]", part) if word in _WORDS]:
            return named[-1]
    return None


def splits_of(paths: Sequence[str]) -> list[str]:
    """Of the files of one folder or pattern, by their paths within it. What names no split is for training.

    Where most names say nothing, a word may be chance, as in the-turing-test.txt. Then it must be the whole name.
    """
    named = list(map(_named, paths))
    is_dataset = 2 * named.count(None) <= len(named)
    found = [
        split if split and (is_dataset or _UNMISTAKABLE.match(path)) else TRAIN
        for path, split in zip(paths, named, strict=True)
    ]
    return found if TRAIN in found else [TRAIN] * len(paths)
