"""Files as separate tokenised documents, and their packing into rows for evaluation."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Int, Integer

from moe.data import chats, encoding, roles, store
from moe.data.batch import Batch
from moe.data.data_file import DataFile
from moe.data.readers import Reader
from moe.data.special_tokens import SpecialTokens
from moe.errors import UsageError, first_of

if TYPE_CHECKING:
    from tokenizers import Tokenizer

NEWLINE = 10  # What a document of bytes follows.


class Blank(UsageError):
    """The files hold no document."""


class Documents(NamedTuple):
    file: Path  # Of their tokens, without start tokens.
    dtype: str
    lengths: Int[np.ndarray, " documents"]
    before: int | None  # What each follows. Without it, a document's first token is not scored.
    text_bytes: int | None  # Unknown for token files without their tokenizer.
    tally: chats.Tally | None = None  # If they are chats. Their tokens then carry roles.

    def tokens(self) -> Integer[np.ndarray, " tokens"]:
        """Maps the tokens anew, since a map holds its file open, and there may be thousands."""
        return np.memmap(self.file, self.dtype, "r")

    @property
    def targets(self) -> int:
        return int(self.lengths.sum()) - (len(self.lengths) if self.before is None else 0)

    @property
    def scored(self) -> int:
        return self.targets if self.tally is None else self.tally["scored"]


def _tokenise(text: Path, tokenizer: "Tokenizer", end: int | None, out: store.Writer) -> None:
    for ids, ends in encoding.encode(
        tokenizer, SpecialTokens(end=end), encoding.passages(store.pieces(text), tokenizer)
    ):
        out.write(np.array(ids, "<u4").tobytes(), ends)


def _cut_at_ends(stream: Path, dtype: str, special_tokens: SpecialTokens, out: store.Writer) -> None:
    """Cuts a stream of ids into documents. An end with no text before it is left out, as some files begin with one."""
    is_open = False
    for piece, file_ends in store.pieces(stream):
        ids = np.frombuffer(piece, dtype).astype("<u4")
        cuts = np.union1d(np.flatnonzero(ids == special_tokens.end) + 1, np.flatnonzero(ids == special_tokens.start))
        for part in np.split(ids, cuts):
            if part.size and part[0] == special_tokens.start:
                out.write(b"", ends=True)
                part, is_open = part[1:], False
            if part.size and (is_open or part[0] != special_tokens.end):
                is_open = part[-1] != special_tokens.end
                out.write(part.tobytes(), ends=not is_open)
        if file_ends:
            out.write(b"", ends=True)
            is_open = False


def read_documents(
    files: Sequence[DataFile],
    reader: Reader,
    tokenizer: "Tokenizer | None",
    special_tokens: SpecialTokens,
    scratch: Path,
    usable_chats: Callable[[Path, chats.Tally], Iterable[roles.Marked]],
) -> Documents:
    """Reads files into documents, which are mapped from `scratch`. Without a tokenizer, text is its bytes."""
    dtype, stem = store.stored_type(files, reader), scratch / "read"
    with contextlib.ExitStack() as stack:
        bar = stack.enter_context(store.progress_bar("Reading", sum(file.size for file in files)))
        copier, read = store.Copier(reader, dtype, bar), store.Writer(stack, stem)
        copier.copy(files, read)
    store.note_textless(copier.textless, reader.column, copier.has_chats)
    if copier.has_chats:
        tally: chats.Tally = collections.Counter()
        with (file := scratch / "tokens.bin").open("wb") as tokens:
            sizes = [tokens.write(own.astype("<i4").tobytes()) // 4 for own in usable_chats(stem, tally)]
        return Documents(file, "<i4", np.array(sizes, int), None, tally["bytes"], tally)

    is_text = not store.are_tokens(files, reader)
    before = None  # A token file whose documents are not marked may begin anywhere.
    if is_text and tokenizer is None:
        before = NEWLINE
    elif is_text or special_tokens != SpecialTokens():
        with contextlib.ExitStack() as stack:
            out = store.Writer(stack, scratch / "tokens")
            if is_text and tokenizer is not None:
                _tokenise(stem, tokenizer, special_tokens.end, out)
            else:
                _cut_at_ends(stem, dtype, special_tokens, out)
        dtype, stem, before = "<u4", scratch / "tokens", special_tokens.before
    lengths = np.fromfile(stem.with_suffix(".lengths"), "<i8") // np.dtype(dtype).itemsize
    if not lengths.size:
        raise Blank(f"{first_of(files)} holds no text.")
    found = Documents(stem.with_suffix(".bin"), dtype, lengths, before, read.size if is_text else None)
    if is_text or tokenizer is None:
        return found
    return found._replace(text_bytes=encoding.count_bytes(tokenizer, special_tokens, found.tokens()))


def _windows(documents: Documents, seq_len: int) -> Iterator[tuple[Integer[np.ndarray, " _"], int]]:
    """Yields windows that make every token a target once, each with the offset of its first target."""
    stream = documents.tokens()
    for end, length in zip(documents.lengths.cumsum(), documents.lengths, strict=True):
        tokens = stream[end - length : end]
        if documents.before is not None:
            yield np.concatenate([[documents.before], tokens[:seq_len]]), end - length
        for first in range(0 if documents.before is None else seq_len - 1, length - 1, seq_len):
            yield tokens[first : first + seq_len + 1], end - length + first + 1


def _rows(documents: Documents, seq_len: int, packs: bool) -> Iterator[Int[np.ndarray, "4 seq"]]:
    """Yields each row's inputs, targets, segments and offsets. Segments count from 1, and padding is 0."""
    row, used, segment = np.zeros((4, seq_len), np.int64), 0, 0
    for window, offset in _windows(documents, seq_len):
        size = len(window) - 1
        own = np.array([window[:-1], window[1:], np.ones(size), offset + np.arange(size)], np.int64)
        if size == seq_len:
            yield own
            continue
        if used + size > seq_len or (used and not packs):
            yield row
            row, used, segment = np.zeros_like(row), 0, 0
        own[2] += segment
        row[:, used : used + size] = own
        used, segment = used + size, segment + 1
    if used:
        yield row


def count_rows(documents: Documents, *, seq_len: int, at_most: int, packs: bool = True) -> int:
    return sum(1 for _ in itertools.islice(_rows(documents, seq_len, packs), at_most))


def batches(documents: Documents, *, batch_size: int, seq_len: int, packs: bool = True) -> Iterator[Batch]:
    """Yields batches on the host, with each target's index among the tokens as the extra `offsets`.

    A document has the same windows in any order. If it `packs`, short ones share a row.
    """
    rows = _rows(documents, seq_len, packs)
    while some := list(itertools.islice(rows, batch_size)):
        *ids, offsets = np.pad(np.stack(some, 1), ((0, 0), (0, batch_size - len(some)), (0, 0)))
        inputs, targets, segments = np.array(ids, np.int32)
        mask = segments > 0
        weights = (mask & roles.is_scored(targets)).astype(np.float32)
        packing = segments if segments.max() > 1 else None  # Without segments, attention can use cuDNN.
        yield Batch(roles.ids_of(inputs), roles.ids_of(targets), weights, packing, mask, {"offsets": offsets})  # type: ignore[arg-type]
