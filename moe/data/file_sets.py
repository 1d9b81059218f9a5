"""A run's files, copied into the cache and split so that no part of the data trains on what any holds out.

Text is split before it is tokenised. So every tokenizer holds out the same text, and one that is trained here never
sees it.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Integer

from moe.data import encoding, history, splits, store
from moe.data.cache import About, cached, content_hash
from moe.data.data_file import DataFile
from moe.data.readers import Reader
from moe.errors import UsageError, counted, first_of, note

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# What is read for each token of `max_tokens`. It is the same for all tokenizers, so that they hold out the same text.
BYTES_PER_TOKEN = 6
PARTS = ("train", "held_out")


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

    def read_index(self) -> splits.Index:
        return splits.read_index(self.folder)


def digest_of(folder: Path, *parts: str) -> str:
    digest = hashlib.sha256()
    for part in parts:
        with (folder / f"{part}.bin").open("rb") as file:
            while piece := file.read(store.PIECE):
                digest.update(piece)
    return digest.hexdigest()


@dataclasses.dataclass(frozen=True)
class FileSet:
    """The files of one part of the data, and how they are split. `key` names them in messages.

    Attributes:
      fraction: So much of `files` is held out.
      end_token: Ends a document within a token file.
      cut: The digests of documents whose end is held out, whatever their content says.
      left_out: The digests of documents that are held out elsewhere.
      trained_before: The history of earlier runs. Nothing in it is held out.
      holds_shortest: So many of the shortest conversations are held out too, since none of the others fits a row.
    """

    key: str
    reader: Reader
    files: Sequence[DataFile] = ()
    held_out_files: Sequence[DataFile] = ()
    fraction: float = 0
    max_tokens: int | None = None
    end_token: int | None = None
    cut: Sequence[int] = ()
    left_out: Sequence[int] = ()
    trained_before: Path | None = None
    holds_shortest: int = 0

    @property
    def all_files(self) -> list[DataFile]:
        return [*self.files, *self.held_out_files]

    @property
    def are_tokens(self) -> bool:
        return store.are_tokens(self.all_files, self.reader)

    def read(self) -> Entry:
        """Returns the split documents: text as bytes, and token files as they are. The files get their decisions."""
        identities = [list(map(self.reader.identity, part)) for part in (self.files, self.held_out_files)]
        facts = [type(self).__name__, identities, repr(self.reader), self.fraction, self.max_tokens]
        facts += [self.end_token, self.cut, self.left_out, self.holds_shortest]
        facts.append(self.trained_before and content_hash(self.trained_before))
        # The same files may be in the cache as another run's record has them read.
        entries = (Entry(*cached([facts, variant], self._read)) for variant in itertools.count())
        entry = next(own for own in entries if all(map(_is_read_alike, self.all_files, own.about["decisions"])))
        for file, (_, decisions) in zip(self.all_files, entry.about["decisions"], strict=True):
            file.decisions |= decisions
        return entry

    def _read(self, folder: Path) -> About:
        whole, dtype = folder / "whole", store.stored_type(self.all_files, self.reader)
        width = np.dtype(dtype).itemsize
        limit = (self.max_tokens or math.inf) * (width if self.are_tokens else BYTES_PER_TOKEN) / (1 - self.fraction)
        with contextlib.ExitStack() as stack:
            bar = stack.enter_context(store.progress_bar("Reading", sum(file.size for file in self.all_files)))
            copier, writer = store.Copier(self.reader, dtype, bar, self.end_token), store.Writer(stack, whole)
            copier.copy(self.files, writer, limit)
            first_held_out = writer.documents
            copier.copy(self.held_out_files, writer)
        chat_digest = self.chat_digest if copier.has_chats else None
        index = splits.write_index(whole, dtype, are_tokens=self.are_tokens, chat_digest=chat_digest)
        self.assign_splits(index, first_held_out, are_chats=copier.has_chats)
        with contextlib.ExitStack() as stack:
            train, held_out = (store.Writer(stack, folder / part) for part in PARTS)
            splits.divide(whole, index, width, train if self.files else None, held_out)
        for file in folder.glob("whole.*"):
            file.unlink()
        if not len(index) or (self.files and not train.size):
            fault = "holds no text that is not held out too" if len(index) else "holds no text"
            if len(index) and copier.has_chats:
                fault += ". Conversations that begin with the same question lie in one split"
            raise UsageError(f"{self.key}: {first_of(self.files or self.held_out_files)} {fault}.")
        if any(not file.is_remote and content_hash(Path(file.place)) != file.digest for file in self.all_files):
            raise UsageError(f"{self.key}: the files changed while they were read. Try again.")
        return {
            "dtype": dtype,
            "documents": len(index),
            "files_read": copier.files,
            "decisions": [(file.is_recorded, dict(file.decisions)) for file in self.all_files],
            "largest": copier.largest,
            "textless": copier.textless,
            "has_chats": copier.has_chats,
            "sha256": digest_of(folder, *PARTS),
            "held_out_sha256": digest_of(folder, "held_out"),
        }

    def chat_digest(self, stored: bytes) -> bytes:
        """Returns what decides a conversation's split. Those that begin with the same question stay together."""
        return splits.question_digest(stored)

    def assign_splits(self, index: splits.Index, first_held_out: int, *, are_chats: bool) -> None:
        """Fills in the split of each document. Those from `first_held_out` on come from `held_out_files`."""
        if self.fraction:
            splits.hold_out_fraction(index, self.fraction, cut=self.cut, can_cut=not are_chats)
        splits.hold_out_from(index, first_held_out)
        is_new = np.ones(len(index), bool)
        if self.trained_before is not None:
            lengths = history.trained_lengths(self.trained_before, index, are_chats=are_chats)
            splits.train_on(index, lengths)
            is_new = lengths == 0
        if self.fraction and not index["split"].any():
            splits.hold_out_one(index, is_new)
        for _ in range(self.holds_shortest):
            splits.hold_out_one(index, is_new & (index["trained"] > 0), by="size")
        splits.leave_out(index, self.left_out)

    def leaks(self, entry: Entry, others: Sequence[Entry]) -> list[int]:
        """Returns the digests of the documents that its `entry` trains on, and that one of the `others` holds out."""

        def find(_: Path) -> About:
            return {"digests": splits.leaks(entry.read_index(), [other.read_index() for other in others])}

        return cached(["leaks", entry.folder.name, sorted(other.folder.name for other in others)], find)[1]["digests"]

    def passages(self, pieces: store.Pieces, tokenizer: "Tokenizer") -> Iterator[encoding.Passage]:
        return encoding.passages(pieces, tokenizer)

    def after(self, trained_before: Path) -> "FileSet":
        """Returns a set that holds out nothing in this history. Without any overlap it stays, and so does its cache."""
        entry = self.read()

        def find(_: Path) -> About:
            lengths = history.trained_lengths(trained_before, entry.read_index(), are_chats=entry.has_chats)
            return {"documents": int(np.count_nonzero(lengths > entry.read_index()["trained"]))}

        _, about = cached(["trained before", entry.folder.name, content_hash(trained_before)], find)
        if not (count := about["documents"]):
            return self
        note(f"{self.key}: an earlier run has trained on {counted(count, 'document')} that this one would hold out.")
        return dataclasses.replace(self, trained_before=trained_before)


