"""What kind a file is, and how its documents are read: a piece at a time, so that only a JSON array is held whole."""

import contextlib
import dataclasses
import functools
import io
import json
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar

from moe import decompression
from moe.data import conversations, tables, token_files
from moe.data.conversations import Conversation, Record
from moe.data.data_file import DataFile
from moe.data.tables import NoText, no_column
from moe.data.token_files import Layout
from moe.errors import UsageError, import_extra
from moe.files import marked_encoding, stream_text

if TYPE_CHECKING:
    from pyarrow import Field, RecordBatch

MAX_RECORD = 64 << 20  # Characters in one line of JSON, or one cell of a table.
MAX_ARRAY = 1 << 30  # Characters in a JSON array.

TEXT, RECORDS, JSON, CSV, TSV = "text", "records", "json", "csv", "tsv"
PARQUET, ARROW, TOKENS = "parquet", "arrow", "tokens"
_COMPRESSIBLE = {
    **dict.fromkeys((".txt", ".text", ".md"), TEXT),
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".ldjson", ".jl"), RECORDS),
    ".json": JSON,
    ".csv": CSV,
    ".tsv": TSV,
}
_BINARY = {".parquet": PARQUET, ".arrow": ARROW, ".feather": ARROW, ".npy": TOKENS, ".bin": TOKENS}
ENDINGS = (*_COMPRESSIBLE, *_BINARY)
_LFS_POINTER = b"version https://git-lfs"
_ARROW_JSON = "arrow.json"

_Found = tuple[str, object]  # Where a record is, and the record.


class Broken(UsageError):
    """A file is not what it was meant to be, as opposed to holding something other than text."""


