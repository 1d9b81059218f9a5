"""CSV and TSV files: where the header is, how the cells are set apart, and whether quotes are text."""

import contextlib
import csv
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple, TypedDict

from moe.data.conversations import has_shape
from moe.data.data_file import DataFile
from moe.errors import UsageError, note, suggest

if TYPE_CHECKING:
    from moe.data.readers import Reader

MAX_ABOVE_HEADER = 100  # Lines that are not blank.
_OF_A_QUOTED_CELL = re.compile(r'"?[^"]*(?:""[^"]*)*"?')  # All of one, or one of its lines.

Lines = Callable[[], Iterator[str]]  # From the start of the file, at each call.


class NoText(UsageError):
    """A file is sound, and has no such column or field."""


def no_column(where: object, column: str, found: Iterable[str]) -> NoText:
    names = [name[:40] for name in itertools.islice(found, 50)]
    return NoText(f"{where} has no {column!r}. Set data.column. {suggest(column, names)}")


class Dialect(TypedDict):
    header_line: int
    delimiter: str
    names: list[str]
    has_spaces: bool  # After each delimiter.
    quotes_are_text: bool


def delimiters_of(source: DataFile) -> str:
    """Returns the delimiters that spreadsheets write, the likeliest first."""
    return "\t,;" if source.ending.startswith(".tsv") else ",;\t"