def _is_read_alike(file: DataFile, in_cache: tuple[bool, Mapping[str, object]]) -> bool:
    """Tells whether the cache has a file as its record says, or without a record as it would be guessed."""
    was_recorded, decisions = in_cache
    if not file.is_recorded:
        return not was_recorded
    return all(file.decisions.get(question, answer) == answer for question, answer in decisions.items())


def _check_for_copies(file_sets: Sequence[FileSet]) -> None:
    trained_on = {own.reader.identity(file): file for own in file_sets for file in own.files}
    for own in file_sets:
        for file in own.held_out_files:
            if copy := trained_on.get(own.reader.identity(file)):
                raise UsageError(f"The held-out {file} holds a copy of {copy}, which is trained on. Remove one.")


def _check_some_is_held_out(file_sets: Mapping[str, FileSet], entries: Mapping[str, Entry]) -> None:
    """Refuses a run with nothing left to evaluate. One part of a mix may hold nothing out."""
    named = [[key] for key in entries if key.startswith("data.val_sets.")]
    for keys in [*named, [key for key in entries if [key] not in named]]:
        is_spent = [key for key in keys if file_sets[key].trained_before]
        if is_spent and not any(entries[key].size("held_out") for key in keys):
            raise UsageError(
                f"{is_spent[0]}: a run that this one starts from has trained on all that could be held out. "
                "Name other text in data.val_path, or give the data that that run had."
            )


def read_all(file_sets: Mapping[str, FileSet], trained_before: Path | None) -> dict[str, Entry]:
    """Returns the entry of each set. Nothing that the history `trained_before` lists is held out."""
    _check_for_copies(list(file_sets.values()))
    if trained_before is not None:
        file_sets = {key: own.after(trained_before) for key, own in file_sets.items()}
    first = {key: own.read() for key, own in file_sets.items()}
    _check_some_is_held_out(file_sets, first)
    entries = dict(first)
    for key, own in file_sets.items():
        store.note_textless(first[key].about["textless"], own.reader.column, first[key].has_chats)
        others = [entry for other, entry in first.items() if other != key]
        if own.files and others and (leaks := own.leaks(first[key], others)):
            note(f"{key}: left out {counted(len(leaks), 'document')} that other data holds out.")
            entries[key] = dataclasses.replace(own, left_out=leaks).read()
    return entries


def history_of(entries: Sequence[Entry]) -> Path:
    """Returns the file that lists the documents that these entries train on."""

    def parts() -> Iterator[history.History]:
        telling = history.telling_openings([entry.read_index() for entry in entries])
        for entry in entries:
            yield history.of_index(entry.read_index(), telling, are_chats=entry.has_chats)

    return history.kept([entry.folder.name for entry in entries], parts())
