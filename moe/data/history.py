"""What runs have trained on, as digests, so that a run which starts from them never evaluates on it."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Int, Shaped, UInt64

from moe.data.cache import About, cached, content_hash
from moe.data.splits import Index
from moe.errors import UsageError

# A digest of a document or of its opening, and how many of its first bytes or ids were trained on. Sorted by key.
_ENTRY = np.dtype([("key", "<u8"), ("trained", "<i8")])
History = Shaped[np.ndarray, " entries"]  # Of `_ENTRY`.

_FILE = "history.npy"
_DIGESTS = "digest", "opening"
_ALL = np.iinfo(np.int64).max


def read(path: Path) -> History:
    try:
        history = np.load(path, mmap_mode="r")
        if history.dtype != _ENTRY:
            raise ValueError("it holds another kind of array")
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(f"{path} is damaged: {error}. It lists what a run trained on. Restore it.") from error
    return history


def telling_openings(indexes: Sequence[Index]) -> UInt64[np.ndarray, " openings"]:
    """Returns the openings that identify a text. One that different texts share, as they do a licence, does not."""
    digests, openings = (np.concatenate([own[name][own["opening"] > 0] for own in indexes]) for name in _DIGESTS)
    distinct, counts = np.unique(openings[np.unique(digests, return_index=True)[1]], return_counts=True)
    return distinct[counts == 1]


def _entries(keys: np.ndarray, trained: Int[np.ndarray, " n"] | int) -> History:
    entries = np.empty(len(keys), _ENTRY)
    entries["key"], entries["trained"] = keys, trained
    return entries


def of_index(index: Index, telling: UInt64[np.ndarray, " openings"], *, are_chats: bool) -> History:
    """Returns the entries of a source's training split, unsorted."""
    is_trained = index["trained"] > 0
    if are_chats:
        return _entries(index["opening"][is_trained], _ALL)
    by_opening = index[is_trained & np.isin(index["opening"], telling)]
    whole = _entries(index["digest"][is_trained], index["trained"][is_trained])
    return np.concatenate([whole, _entries(by_opening["opening"], by_opening["trained"])])


def kept(facts: object, parts: Iterable[History]) -> Path:
    """Returns a file in the cache with the most that any part has for each key. They are read only to make it."""

    def build(folder: Path) -> About:
        entries = np.concatenate([np.zeros(0, _ENTRY), *parts])
        entries = entries[np.lexsort((-entries["trained"], entries["key"]))]
        np.save(folder / _FILE, entries[np.unique(entries["key"], return_index=True)[1]])
        return {}

    return cached(["history", facts], build)[0] / _FILE


def merged(files: Sequence[Path]) -> Path | None:
    if len(files) < 2:
        return next(iter(files), None)
    return kept(list(map(content_hash, files)), map(read, files))


def trained_lengths(file: Path, index: Index, *, are_chats: bool) -> Int[np.ndarray, " documents"]:
    """Returns how much of each document's beginning the history in `file` has trained on."""
    if not len(history := read(file)):
        return np.zeros(len(index), np.int64)

    def look_up(keys: np.ndarray) -> Int[np.ndarray, " documents"]:
        found = history.take(np.searchsorted(history["key"], keys), mode="clip")
        return np.where(found["key"] == keys, found["trained"], 0)

    by_opening = look_up(index["opening"]) * (are_chats or np.isin(index["opening"], telling_openings([index])))
    return np.minimum(np.maximum(look_up(index["digest"]), by_opening), index["size"])
