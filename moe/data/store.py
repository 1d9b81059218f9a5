"""Documents on disk: their tokens end to end in `<name>.bin`, and each one's length in `<name>.lengths`."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

PIECE = 1 << 20  # Bytes, and a whole number of tokens of any width.

Pieces = Iterator[tuple[bytes, bool]]  # Each with whether it ends its document.


class Writer:
    def __init__(self, stack: contextlib.ExitStack, stem: Path) -> None:
        self._data, self._lengths = (stack.enter_context(stem.with_suffix(s).open("wb")) for s in (".bin", ".lengths"))
        stack.callback(self._finish)
        self.size = self.documents = self._start = 0

    def write(self, piece: bytes, ends: bool = False) -> None:
        self.size += self._data.write(piece)
        if ends and self.size > self._start:
            self._lengths.write((self.size - self._start).to_bytes(8, "little"))
            self._start, self.documents = self.size, self.documents + 1

    def write_text(self, pieces: Iterable[str]) -> None:
        """One document, without blank lines around it and with one newline after it. A blank one is left out."""
        blank, end = True, self.size
        for piece in pieces:
            piece = piece.lstrip("\n") if self.size == self._start else piece
            blank = blank and not piece.strip()
            self.write(piece.encode())
            if content := piece.rstrip("\n"):
                end = self.size - (len(piece) - len(content))
        if (end := self._start if blank else end) < self.size:
            self.size = self._data.seek(end)
        self.write(b"" if blank else b"\n", ends=True)

    def _finish(self) -> None:
        self._data.truncate()
        for file in (self._data, self._lengths):
            file.flush()
            os.fsync(file.fileno())


def pieces(stem: Path) -> Pieces:
    with stem.with_suffix(".bin").open("rb") as data, stem.with_suffix(".lengths").open("rb") as lengths:
        while left := int.from_bytes(lengths.read(8), "little"):
            for first in range(0, left, PIECE):
                yield data.read(min(PIECE, left - first)), first + PIECE >= left


def one_document(pieces: Pieces) -> Pieces:
    """The next."""
    for piece, ends in pieces:
        yield piece, ends
        if ends:
            return


def divide(pieces: Pieces, first_bytes: int, first: Writer, rest: Writer) -> None:
    for piece, ends in pieces:
        first.write(piece[:first_bytes], ends or len(piece) >= first_bytes)
        rest.write(piece[first_bytes:], ends)
        first_bytes = max(0, first_bytes - len(piece))


def split_by_position(
    whole: Path, documents: int, width: int, fraction: float, train: Writer, held_out: Writer
) -> None:
    """Holds out evenly spaced documents, or with too few for that the end. A token is `width` bytes."""
    tokens, count, stream = whole.with_suffix(".bin").stat().st_size // width, int(documents * fraction), pieces(whole)
    if not count:
        return divide(stream, (tokens - int(tokens * fraction)) * width, train, held_out)
    chosen = (int((i + 0.5) * documents / count) for i in range(count))
    document, next_chosen = 0, next(chosen)
    for piece, ends in stream:
        (held_out if document == next_chosen else train).write(piece, ends)
        next_chosen = next(chosen, -1) if ends and document == next_chosen else next_chosen
        document += ends
