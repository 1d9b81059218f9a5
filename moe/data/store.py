"""Documents on disk, and the copying of files into them: text as UTF-8, and token ids in one type.

A store has their tokens end to end in `<name>.bin`, and each one's length in `<name>.lengths`.
"""

import contextlib
import dataclasses
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np
from tqdm import tqdm

from moe.data import readers, token_files
from moe.data.conversations import Conversation
from moe.data.data_file import DataFile
from moe.data.readers import Reader
from moe.errors import UsageError, counted, note
from moe.files import progress_pace

T = TypeVar("T")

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


def progress_bar(doing: str, size: int) -> tqdm:
    return tqdm(desc=doing, total=size, unit="B", unit_scale=True, delay=2, mininterval=progress_pace())


def are_tokens(files: Sequence[DataFile], reader: Reader) -> bool:
    examples = {reader.kind_of(file) == readers.TOKENS: file for file in files}
    if len(examples) > 1:
        raise UsageError(f"The data mixes token files ({examples[True]}) with text ({examples[False]}). Use one kind.")
    return True in examples


def stored_type(files: Sequence[DataFile], reader: Reader) -> str:
    if not are_tokens(files, reader):
        return "<u1"
    if any(file.is_remote for file in files):  # To see their headers, they would have to be fetched twice.
        return "<u4"
    widths = []
    for source in files:
        with reader.opened(source) as file:
            widths.append(reader.layout(file, source).width)
    return f"<u{min(4, max(widths))}"


def note_textless(count: int, column: str, has_chats: bool) -> None:
    if count:
        note(f"Skipped {counted(count, 'record')} whose {'chat' if has_chats else repr(column)} is null.")


@dataclasses.dataclass
class Copier:
    """Copies files into a store, and keeps count over all of them.

    Attributes:
      end_token: Ends a document within a token file.
      largest: The largest id of each token file.
      textless: The records whose text was null.
      examples: A file of chats under True, and one of text under False.
    """

    reader: Reader
    dtype: str
    bar: tqdm
    end_token: int | None = None
    largest: dict[str, int] = dataclasses.field(default_factory=dict)
    textless: int = 0
    files: int = 0
    examples: dict[bool, DataFile] = dataclasses.field(default_factory=dict)

    @property
    def has_chats(self) -> bool:
        return True in self.examples

    def _note_kind(self, source: DataFile, *, is_chat: bool) -> None:
        self.examples[is_chat] = source
        if len(self.examples) > 1:
            raise UsageError(
                f"The data mixes chats ({self.examples[True]}) with text ({self.examples[False]}). "
                "Name them apart, as the sources of data.mix can be."
            )

    def copy(self, files: Sequence[DataFile], writer: Writer, limit: float = math.inf) -> None:
        """Copies up to the record, or the piece of a long file, that takes the store to `limit` bytes."""
        for source in itertools.takewhile(lambda _: writer.size < limit, files):
            with self.reader.opened(source) as file:
                self._copy_one(file, source, writer, limit)
            self.files += 1

    def _copy_one(self, file: BinaryIO, source: DataFile, writer: Writer, limit: float) -> None:
        def within_limit(pieces: Iterable[T]) -> Iterator[T]:
            before = self.bar.n
            for piece in pieces:
                yield piece
                self.bar.update(max(0, before + file.tell() - self.bar.n))
                if writer.size >= limit:
                    return

        kind = self.reader.kind_of(source)
        if kind == readers.TOKENS:
            for ids in within_limit(token_files.pieces(file, source, self.reader.layout(file, source))):
                self.largest[source.place] = max(self.largest.get(source.place, 0), int(ids.max()))
                *whole, rest = np.split(ids.astype(self.dtype), np.flatnonzero(ids == self.end_token) + 1)
                for document in whole:
                    writer.write(document.tobytes(), ends=True)
                writer.write(rest.tobytes())
            writer.write(b"", ends=True)
        elif kind == readers.TEXT:
            self._note_kind(source, is_chat=False)
            writer.write_text(within_limit(self.reader.text(file, source)))
        else:
            for text in within_limit(self.reader.records(file, source)):
                if text is None:
                    self.textless += 1
                else:
                    self._note_kind(source, is_chat=isinstance(text, Conversation))
                    writer.write_text([text.stored() if isinstance(text, Conversation) else text])
