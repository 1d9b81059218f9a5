"""One set of files as training and held-out tokens, through the cache.

Text is first copied out of its files and split, and only then tokenised. So every tokenizer holds out the same text,
and one that is trained here never sees it.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Integer
from tqdm import tqdm

from moe.data import chats, copying, encoding, history, sides, store, token_files
from moe.data import tokenizer as tokenizing
from moe.data.cache import About, cached, content_hash
from moe.data.kinds import TOKENS, Reading
from moe.data.markers import Markers
from moe.data.places import DataFile
from moe.errors import UsageError, first_of

# What is read for each token of `max_tokens`. It is the same for all tokenizers, so that they hold out the same text.
BYTES_PER_TOKEN = 6
PARTS = ("train", "held_out")


@dataclasses.dataclass(frozen=True)
class Request:
    """Without `held_out_files`, `fraction` of the documents are held out. `key` names the files in messages.

    Attributes:
      end_token: Ends a document within a token file.
      cut: The digests of documents whose end is held out, whatever their content says.
      left_out: Those of documents that are held out elsewhere.
      trained_before: The history of earlier runs. Nothing in it is held out.
      holds_shortest: So many of the shortest conversations are held out too, since none of the others fits a row.
    """

    key: str
    reading: Reading
    files: Sequence[DataFile] = ()
    held_out_files: Sequence[DataFile] = ()
    fraction: float = 0
    max_tokens: int | None = None
    end_token: int | None = None
    cut: Sequence[int] = ()
    left_out: Sequence[int] = ()
    trained_before: Path | None = None
    holds_shortest: int = 0

    def identities(self) -> list[list[str]]:
        return [[_identity(file, self.reading) for file in part] for part in (self.files, self.held_out_files)]


class Entry(NamedTuple):
    """A folder of the cache, with `train.bin` and `held_out.bin`."""

    folder: Path
    about: About

    def tokens(self, part: str) -> Integer[np.ndarray, " n"]:
        path, dtype = self.folder / f"{part}.bin", self.about["dtype"]
        return np.memmap(path, dtype, "r") if path.stat().st_size else np.zeros(0, dtype)

    @property
    def has_chats(self) -> bool:
        return self.about.get("has_chats", False)

    def size(self, part: str) -> int:
        return self.about["files"][f"{part}.bin"]["size"]


def _identity(file: DataFile, reading: Reading) -> str:
    kind = reading.kind(file.name)
    index = token_files.index_of(file, reading) if kind == TOKENS else None
    return f"{kind} {file.identity()}" + (f" {index.identity()}" if index else "")


def digest_of(folder: Path, *parts: str) -> str:
    digest = hashlib.sha256()
    for part in parts:
        with (folder / f"{part}.bin").open("rb") as file:
            while piece := file.read(store.PIECE):
                digest.update(piece)
    return digest.hexdigest()


def read(request: Request, identities: list[list[str]]) -> Entry:
    """Text as bytes, and token files as they are."""
    facts = [identities, dataclasses.astuple(request.reading), request.fraction, request.max_tokens]
    facts += [request.end_token, request.cut, request.left_out, request.holds_shortest]
    facts.append(request.trained_before and content_hash(request.trained_before))
    return Entry(*cached(facts, functools.partial(_read, request, identities)))


def leaks(entry: Entry, others: Sequence[Entry]) -> list[int]:
    """The digests of the documents that `entry` trains on, and that one of the `others` holds out."""

    def find(_: Path) -> About:
        tables = [sides.read_table(other.folder) for other in others]
        return {"digests": sides.leaks(sides.read_table(entry.folder), tables)}

    _, about = cached(["leaks", entry.folder.name, sorted(other.folder.name for other in others)], find)
    return about["digests"]


def held_out_and_trained_before(entry: Entry, trained_before: Path) -> int:
    """Returns of how many documents `entry` holds out a part that the earlier runs have trained on."""

    def find(_: Path) -> About:
        table = sides.read_table(entry.folder)
        lengths = history.trained_lengths(history.read(trained_before), table, are_chats=entry.has_chats)
        return {"documents": int(np.count_nonzero(lengths > table["trained"]))}

    return cached(["trained before", entry.folder.name, content_hash(trained_before)], find)[1]["documents"]


def history_of(entries: Sequence[Entry]) -> Path:
    """Returns the file that lists the training side of a run's sources and held-out sets."""

    def parts() -> Iterator[history.History]:
        tables = [sides.read_table(own.folder) for own in entries]
        telling = history.telling_openings(tables)
        for entry, table in zip(entries, tables, strict=True):
            yield history.of_table(table, telling, are_chats=entry.has_chats)

    return history.kept([own.folder.name for own in entries], parts())


def _decide(request: Request, table: sides.Table, first_held_out: int, are_chats: bool) -> None:
    """Fills in the sides."""
    by_digest = request.reading.rules.keeps_sides and request.fraction
    if by_digest:
        sides.decide(table, request.fraction, cut=request.cut, can_cut=not are_chats)
    elif request.fraction:
        sides.decide_by_position(table, request.fraction)
    sides.hold_out_all(table, first_held_out)
    is_new = np.ones(len(table), bool)
    if request.trained_before is not None:
        lengths = history.trained_lengths(history.read(request.trained_before), table, are_chats=are_chats)
        sides.train_on(table, lengths)
        is_new = lengths == 0
    if by_digest and not table["side"].any():
        sides.hold_out_one(table, is_new)
    for _ in range(request.holds_shortest):
        sides.hold_out_one(table, is_new & (table["trained"] > 0), by="size")
    sides.leave_out(table, request.left_out)