def filled(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yields the lines that hold any text, each after its number."""
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip(' ,;"\t\n'))


def names_in(line: str, delimiter: str, reader: "Reader", *, has_spaces: bool) -> list[str]:
    """Returns the cells of a header. Case is ignored, unless one is exactly the column."""
    names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=has_spaces))]
    if reader.column in names:
        return names
    known = {name.casefold(): name for name in (*reader.CHAT_FIELDS, reader.column)}
    return [known.get(name.casefold(), name) for name in names]


class _Header(NamedTuple):
    number: int
    line: str
    delimiter: str
    names: list[str]
    has_spaces: bool
    is_first: bool = True  # Of the lines that are not blank.

    @classmethod
    def of(cls, number: int, line: str, delimiter: str, reader: "Reader") -> "_Header":
        later = [cell for cell in next(csv.reader([line], delimiter=delimiter))[1:] if cell]
        has_spaces = bool(later) and all(cell.startswith(" ") for cell in later)
        return cls(number, line, delimiter, names_in(line, delimiter, reader, has_spaces=has_spaces), has_spaces)

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))

    @property
    def is_comment(self) -> bool:
        return self.names[0].startswith("#") and self.names[0] != "#"


def check_names(names: list[str], source: DataFile, column: str) -> None:
    if names.count(column) > 1:
        raise UsageError(f"{source} has two columns called {column!r}. Rename one.")


def _find_header(lines: Iterable[str], source: DataFile, reader: "Reader") -> _Header | None:
    """Returns the row that names the column, or None for a blank file."""
    delimiters = delimiters_of(source)
    seen: list[_Header] = []
    found = None
    for number, line in itertools.islice(filled(lines), 1 + MAX_ABOVE_HEADER):
        if stated := re.match(r'"?sep=(.)', line):  # Excel's.
            delimiters = stated[1] + delimiters
        readings = [_Header.of(number, line, delimiter, reader) for delimiter in delimiters]
        naming = next((header for header in readings if reader.column in header.names), None)
        widest = max(readings, key=lambda header: header.width)
        # A comment or a title may mention the column too. Then the row after it names that among others.
        gives_way = found and naming and (found.is_comment or found.width < naming.width)
        if found and not widest.is_comment and not gives_way:
            break
        found = naming or found
        if found and found.width > 1 and not found.is_comment:
            break
        seen.append(widest)
    if found is None and seen:
        likeliest = max(seen, key=lambda header: (not header.is_comment, header.width))
        raise no_column(source, reader.column, likeliest.names)
    if found:
        check_names(found.names, source, reader.column)
    return found and found._replace(is_first=not seen or seen[0].number >= found.number)


def _header_of_text_or_chats(lines: Lines, source: DataFile, reader: "Reader") -> _Header | None:
    """Returns the header, and is not misled by a chat's cell that happens to spell the column."""

    def of_chats() -> Iterator[_Header]:
        for column, *_ in reader.chat_shapes:
            with contextlib.suppress(NoText):
                own = _find_header(lines(), source, dataclasses.replace(reader, column=column))
                if own and has_shape(own.names, reader.chat_shapes):
                    yield own

    try:
        found = _find_header(lines(), source, reader)
    except NoText:
        if header := next(of_chats(), None):
            return header
        raise
    if found is None or found.is_first:
        return found
    return next((own for own in of_chats() if own.number < found.number and own.width >= found.width), found)


def _quotes_are_text(lines: Iterable[str], header: _Header) -> bool:
    """Tells a plain TSV from that of a spreadsheet, which quotes the cells that need it and doubles their quotes."""
    if header.delimiter != "\t" or '"' in header.line:
        return False
    width, quotes = len(header.names), 0
    is_stray = is_doubled = spans_lines = is_needless = has_bare_comma = False
    for line in lines:
        cells = line.removesuffix("\n").split("\t")
        if line.strip() and (len(cells) < width or any(map(str.strip, cells[width:]))):
            return False
        for cell in (cell.lstrip(" ") if header.has_spaces else cell for cell in cells):
            if not (count := cell.count('"')):
                has_bare_comma |= "," in cell
                continue
            quotes += count
            is_stray |= not _OF_A_QUOTED_CELL.fullmatch(cell)
            is_doubled |= '""' in cell
            spans_lines |= count % 2 == 1
            is_needless |= "," not in cell
    if is_stray or quotes % 2:
        return True
    if is_doubled:
        return False
    return width > 1 if spans_lines else is_needless or has_bare_comma


def guess_dialect(lines: Lines, source: DataFile, reader: "Reader") -> Dialect | None:
    """Returns None for a blank file."""
    if (header := _header_of_text_or_chats(lines, source, reader)) is None:
        return None
    if not header.is_first:
        note(f"{source}: the header is line {header.number}, and the lines above it are left out.")
    return Dialect(
        header_line=header.number,
        delimiter=header.delimiter,
        names=header.names,
        has_spaces=header.has_spaces,
        quotes_are_text=_quotes_are_text(itertools.islice(lines(), header.number, None), header),
    )


@contextlib.contextmanager
def _cells_up_to(limit: int) -> Iterator[None]:
    """Sets the limit on a cell's length for a while, since it holds for the whole process."""
    before = csv.field_size_limit(limit)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def rows(lines: Lines, source: DataFile, reader: "Reader", limit: int) -> Iterator[tuple[str, dict[str, str | None]]]:
    """Yields where each row is, and its cells by their names. An empty cell is None."""
    where = str(source)
    with _cells_up_to(limit):
        try:
            if (dialect := source.decide("table", lambda: reader.guess_dialect(lines, source))) is None:
                return
            names, above = dialect["names"], dialect["header_line"]
            parser = csv.reader(
                itertools.islice(lines(), above, None),
                delimiter=dialect["delimiter"],
                quoting=csv.QUOTE_NONE if dialect["quotes_are_text"] else csv.QUOTE_MINIMAL,
                skipinitialspace=dialect["has_spaces"],
                strict=True,
            )
            where = f"{source}, line {above + 1}"
            width = None  # That of the first row, which may have more empty cells at its end than the header.
            for row in parser:
                if any(map(str.strip, row)):
                    width = width or max(len(row), len(names))
                    if len(row) not in (len(names), width) or any(map(str.strip, row[len(names) :])):
                        raise csv.Error(f"it has {len(row)} cells, and the header {len(names)}")
                    yield where, {name: cell or None for name, cell in zip(names, row, strict=False)}
                where = f"{source}, line {above + parser.line_num + 1}"
        except csv.Error as error:
            advice = "Put text that holds a delimiter or a quote within quotes, and double its own."
            raise UsageError(f"{where} is no row of this table: {error}. {advice}") from error
