"""Documents out of their files and into a store: text as UTF-8, and token ids in one type."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, TypeVar

import numpy as np
from tqdm import tqdm

from moe.data import readers, store, token_files
from moe.data.conversations import Conversation
from moe.data.places import DataFile
from moe.data.readers import Reading
from moe.errors import UsageError, counted, note
from moe.files import progress_pace

T = TypeVar("T")


def progress_bar(doing: str, size: int) -> tqdm:
    return tqdm(desc=doing, total=size, unit="B", unit_scale=True, delay=2, mininterval=progress_pace())


def are_tokens(files: Sequence[DataFile], reading: Reading) -> bool:
    examples = {reading.kind_of(file) == readers.TOKENS: file for file in files}
    if len(examples) > 1:
        raise UsageError(f"The data mixes token files ({examples[True]}) with text ({examples[False]}). Use one kind.")
    return True in examples


def stored_type(files: Sequence[DataFile], reading: Reading) -> str:
    if not are_tokens(files, reading):
        return "<u1"
    if any(file.is_remote for file in files):  # To see their headers, they would have to be fetched twice.
        return "<u4"
    widths = []
    for source in files:
        with reading.opened(source) as file:
            widths.append(reading.layout(file, source).width)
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

    reading: Reading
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

    def copy(self, files: Sequence[DataFile], writer: store.Writer, limit: float = math.inf) -> None:
        """Copies up to the record, or the piece of a long file, that takes the store to `limit` bytes."""
        for source in itertools.takewhile(lambda _: writer.size < limit, files):
            with self.reading.opened(source) as file:
                self._copy_one(file, source, writer, limit)
            self.files += 1

    def _copy_one(self, file: BinaryIO, source: DataFile, writer: store.Writer, limit: float) -> None:
        def within_limit(pieces: Iterable[T]) -> Iterator[T]:
            before = self.bar.n
            for piece in pieces:
                yield piece
                self.bar.update(max(0, before + file.tell() - self.bar.n))
                if writer.size >= limit:
                    return

        kind = self.reading.kind_of(source)
        if kind == readers.TOKENS:
            for ids in within_limit(token_files.pieces(file, source, self.reading.layout(file, source))):
                self.largest[source.place] = max(self.largest.get(source.place, 0), int(ids.max()))
                *whole, rest = np.split(ids.astype(self.dtype), np.flatnonzero(ids == self.end_token) + 1)
                for document in whole:
                    writer.write(document.tobytes(), ends=True)
                writer.write(rest.tobytes())
            writer.write(b"", ends=True)
        elif kind == readers.TEXT:
            self._note_kind(source, is_chat=False)
            writer.write_text(within_limit(self.reading.text(file, source)))
        else:
            for text in within_limit(self.reading.records(file, source)):
                if text is None:
                    self.textless += 1
                else:
                    self._note_kind(source, is_chat=isinstance(text, Conversation))
                    writer.write_text([text.stored() if isinstance(text, Conversation) else text])
