"""Which documents are held out. A document's digest decides, so it lies on one side in every run, source and order."""

import enum
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Int, Shaped, UInt64

from moe.data import store
from moe.data.conversations import Conversation

LONG = 1 << 20  # Bytes of text, or token ids. A longer document is cut, or it could be most of what is held out.
OPENING = 1 << 12  # So many bytes or ids identify a longer document, even after it has grown or been cut short.
_AT_ONCE = 1 << 20  # Documents.


class Side(enum.IntEnum):
    """From the least held out to the most."""

    TRAINED = 0
    CUT = 1  # Its end is held out.
    HELD_OUT = 2
    LEFT_OUT = 3


# `opening` is the digest of a document's first part, or zero. `trained` is how many of its bytes or ids are trained on.
_ENTRY = np.dtype([("digest", "<u8"), ("opening", "<u8"), ("size", "<i8"), ("trained", "<i8"), ("side", "u1")])
Table = Shaped[np.ndarray, " documents"]  # Of `_ENTRY`.


def read_table(folder: Path, mode: str = "r") -> Table:
    path = folder / "sides"
    return np.memmap(path, _ENTRY, mode) if path.stat().st_size else np.zeros(0, _ENTRY)  # type: ignore[call-overload]


def _parts(count: int) -> Iterator[slice]:
    return (slice(first, first + _AT_ONCE) for first in range(0, count, _AT_ONCE))


def _first_question(stored: bytes) -> bytes:
    messages = Conversation.from_stored(stored).messages
    question = next((own["content"] for own in messages if own["role"] == "user"), None)
    return stored if question is None else f"user: {' '.join(question.split())}".encode()


def _digests_of_chat(pieces: Iterable[bytes], by_question: bool) -> bytes:
    stored = b"".join(pieces)
    question = hashlib.sha256(_first_question(stored)).digest()[:8]
    return (question if by_question else hashlib.sha256(stored).digest()[:8]) + question


def _digests_of_text(pieces: Iterable[bytes], opening_bytes: int) -> bytes:
    digest, opening = hashlib.sha256(), b""
    for piece in pieces:
        digest.update(piece)
        opening += piece[: opening_bytes + 1 - len(opening)]
    is_longer = len(opening) > opening_bytes
    return digest.digest()[:8] + (hashlib.sha256(opening[:-1]).digest()[:8] if is_longer else bytes(8))