@dataclasses.dataclass(frozen=True)
class Reader:
    """Reads files as these `data` keys say. A `guess_` method is asked only where a file has no recorded answer."""

    column: str = "text"
    token_dtype: str | None = None

    CHAT_SHAPES: ClassVar[Sequence[Sequence[str]]] = conversations.SHAPES
    CHAT_FIELDS: ClassVar[Sequence[str]] = conversations.FIELDS

    def listed_kind(self, name: str) -> str | None:
        """Returns the kind that a name's ending stands for, or None for a file that a folder leaves out."""
        name = name.lower()
        plain = decompression.uncompressed(name)
        return _BINARY.get(PurePosixPath(name).suffix) or _COMPRESSIBLE.get(PurePosixPath(plain).suffix)

    def kind(self, name: str) -> str:
        """Returns the kind of a file that is read whatever its ending, as one that was named outright is."""
        return self.listed_kind(name) or (TEXT if self.token_dtype is None else TOKENS)

    def kind_of(self, source: DataFile) -> str:
        return source.decide("kind", lambda: self.kind(source.name))

    def identity(self, source: DataFile) -> str:
        """Returns a string that is equal for files that are read alike."""
        kind = self.kind_of(source)
        index = kind == TOKENS and source.decide("index", lambda: (own := self.index_of(source)) and own.digest)
        return f"{kind} {source.digest} {index}"

    @contextlib.contextmanager
    def opened(self, source: DataFile) -> Iterator[BinaryIO]:
        """Opens a file, and refuses one that only points to the data."""
        with source.opened() as file:
            if source.size < 1024 and file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise Broken(f"{source} is a Git LFS pointer, and not the data. Fetch that with `git lfs pull`.")
            file.seek(0)
            yield file

    def decompressed(self, file: BinaryIO, name: str) -> io.BufferedReader:
        return decompression.decompressed(file, name)

    def guess_encoding(self, start: bytes) -> str:
        return marked_encoding(start)

    def text(self, file: BinaryIO, source: DataFile, *, by_line: bool = False) -> Iterator[str]:
        """Yields a file's text from its start, also if it has been read before."""
        if file.seekable():
            file.seek(0)
        return stream_text(
            self.decompressed(file, source.name),
            source.place,
            line_limit=MAX_RECORD if by_line else None,
            encoding_of=lambda start: source.decide("encoding", lambda: self.guess_encoding(start)),
        )

    def index_of(self, source: DataFile) -> DataFile | None:
        """Returns the file in which Megatron keeps the header of a token file, if there is one."""
        try:
            return source.with_suffix(".idx") if source.name.endswith(".bin") else None
        except UsageError as error:  # Some servers refuse to say whether a file exists.
            if self.token_dtype:
                return None
            raise UsageError(f"{error}. If {source.name} has no such index: {token_files.SAY_THE_WIDTH}") from error

    def guess_layout(self, file: BinaryIO, source: DataFile) -> Layout:
        if (layout := token_files.own_header(file, source)) is None:
            if (index := self.index_of(source)) is None:
                return token_files.without_header(file, source, self.token_dtype)
            layout = token_files.megatron_header(index)
        token_files.check_size(layout, token_files.size_of(file), source)
        return layout

    def layout(self, file: BinaryIO, source: DataFile) -> Layout:
        return Layout(**source.decide("ids", lambda: self.guess_layout(file, source)._asdict()))

    @property
    def chat_shapes(self) -> Sequence[Sequence[str]]:
        """The sets of fields that make a chat. A column of the user's has none, or a typo would train on chats."""
        return self.CHAT_SHAPES if self.column in (Reader.column, "messages") else ()

    def guess_is_chat(self, names: Sequence[str]) -> bool:
        """Tells whether a record with these fields is a chat. Text comes first where it could be either."""
        has_text = self.column in names and self.column != "messages"
        return not has_text and conversations.has_shape(names, self.chat_shapes)

    def _is_chat(self, where: object, names: Sequence[str], source: DataFile) -> bool:
        """Refuses fields that give neither text nor a chat."""
        if self.column in names and source.decisions.get("holds") == "text":
            return False
        if not (is_chat := self.guess_is_chat(names)) and self.column not in names:
            raise no_column(where, self.column, names)
        return is_chat

    def conversation(self, record: Record, where: str, source: DataFile) -> Conversation | None:
        return conversations.of_record(record, where, in_table=self.kind_of(source) in (CSV, TSV))

    def records(self, file: BinaryIO, source: DataFile) -> Generator[str | Conversation | None, None, None]:
        """Yields the text or the conversation of each record or row, or None where that is null."""
        for where, record in self._found(file, source):
            if not isinstance(record, dict):
                raise NoText(f'{where} must hold one record, such as {{"{self.column}": "..."}}.')
            found: str | Conversation | None
            if is_chat := self._is_chat(where, list(record), source):
                conversations.check_depth([record.get(name) for name in self.CHAT_FIELDS], where)
                found = self.conversation(record, where, source)
            else:
                found = _checked_text(record[self.column], where, self.column)
            if found is not None:
                source.decisions.setdefault("holds", "chats" if is_chat else "text")
            yield found

    def _found(self, file: BinaryIO, source: DataFile) -> Iterator[_Found]:
        kind, text = self.kind_of(source), functools.partial(self.text, file, source)
        if kind in (PARQUET, ARROW):
            return self._arrow_rows(file, source)
        if kind in (CSV, TSV):
            return tables.rows(lambda: text(by_line=True), source, self, MAX_RECORD)
        if kind == JSON and source.decide("one_value", lambda: self.guess_is_one_value(next(text(), ""))):
            return _of_one_value(text(), source)
        return _of_lines(text(by_line=True), source)

    def guess_dialect(self, lines: tables.Lines, source: DataFile) -> tables.Dialect | None:
        return tables.guess_dialect(lines, source, self)

    def guess_is_one_value(self, start: str) -> bool:
        """Tells an array of records, or one record over several lines, from JSON Lines. All may end in `.json`."""
        first_line, line_end, _ = start.lstrip().partition("\n")
        if first_line.startswith("[") or not line_end:
            return first_line.startswith("[")
        try:
            _parsed(first_line)
        except (ValueError, RecursionError):
            return True
        return False

    def _arrow_rows(self, file: BinaryIO, source: DataFile) -> Iterator[_Found]:
        arrow = import_extra("pyarrow", f"Reading {source}")
        try:
            number = 0
            for batch in self._arrow_batches(file, source):
                fields = list(batch.schema)
                for row in batch.to_pylist():
                    number += 1
                    where = f"{source}, row {number}"
                    yield where, {field.name: self.arrow_value(row[field.name], field, where) for field in fields}
        except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UsageError(f"{source} is damaged, or no {self.kind_of(source).title()} file: {error}") from error

    def _arrow_batches(self, file: BinaryIO, source: DataFile) -> Iterator["RecordBatch"]:
        def wanted(names: Sequence[str]) -> list[str]:
            is_chat = self._is_chat(source, names, source)
            return [name for name in names if name in self.CHAT_FIELDS] if is_chat else [self.column]

        if self.kind_of(source) == PARQUET:
            parquet = import_extra("pyarrow.parquet", f"Reading {source}")
            table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            return table.iter_batches(64, columns=wanted(table.schema_arrow.names), use_threads=False)
        ipc = import_extra("pyarrow.ipc", f"Reading {source}")
        is_stream = file.read(6) != b"ARROW1"  # `datasets` writes that format, and most others Arrow's file format.
        file.seek(0)
        reader = ipc.open_stream(file) if is_stream else ipc.open_file(file)
        columns = wanted(reader.schema.names)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        return (batch.select(columns) for batch in batches)

    def arrow_value(self, value: Any, field: "Field", where: str) -> object:
        """Returns a value as JSON would have it. Nulls go, since Arrow gives every object the fields that any has."""
        if isinstance(value, str):
            return conversations.parsed(value, f"{where}: {field.name!r}", "a value") if _holds_json(field) else value
        kind = getattr(field.type, "storage_type", field.type)
        if isinstance(value, dict):
            return {key: self.arrow_value(own, kind.field(key), where) for key, own in value.items() if own is not None}
        if isinstance(value, list) and hasattr(kind, "item_field"):
            return {key: self.arrow_value(own, kind.item_field, where) for key, own in value}
        return [self.arrow_value(own, kind.value_field, where) for own in value] if isinstance(value, list) else value


