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
        """Writes a document without blank lines around it and with one newline after it. A blank one is left out."""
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


def lengths(stem: Path) -> Iterator[int]:
    """Yields the length of each document, in bytes."""
    with stem.with_suffix(".lengths").open("rb") as file:
        while length := int.from_bytes(file.read(8), "little"):
            yield length


def pieces(stem: Path) -> Pieces:
    with stem.with_suffix(".bin").open("rb") as data:
        for length in lengths(stem):
            for first in range(0, length, PIECE):
                yield data.read(min(PIECE, length - first)), first + PIECE >= length


def one_document(pieces: Pieces) -> Pieces:
    """Yields the pieces of the next document."""
    for piece, ends in pieces:
        yield piece, ends
        if ends:
            return


def divide(document: Pieces, first_bytes: int, first: Writer | None, rest: Writer | None) -> None:
    """Writes a document's first bytes to one store and the rest to another. Either may be left out."""
    for piece, ends in document:
        if first is not None and first_bytes:
            first.write(piece[:first_bytes], ends or len(piece) >= first_bytes)
        if rest is not None and len(piece) > first_bytes:
            rest.write(piece[first_bytes:], ends)
        first_bytes = max(0, first_bytes - len(piece))
