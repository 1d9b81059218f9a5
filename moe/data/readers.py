"""Text out of files, a piece at a time, so that none but a JSON array is ever held whole."""

import contextlib
import functools
import json
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, BinaryIO

from moe.data import arrow_values, chat_records, chats_of_version_3, conversations, kinds, tables
from moe.data.conversations import Conversation
from moe.data.kinds import Reading
from moe.data.places import Broken, DataFile
from moe.data.tables import NoText, no_column
from moe.decompression import decompressed
from moe.errors import UsageError, import_extra
from moe.files import stream_text

if TYPE_CHECKING:
    from pyarrow import RecordBatch

MAX_RECORD = 64 << 20  # Characters in one line of JSON, or one cell of a table.
MAX_ARRAY = 1 << 30  # Characters in a JSON array.

_Found = tuple[str, object]  # Where a record is, and the record.


def records(file: BinaryIO, source: DataFile, reading: Reading) -> Generator[str | Conversation | None, None, None]:
    """The text or the conversation of each record or row, or None where that is null."""
    for where, record in _READERS[reading.kind(source.name)](file, source, reading):
        if not isinstance(record, dict):
            raise NoText(f'{where} must hold one record, such as {{"{reading.column}": "..."}}.')
        if _is_chat(where, list(record), reading):
            yield _conversation(record, where, source, reading)
        else:
            yield None if (text := record[reading.column]) is None else _checked(text, where, reading.column)


def _conversation(record: dict[str, object], where: str, source: DataFile, reading: Reading) -> Conversation | None:
    conversations.check_depth([record.get(name) for name in reading.chat_fields], where)
    if not reading.rules.reads_chats_whole:
        return chats_of_version_3.of_record(record, where)
    return chat_records.of_record(record, where, in_table=reading.kind(source.name) in (kinds.CSV, kinds.TSV))


def _is_chat(where: object, names: Sequence[str], reading: Reading) -> bool:
    """Refuses fields that give neither text nor a chat."""
    has_text = reading.column in names and not (reading.finds_chats and reading.column == "messages")
    if not has_text and not chat_records.has_shape(names, reading.chat_shapes):
        raise no_column(where, reading.column, names)
    return not has_text


def _wanted(source: DataFile, names: Sequence[str], reading: Reading) -> list[str]:
    is_chat = _is_chat(source, names, reading)
    return [name for name in names if name in reading.chat_fields] if is_chat else [reading.column]


def text_of(file: BinaryIO, source: DataFile, reading: Reading, *, by_line: bool = False) -> Iterator[str]:
    """From the file's start, also if it has been read before."""
    if file.seekable():
        file.seek(0)
    limit = MAX_RECORD if by_line else None
    return stream_text(
        decompressed(file, source.name, strict=reading.rules.reads_exactly), source.place, line_limit=limit
    )


def _checked(text: object, where: str, column: str) -> str:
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


def _of_records(file: BinaryIO, source: DataFile, reading: Reading) -> Iterator[_Found]:
    for number, line in enumerate(text_of(file, source, reading, by_line=True), 1):
        if not line.strip():
            continue
        where = f"{source}, line {number}"
        try:
            record = _parsed(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise UsageError(f"{where} is not valid JSON: {cause}. Each line must hold one whole record.") from error
        yield where, record


def _of_whole_json(file: BinaryIO, source: DataFile, reading: Reading) -> Iterator[_Found]:
    held, length = [], 0
    for chunk in text_of(file, source, reading):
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


def _of_json(file: BinaryIO, source: DataFile, reading: Reading) -> Iterator[_Found]:
    """The ending is used for an array of records, for one record over several lines, and for JSON Lines."""
    first_line, line_end, _ = next(text_of(file, source, reading), "").lstrip().partition("\n")
    is_whole = first_line.startswith("[")
    if line_end and reading.rules.reads_exactly:
        try:
            _parsed(first_line)
        except (ValueError, RecursionError):
            is_whole = True
    return (_of_whole_json if is_whole else _of_records)(file, source, reading)


def _of_table(file: BinaryIO, source: DataFile, reading: Reading) -> Iterator[_Found]:
    return tables.rows(functools.partial(text_of, file, source, reading, by_line=True), source, reading, MAX_RECORD)


def _of_parquet(file: BinaryIO, source: DataFile, reading: Reading) -> Iterator[_Found]:
    parquet = import_extra("pyarrow.parquet", f"Reading {source}")
    with _arrow_errors(source, "Parquet"):
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        batches = table.iter_batches(64, columns=_wanted(source, table.schema_arrow.names, reading), use_threads=False)
        yield from _numbered(batches, source, reading)


def _of_arrow(file: BinaryIO, source: DataFile, reading: Reading) -> Iterator[_Found]:
    """`datasets` writes Arrow's stream format, and most others its file format."""
    ipc = import_extra("pyarrow.ipc", f"Reading {source}")
    is_file_format = file.read(6) == b"ARROW1"
    file.seek(0)
    with _arrow_errors(source, "Arrow"):
        reader = ipc.open_file(file) if is_file_format else ipc.open_stream(file)
        wanted = _wanted(source, reader.schema.names, reading)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file_format else reader
        yield from _numbered((batch.select(wanted) for batch in batches), source, reading)


def _numbered(batches: Iterable["RecordBatch"], source: DataFile, reading: Reading) -> Iterator[_Found]:
    number = 0
    for batch in batches:
        fields, decodes = list(batch.schema), reading.rules.reads_chats_whole
        for row in batch.to_pylist():
            number += 1
            where = f"{source}, row {number}"
            yield where, {own.name: arrow_values.plain(row[own.name], own, where, decodes=decodes) for own in fields}


@contextlib.contextmanager
def _arrow_errors(source: DataFile, kind: str) -> Iterator[None]:
    arrow = import_extra("pyarrow", f"Reading {source}")
    try:
        yield
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UsageError(f"{source} is damaged, or no {kind} file: {error}") from error


_READERS = {
    kinds.RECORDS: _of_records,
    kinds.JSON: _of_json,
    kinds.CSV: _of_table,
    kinds.TSV: _of_table,
    kinds.PARQUET: _of_parquet,
    kinds.ARROW: _of_arrow,
}
