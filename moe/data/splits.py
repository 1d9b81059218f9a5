"""Which documents are held out. A document's digest decides, so it is in one split in every run, source and order."""

import enum
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Int, Shaped, UInt64

from moe.data import store
from moe.data.conversations import Conversation

LONG = 1 << 20  # Bytes of text, or token ids. A longer document is cut, or it could be most of what is held out.
OPENING = 1 << 12  # So many bytes or ids identify a longer document, even after it has grown or been cut short.
_AT_ONCE = 1 << 20  # Documents.


class Split(enum.IntEnum):
    """Where a document goes, from the least held out to the most."""

    TRAINED = 0
    CUT = 1  # Its end is held out.
    HELD_OUT = 2
    LEFT_OUT = 3


# `opening` is the digest of a document's first part, or zero. `trained` is how many of its bytes or ids are trained on.
_ENTRY = np.dtype([("digest", "<u8"), ("opening", "<u8"), ("size", "<i8"), ("trained", "<i8"), ("split", "u1")])
Index = Shaped[np.ndarray, " documents"]  # An `_ENTRY` for each document of a store.


def read_index(folder: Path, mode: str = "r") -> Index:
    path = folder / "index"
    return np.memmap(path, _ENTRY, mode) if path.stat().st_size else np.zeros(0, _ENTRY)  # type: ignore[call-overload]


def _parts(count: int) -> Iterator[slice]:
    return (slice(first, first + _AT_ONCE) for first in range(0, count, _AT_ONCE))


def digest_of(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:8]


def question_digest(stored: bytes) -> bytes:
    """Returns the digest of a stored conversation's first question, or of all of it if it has none."""
    messages = Conversation.from_stored(stored).messages
    question = next((own["content"] for own in messages if own["role"] == "user"), None)
    return digest_of(stored if question is None else f"user: {' '.join(question.split())}".encode())


def _digests_of_text(pieces: Iterable[bytes], opening_bytes: int) -> bytes:
    digest, opening = hashlib.sha256(), b""
    for piece in pieces:
        digest.update(piece)
        opening += piece[: opening_bytes + 1 - len(opening)]
    is_longer = len(opening) > opening_bytes
    return digest.digest()[:8] + (digest_of(opening[:-1]) if is_longer else bytes(8))


def write_index(stem: Path, dtype: str, *, are_tokens: bool, chat_digest: Callable[[bytes], bytes] | None) -> Index:
    """Writes the index beside the documents, with all of them trained on.

    Args:
      chat_digest: Gives a conversation's digest, if the documents are chats. Its opening is its first question.
    """
    stream, width = store.pieces(stem), np.dtype(dtype).itemsize
    with (stem.parent / "index").open("wb") as file:
        for size in store.lengths(stem):
            pieces = (piece for piece, _ in store.one_document(stream))
            if chat_digest:
                stored = b"".join(pieces)
                digests = chat_digest(stored) + question_digest(stored)
            elif are_tokens:  # Ids count alike, however wide they were stored.
                widened = (np.frombuffer(piece, dtype).astype("<u4").tobytes() for piece in pieces)
                digests = _digests_of_text(widened, 4 * OPENING)
            else:
                digests = _digests_of_text(pieces, OPENING)
            file.write(digests + 2 * (size // width).to_bytes(8, "little") + bytes([Split.TRAINED]))
    return read_index(stem.parent, "r+")


def _put(index: Index, which: Bool[np.ndarray, " documents"] | slice, split: Split) -> None:
    index["split"][which] = split
    index["trained"][which] = index["size"][which] if split == Split.TRAINED else 0


def hold_out_from(index: Index, first: int) -> None:
    _put(index, slice(first, None), Split.HELD_OUT)


def _too_large(index: Index, fraction: float) -> list[int]:
    """Returns those documents of a small corpus which, with their copies, are too much of it to be held out."""
    share, total = float(np.clip(2 * fraction, 0.1, 0.5)), int(index["size"].sum())
    if total * share >= LONG or len(index) > _AT_ONCE:
        return []
    distinct, which = np.unique(index["digest"], return_inverse=True)
    return distinct[np.bincount(which, index["size"]) > share * total].tolist()


def hold_out_fraction(index: Index, fraction: float, *, cut: Sequence[int], can_cut: bool) -> None:
    """Holds out a fraction of the documents by their digests, and of a large one that much of its end.

    Args:
      cut: Further documents that count as large.
      can_cut: False for conversations, which stay whole.
    """
    to_cut = np.array([*cut, *(_too_large(index, fraction) if can_cut else ())], np.uint64)
    for part in map(index.__getitem__, _parts(len(index))):
        _put(part, part["digest"] < np.uint64(fraction * 2**64), Split.HELD_OUT)
        is_cut = np.isin(part["digest"], to_cut) | (can_cut & (part["size"] > LONG))
        part["split"][is_cut] = Split.CUT
        part["trained"][is_cut] = (part["size"] - (part["size"] * fraction).astype(np.int64))[is_cut]


def train_on(index: Index, lengths: Int[np.ndarray, " documents"]) -> None:
    """Moves at least so much of each document's beginning to the training split."""
    is_more = lengths > index["trained"]
    index["trained"][is_more] = lengths[is_more]
    index["split"][is_more] = np.where(lengths == index["size"], Split.TRAINED, Split.CUT)[is_more]


def hold_out_one(index: Index, candidates: Bool[np.ndarray, " documents"], by: str = "digest") -> None:
    """Holds out the lowest in that field, with its copies. By digest, it is the first that a larger fraction takes."""
    if candidates.any():
        lowest = np.flatnonzero(candidates)[index[by][candidates].argmin()]
        _put(index, index["digest"] == index["digest"][lowest], Split.HELD_OUT)


def leave_out(index: Index, digests: Sequence[int]) -> None:
    for part in map(index.__getitem__, _parts(len(index))) if digests else ():
        _put(part, np.isin(part["digest"], np.array(digests, np.uint64)), Split.LEFT_OUT)


def divide(stem: Path, index: Index, width: int, train: store.Writer | None, held_out: store.Writer) -> None:
    """Copies each document to its split. A token is `width` bytes. Without `train`, that split is left out."""
    pieces = store.pieces(stem)
    for part in map(index.__getitem__, _parts(len(index))):
        for trained, split in zip(part["trained"].tolist(), part["split"].tolist(), strict=True):
            rest = None if split == Split.LEFT_OUT else held_out
            store.divide(store.one_document(pieces), trained * width, train, rest)


def _digests(index: Index, splits: Iterable[Split]) -> Iterator[UInt64[np.ndarray, " _"]]:
    return (index["digest"][part][np.isin(index["split"][part], list(splits))] for part in _parts(len(index)))


def leaks(index: Index, others: Sequence[Index]) -> list[int]:
    """Returns the documents of which `index` trains on more than one of the `others` allows."""
    found: set[int] = set()
    for own, stricter in ((Split.TRAINED, [Split.CUT, Split.HELD_OUT]), (Split.CUT, [Split.HELD_OUT])):
        theirs = np.sort(np.concatenate([np.zeros(0, np.uint64), *(d for o in others for d in _digests(o, stricter))]))
        for digests in _digests(index, [own]) if theirs.size else ():
            found.update(digests[theirs.take(np.searchsorted(theirs, digests), mode="clip") == digests].tolist())
    return sorted(found)