def _holds_json(field: "Field") -> bool:
    # A pyarrow that does not know the type leaves its name in the field's metadata.
    stated = (field.metadata or {}).get(b"ARROW:extension:name", b"")
    return getattr(field.type, "extension_name", None) == _ARROW_JSON or stated == _ARROW_JSON.encode()


def _checked_text(text: object, where: str, column: str) -> str | None:
    if text is None:
        return None
    if not isinstance(text, str):
        conversations.check_depth(text, where)
        raise UsageError(f"{where}: {column!r} must be text, and is {text!r:.60}.")
    if len(text) > MAX_RECORD:
        raise UsageError(f"{where} is longer than the limit of {MAX_RECORD:,} characters.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"{where}: {text[error.start]!r} is half of a character, and not valid text.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parsed(line: str) -> object:
    return json.loads(line.removeprefix("\ufeff").removesuffix("\n"))  # Joined files keep their marks.


def _of_lines(lines: Iterable[str], source: DataFile) -> Iterator[_Found]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        where = f"{source}, line {number}"
        try:
            record = _parsed(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise UsageError(f"{where} is not valid JSON: {cause}. Each line must hold one whole record.") from error
        yield where, record


def _of_one_value(chunks: Iterable[str], source: DataFile) -> Iterator[_Found]:
    held, length = [], 0
    for chunk in chunks:
        held.append(chunk)
        length += len(chunk)
        if max(length, source.size // 4) > MAX_ARRAY:
            raise UsageError(f"{source} is past the limit of {MAX_ARRAY:,} characters for one array. Use JSON Lines.")
    try:
        value = json.loads("".join(held))
    except (ValueError, RecursionError) as error:
        raise Broken(f"{source} is not valid JSON: {error}.") from error
    for number, record in enumerate(value if isinstance(value, list) else [value], 1):
        yield f"{source}, entry {number}", record
