"""The steps that versions 3, 2 and 1 take in place of the present ones. Stored runs rest on them, so their faults stay.

Each version is a subclass of the one after it.
"""

import bz2
import contextlib
import dataclasses
import gzip
import io
import itertools
import lzma
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar

import numpy as np

from moe import decompression
from moe.data import encoding, history, readers, splits, store, tables, template, token_files
from moe.data import special_tokens as specials
from moe.data.chat_encoder import SECRET
from moe.data.chat_rows import Packer
from moe.data.chats import ChatFormat, Habits, Layout
from moe.data.conversations import Conversation, Message, Record, check_count, check_text, parsed, past_answers
from moe.data.corpus import VAL_PATH, Loader, Part
from moe.data.data_file import DataFile
from moe.data.file_sets import Entry, FileSet
from moe.data.finding import TRAIN, BySplit, Finder, Listing, is_about_the_data
from moe.data.readers import Reader
from moe.data.record import Recorder
from moe.data.special_tokens import Choice, SpecialTokens
from moe.data.template import ChatTemplate
from moe.data.tokenizer import folder_with
from moe.data.turns import Closers, Turn, TurnsNotFound
from moe.data.versions import NEWEST, end_by_spelling
from moe.errors import UsageError, warn

if TYPE_CHECKING:
    from pyarrow import Field
    from tokenizers import Tokenizer

# Version 3 reads fewer shapes of chat, loses what a template leaves out, and holds a chat out by its whole record.