def _read(request: Request, identities: list[list[str]], folder: Path) -> About:
    everything, whole = [*request.files, *request.held_out_files], folder / "whole"
    dtype = copying.stored_type(everything, request.reading)
    are_tokens = copying.are_tokens(everything, request.reading)
    width = np.dtype(dtype).itemsize
    limit = (request.max_tokens or math.inf) * (width if are_tokens else BYTES_PER_TOKEN) / (1 - request.fraction)
    with contextlib.ExitStack() as stack:
        bar = stack.enter_context(copying.progress_bar("Reading", sum(file.size for file in everything)))
        copier, writer = copying.Copier(request.reading, dtype, bar, request.end_token), store.Writer(stack, whole)
        copier.copy(request.files, writer, limit)
        first_held_out = writer.documents
        copier.copy(request.held_out_files, writer)
    by_question = request.reading.rules.splits_by_question
    table = sides.write_table(whole, dtype, are_tokens=are_tokens, are_chats=copier.has_chats, by_question=by_question)
    _decide(request, table, first_held_out, copier.has_chats)
    documents = len(table)
    with contextlib.ExitStack() as stack:
        train, held_out = (store.Writer(stack, folder / part) for part in PARTS)
        sides.split(whole, table, width, train if request.files else None, held_out)
    for file in folder.glob("whole.*"):
        file.unlink()
    if not documents or (request.files and not train.size):
        files = first_of(request.files or request.held_out_files)
        fault = "holds no text that is not held out too" if documents else "holds no text"
        if documents and by_question and copier.has_chats:
            fault += ". Conversations that begin with the same question lie on one side"
        raise UsageError(f"{request.key}: {files} {fault}.")
    if not any(file.is_remote for file in everything) and request.identities() != identities:
        raise UsageError(f"{request.key}: the files changed while they were read. Try again.")
    return {
        "dtype": dtype,
        "documents": documents,
        "files_read": copier.files,
        "largest": copier.largest,
        "textless": copier.textless,
        "has_chats": copier.has_chats,
        "sha256": digest_of(folder, *PARTS),
        "held_out_sha256": digest_of(folder, "held_out"),
    }


def _shown(passages: Iterator[encoding.Passage], bar: tqdm) -> Iterator[encoding.Passage]:
    for passage in passages:
        yield passage
        bar.update(len(passage.text.encode()))


def _training_text(entry: Entry) -> store.Pieces:
    if not entry.has_chats:
        return store.pieces(entry.folder / "train")
    return (
        (own["content"].encode(), True) for chat in chats.read_stored(entry.folder / "train") for own in chat.messages
    )


def trained_bpe(texts: Sequence[Entry], size: int) -> Path:
    """The `tokenizer.json` that is learned from the training part of all these."""

    def train(folder: Path) -> About:
        total = sum(text.size("train") for text in texts)
        pieces = itertools.chain.from_iterable(map(_training_text, texts))
        with copying.progress_bar("Training the tokenizer", total) as bar:
            passages = (passage.text for passage in _shown(encoding.passages(pieces), bar))
            tokenizing.train_bpe(passages, total, size).save(str(folder / "tokenizer.json"), pretty=False)
        return {}

    folder, _ = cached(["bpe", [text.folder.name for text in texts], size], train)
    return folder / "tokenizer.json"


def tokenised(text: Entry, tokenizer_file: Path, markers: Markers, request: Request) -> Entry:
    facts = [text.folder.name, content_hash(tokenizer_file), markers]
    return Entry(*cached(facts, functools.partial(_tokenise, text, tokenizer_file, markers, request)))


def _tokenise(text: Entry, tokenizer_file: Path, markers: Markers, request: Request, folder: Path) -> About:
    tokenizer = tokenizing.read_tokenizer(tokenizer_file)
    dtype = "<u2" if tokenizing.vocab_size(tokenizer) <= 1 << 16 else "<u4"
    cutter = tokenizer if request.reading.rules.marks_documents else None
    with copying.progress_bar("Tokenising", sum(map(text.size, PARTS))) as bar:
        for part, limit in zip(PARTS, (request.max_tokens, None), strict=True):
            passages = _shown(encoding.passages(store.pieces(text.folder / part), cutter), bar)
            written = 0
            with (folder / f"{part}.bin").open("wb") as file:
                for ids, _ in encoding.encode(tokenizer, markers, passages):
                    file.write(np.array(ids, dtype).data)
                    written += len(ids)
                    if limit and written > limit:
                        break
    return {"dtype": dtype, "sha256": digest_of(folder, *PARTS)}


def held_out_bytes(ids: Entry, tokenizer_file: Path, markers: Markers) -> int:
    """Of token files."""

    def count(_: Path) -> About:
        tokenizer = tokenizing.read_tokenizer(tokenizer_file)
        return {"bytes": encoding.count_bytes(tokenizer, markers, ids.tokens("held_out"))}

    _, about = cached(["bytes", ids.folder.name, content_hash(tokenizer_file), markers], count)
    return about["bytes"]