def write_table(stem: Path, dtype: str, *, are_tokens: bool, are_chats: bool, by_question: bool) -> Table:
    """Writes the table beside the documents, with all of them trained on.

    Args:
      by_question: A conversation's digest is that of its first question, which is always its opening.
    """
    stream, width = store.pieces(stem), np.dtype(dtype).itemsize
    with (stem.parent / "sides").open("wb") as file:
        for size in store.lengths(stem):
            pieces = (piece for piece, _ in store.one_document(stream))
            if are_chats:
                digests = _digests_of_chat(pieces, by_question)
            elif are_tokens:  # Ids count alike, however wide they were stored.
                widened = (np.frombuffer(piece, dtype).astype("<u4").tobytes() for piece in pieces)
                digests = _digests_of_text(widened, 4 * OPENING)
            else:
                digests = _digests_of_text(pieces, OPENING)
            file.write(digests + 2 * (size // width).to_bytes(8, "little") + bytes([Side.TRAINED]))
    return read_table(stem.parent, "r+")


def _put(table: Table, which: Bool[np.ndarray, " documents"] | slice, side: Side) -> None:
    table["side"][which] = side
    table["trained"][which] = table["size"][which] if side == Side.TRAINED else 0


def hold_out_all(table: Table, first: int = 0) -> None:
    _put(table, slice(first, None), Side.HELD_OUT)


def _are_chosen(digests: UInt64[np.ndarray, " n"], fraction: float) -> np.ndarray:
    return digests < np.uint64(fraction * 2**64)


def _too_large(table: Table, fraction: float) -> list[int]:
    """Returns those documents of a small corpus which, with their copies, are too much of it to be held out."""
    share, total = float(np.clip(2 * fraction, 0.1, 0.5)), int(table["size"].sum())
    if total * share >= LONG or len(table) > _AT_ONCE:
        return []
    distinct, which = np.unique(table["digest"], return_inverse=True)
    return distinct[np.bincount(which, table["size"]) > share * total].tolist()


def decide(table: Table, fraction: float, *, cut: Sequence[int], can_cut: bool) -> None:
    """Holds out a fraction of the documents by their digests, and of a large one that much of its end.

    Args:
      cut: Further documents that count as large.
      can_cut: False for conversations, which stay whole.
    """
    to_cut = np.array([*cut, *(_too_large(table, fraction) if can_cut else ())], np.uint64)
    for part in map(table.__getitem__, _parts(len(table))):
        _put(part, _are_chosen(part["digest"], fraction), Side.HELD_OUT)
        is_cut = np.isin(part["digest"], to_cut) | (can_cut & (part["size"] > LONG))
        part["side"][is_cut] = Side.CUT
        part["trained"][is_cut] = (part["size"] - (part["size"] * fraction).astype(np.int64))[is_cut]


def decide_by_position(table: Table, fraction: float) -> None:
    """Holds out evenly spaced documents, or with too few for that the end of the last ones."""
    if count := int(len(table) * fraction):
        chosen = ((np.arange(count) + 0.5) * len(table) / count).astype(np.int64)
        table["trained"][chosen] = 0
    else:
        sizes, total = table["size"], int(table["size"].sum())
        table["trained"] = np.clip(total - int(total * fraction) - (sizes.cumsum() - sizes), 0, sizes)
    _note_sides(table, table["trained"] < table["size"])


def _note_sides(table: Table, which: Bool[np.ndarray, " documents"]) -> None:
    trained = table["trained"][which]
    conditions = [trained == table["size"][which], trained > 0]
    table["side"][which] = np.select(conditions, [Side.TRAINED, Side.CUT], Side.HELD_OUT)


def train_on(table: Table, lengths: Int[np.ndarray, " documents"]) -> None:
    """Moves at least so much of each document's beginning to the training side."""
    is_more = lengths > table["trained"]
    table["trained"][is_more] = lengths[is_more]
    _note_sides(table, is_more)


def hold_out_one(table: Table, candidates: Bool[np.ndarray, " documents"], by: str = "digest") -> None:
    """Holds out the lowest in that field, with its copies. By digest, it is the first that a larger fraction takes."""
    if candidates.any():
        lowest = np.flatnonzero(candidates)[table[by][candidates].argmin()]
        _put(table, table["digest"] == table["digest"][lowest], Side.HELD_OUT)


def leave_out(table: Table, digests: Sequence[int]) -> None:
    for part in map(table.__getitem__, _parts(len(table))) if digests else ():
        _put(part, np.isin(part["digest"], np.array(digests, np.uint64)), Side.LEFT_OUT)


def split(stem: Path, table: Table, width: int, train: store.Writer | None, held_out: store.Writer) -> None:
    """Copies each document to its side. A token is `width` bytes. Without `train`, that side is left out."""
    pieces = store.pieces(stem)
    for part in map(table.__getitem__, _parts(len(table))):
        for trained, side in zip(part["trained"].tolist(), part["side"].tolist(), strict=True):
            rest = None if side == Side.LEFT_OUT else held_out
            store.divide(store.one_document(pieces), trained * width, train, rest)


def _digests(table: Table, sides: Iterable[Side]) -> Iterator[UInt64[np.ndarray, " _"]]:
    return (table["digest"][part][np.isin(table["side"][part], list(sides))] for part in _parts(len(table)))


def leaks(table: Table, others: Sequence[Table]) -> list[int]:
    """The documents of which `table` trains on more than one of the `others` allows."""
    found: set[int] = set()
    for own, stricter in ((Side.TRAINED, [Side.CUT, Side.HELD_OUT]), (Side.CUT, [Side.HELD_OUT])):
        theirs = np.sort(np.concatenate([np.zeros(0, np.uint64), *(d for o in others for d in _digests(o, stricter))]))
        for digests in _digests(table, [own]) if theirs.size else ():
            found.update(digests[theirs.take(np.searchsorted(theirs, digests), mode="clip") == digests].tolist())
    return sorted(found)