_LISTS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|content)['"]\s*:""")
_ANCHOR = re.compile(rf"([be]){SECRET}x(\d+)x")  # Where a message's content begins or ends, and its number.
_PROBE = "Probe"


def _messages(given: Any, where: str) -> list[Message]:
    check_count(given, where)
    checked: list[Message] = []
    for message in given:
        fields = {key: own for key, own in message.items() if own is not None} if isinstance(message, Mapping) else {}
        if not isinstance(fields.get("role"), str) or not fields.keys() & {"content", "tool_calls"}:
            raise UsageError(f"{where}: each message needs a role and a content, and one is {message!r:.60}.")
        content = fields.get("content", "")
        parts = content if isinstance(content, list) else [content]
        texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
        if not all(isinstance(text, str) for text in texts):
            raise UsageError(f"{where}: a message's content must be text, and is {content!r:.60}.")
        checked.append({"role": fields["role"], "content": ""} | fields | {"content": "".join(map(str, texts))})
    return checked


class Reader3(Reader):
    CHAT_SHAPES: ClassVar[Sequence[Sequence[str]]] = (("messages",), ("prompt", "completion"))
    CHAT_FIELDS = ("messages", "prompt", "completion", "tools")

    def conversation(self, record: Record, where: str, source: DataFile) -> Conversation | None:
        def turns(value: object, role: str) -> list[Message]:
            is_list = isinstance(value, list) or (isinstance(value, str) and _LISTS_MESSAGES.match(value))
            return _messages(parsed(value, where) if is_list else [{"role": role, "content": value}], where)

        tools = parsed(record.get("tools") or None, f"{where}: 'tools'") or None
        if record.get("messages") is not None:
            chat = Conversation(_messages(parsed(record["messages"], f"{where}: 'messages'"), where), tools)
        elif record.get("prompt") is not None and record.get("completion") is not None:
            prompt = turns(record["prompt"], "user")
            chat = Conversation([*prompt, *turns(record["completion"], "assistant")], tools, past_answers(prompt))
        else:
            return None
        check_text(chat, where)
        return chat

    def arrow_value(self, value: Any, field: "Field", where: str) -> object:
        """Leaves Arrow's JSON type and its maps as they come."""
        is_map = hasattr(getattr(field.type, "storage_type", field.type), "item_field")
        return value if is_map or isinstance(value, str) else super().arrow_value(value, field, where)


def _shared(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


def _anchored(number: int, message: Message) -> Message:
    if message["role"] == "assistant":
        return message
    before, content, after = re.fullmatch(r"(\s*)(.*\S)?(\s*)", message["content"], re.DOTALL).groups("")  # type: ignore[union-attr]
    return {**message, "content": f"{before}b{SECRET}x{number}x{content}e{SECRET}x{number}x{after}"}


class ChatFormat3(ChatFormat):
    def _probed(self, tools: Sequence[object] | None) -> Habits:
        probe = [{"role": role, "content": _PROBE} for role in ("user", "assistant") * 2]
        *_, within, _, at_the_end = ["", "", *self._renderer(Conversation([]))(probe, False).split(_PROBE)]
        first = [next((own.id for own in self._encoder.within(text)), None) for text in (within, at_the_end)]
        return Habits(Closers(within=first[0], last=first[1]))

    @property
    def end_tokens(self) -> list[int]:
        return self._habits_for(Conversation([])).closers.stops[:1] if self.template.source else []

    def _layout(self, chat: Conversation, scores_all: bool, limit: int) -> Layout | None:
        text = self._renderer(chat)(messages := self._hidden(chat.messages), False)
        if self._encoder.surely_exceeds(text, limit) or len(self._encoder.encode(text)[0]) > limit:
            return None
        turns = self._turns(text, chat, messages, self._habits_for(chat).closers)
        return Layout(text, [] if scores_all else list(turns))

    def _turns(self, text: str, chat: Conversation, messages: Sequence[Message], ends: Closers) -> Iterator[Turn]:
        render, encoder = self._renderer(chat), self._encoder
        anchored = list(itertools.starmap(_anchored, enumerate(messages)))
        with_anchors, places, removed = render(anchored, False), {}, 0
        for found in _ANCHOR.finditer(with_anchors):
            places[found[1], int(found[2])] = found.start() - removed
            removed += len(found[0])
        is_same = _ANCHOR.sub("", with_anchors) == text
        for is_turn, group in itertools.groupby(range(len(messages)), lambda n: messages[n]["role"] == "assistant"):
            numbers = list(group)
            first, past = numbers[0], numbers[-1] + 1
            if not is_turn or not first or past <= chat.given:
                continue
            if not is_same or ("e", first - 1) not in places:
                raise TurnsNotFound
            begin = places["e", first - 1]
            later = [at for (_, number), at in places.items() if at > begin and number != first - 1]
            between = text[begin : min(later, default=None)]
            asking, closed = (
                render(anchored[:count], asks).rpartition(f"e{SECRET}x{first - 1}x")[2]
                for count, asks in ((first, True), (past, False))
            )
            start = _shared(asking, between)
            names = [encoder.name(id_) for id_ in (ends.within, ends.last, encoder.last_in(closed)) if id_ is not None]
            end = max((at + len(name) for name in names if (at := between.rfind(name, start)) >= 0), default=0)
            yield Turn(begin + start, begin + (end or _shared(closed, between)))


class Packer3(Packer):
    FORMAT = ChatFormat3

    def without_end_token(self, key: str) -> None:
        warn(f"{key}: this data.version adds no end token to the chat template, so no model learns to stop.")


class FileSet3(FileSet):
    def chat_digest(self, stored: bytes) -> bytes:
        return splits.digest_of(stored)


class Loader3(Loader):
    VERSION, READER, FILE_SET, PACKER = 3, Reader3, FileSet3, Packer3

    def find_template(
        self, model: str | None, tokenizer: "Tokenizer | None", special_tokens: SpecialTokens
    ) -> ChatTemplate:
        folder = template.folder_of(model, template.FILES) if model else None
        source, _ = template.find_sources(self.chat_template, folder, template.FILES)
        return ChatTemplate(source, template.named_tokens(folder, tokenizer, special_tokens))


# Version 2 reads no chats, overlooks some damage, knows no splits of a dataset, and holds documents out by position.

# These take a damaged stream after the first for the end of the file.
_LENIENT: decompression.Readers = {
    ".gz": gzip.open,
    ".zst": decompression.zstd.open,
    ".zstd": decompression.zstd.open,
    ".xz": lzma.open,
    ".bz2": bz2.open,
}


class Reader2(Reader3):
    CHAT_SHAPES = ()

    def decompressed(self, file: BinaryIO, name: str) -> io.BufferedReader:
        return decompression.decompressed(file, name, _LENIENT)

    def guess_is_one_value(self, start: str) -> bool:
        return start.lstrip().startswith("[")

    def guess_dialect(self, lines: tables.Lines, source: DataFile) -> tables.Dialect | None:
        """Takes the first line for the header, and all quotes for quoting."""
        number, line = next(tables.filled(lines()), (0, ""))
        if not line:
            return None
        headers = {own: tables.names_in(line, own, self, has_spaces=False) for own in tables.delimiters_of(source)}
        for delimiter, names in headers.items():
            if self.column in names:
                tables.check_names(names, source, self.column)
                return tables.Dialect(
                    header_line=number, delimiter=delimiter, names=names, has_spaces=False, quotes_are_text=False
                )
        widest = max(headers.values(), key=len)
        raise tables.no_column(source, self.column, widest)


class Finder2(Finder):
    def by_split(self, listings: Sequence[Listing]) -> BySplit:
        return {TRAIN: self.files(listings)}

    def unwanted(self, listing: Listing) -> list[str]:
        return [match.name for match in listing.matches if is_about_the_data(match.name)]

    def is_metadata(self, error: UsageError) -> bool:
        return not isinstance(error, readers.Broken)


class FileSet2(FileSet3):
    def assign_splits(self, index: splits.Index, first_held_out: int, *, are_chats: bool) -> None:
        """Holds out evenly spaced documents, or with too few for that the end of the last ones."""
        sizes, total = np.array(index["size"]), int(index["size"].sum())
        if count := int(len(index) * self.fraction):
            lengths = sizes
            lengths[((np.arange(count) + 0.5) * len(index) / count).astype(np.int64)] = 0
        else:
            lengths = np.clip(total - int(total * self.fraction) - (sizes.cumsum() - sizes), 0, sizes)
        lengths[first_held_out:] = 0
        splits.hold_out_from(index, 0)
        splits.train_on(index, lengths)
        if self.trained_before is not None:
            splits.train_on(index, history.trained_lengths(self.trained_before, index, are_chats=are_chats))

    def leaks(self, entry: Entry, others: Sequence[Entry]) -> list[int]:
        return []


class Loader2(Loader3):
    VERSION, READER, FINDER, FILE_SET = 2, Reader2, Finder2, FileSet2

    @staticmethod
    def declared_tokens(folder: Path, tokenizer: "Tokenizer | None") -> SpecialTokens:
        return specials.of_folder(folder, tokenizer, usual_end=end_by_spelling)

    @staticmethod
    def special_tokens(name: str | None, start: Choice, end: Choice) -> SpecialTokens:
        def declared(name: str, tokenizer: "Tokenizer") -> SpecialTokens:
            return Loader2.declared_tokens(folder_with(name, specials.DECLARING_FILES), tokenizer)

        return specials.of_tokenizer(name, start, end, declared)

    def file_sets(self, recorder: Recorder, end_token: int | None) -> dict[str, FileSet]:
        """Takes a token file for one document, and `path` and `val_path` for one set, which has one hash."""
        sets = super().file_sets(recorder, None)
        if {"data.path", VAL_PATH} <= sets.keys():
            held_out = sets.pop(VAL_PATH).held_out_files
            sets["data.path"] = dataclasses.replace(sets["data.path"], held_out_files=held_out)
        return sets


# Version 1 knows few formats, has no start token, and cuts a long document where its tokens may differ.

_KINDS_1 = {
    **dict.fromkeys((".txt", ".text", ".md", ".txt.gz"), readers.TEXT),
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz", ".json.gz"), readers.RECORDS),
    ".parquet": readers.PARQUET,
    **dict.fromkeys((".npy", ".bin"), readers.TOKENS),
}


class Reader1(Reader2):
    def listed_kind(self, name: str) -> str | None:
        return next((kind for ending, kind in _KINDS_1.items() if name.lower().endswith(ending)), None)

    def kind(self, name: str) -> str:
        if name.lower().endswith(".json"):
            return readers.RECORDS
        # It read as text whatever was text, so only what it refused may be read better.
        was_refused = name.lower().endswith((".zst", ".zstd", ".xz", ".bz2", ".arrow", ".feather"))
        return (was_refused and Reader().listed_kind(name)) or super().kind(name)

    @contextlib.contextmanager
    def opened(self, source: DataFile) -> Iterator[BinaryIO]:
        """Takes a Git LFS pointer for text."""
        with super().opened(source) if self.kind_of(source) == readers.TOKENS else source.opened() as file:
            yield file

    def index_of(self, source: DataFile) -> None:
        return None

    def guess_layout(self, file: BinaryIO, source: DataFile) -> token_files.Layout:
        """Takes every `.bin` for 16-bit ids, and lets a file be longer than its header says."""
        size = token_files.size_of(file)
        if not source.name.lower().endswith(".bin") or self.token_dtype:
            header = token_files.own_header(file, source)
            return header if header and header.end <= size else super().guess_layout(file, source)
        file.seek(0)
        offset = 1024 if int.from_bytes(file.read(4), "little") == 20240520 else 0  # llm.c's header.
        layout = token_files.Layout("<u2", offset, (size - offset) // 2)
        with contextlib.suppress(UsageError):
            if Reader().guess_layout(file, source) == layout:
                return layout
        if size % 2 or size < offset:
            raise UsageError(f"{source} is cut short, or does not hold 16-bit ids. {token_files.SAY_THE_WIDTH}")
        warn(f"{source} is read as 16-bit ids, as data.version=1 has it, which seems wrong. New data needs {NEWEST}.")
        return layout


class Finder1(Finder2):
    def meant_by(self, file: DataFile) -> DataFile:
        return file

    def files(self, listings: Sequence[Listing]) -> list[DataFile]:
        files = super().files(listings)
        if misread := [own for own in files if self.reader.kind(own.name) == readers.TEXT != Reader().kind(own.name)]:
            advice = f"For new data, set it to {NEWEST}."
            warn(f"{self.key}: {misread[0]} is read as plain text, as data.version=1 has it. {advice}")
        return files


class FileSet1(FileSet2):
    def passages(self, pieces: store.Pieces, tokenizer: "Tokenizer") -> Iterator[encoding.Passage]:
        return encoding.passages(pieces)


class Loader1(Loader2):
    VERSION, READER, FINDER, FILE_SET = 1, Reader1, Finder1, FileSet1

    @staticmethod
    def special_tokens(name: str | None, start: Choice, end: Choice) -> SpecialTokens:
        return specials.of_tokenizer(
            name, start, end, lambda _, tokenizer: SpecialTokens(end=end_by_spelling(tokenizer))
        )

    def held_out_set(self, key: str, part: Part, recorder: Recorder) -> FileSet:
        """Reads a named set as version 2 does, since no run of version 1 began with one."""
        if key == VAL_PATH:
            return super().held_out_set(key, part, recorder)
        return Loader2(**vars(self)).held_out_set(key, part, recorder)


LOADERS = {loader.VERSION: loader for loader in (Loader1, Loader2, Loader3)}
