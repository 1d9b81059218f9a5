"""A report as a list of blocks, written out as Markdown or HTML, and tables as CSV. Text is only ever text."""

import base64
import csv
import html
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from markdown_it import MarkdownIt

NONE = "\N{EN DASH}"  # In a cell without a figure.


class Heading(NamedTuple):
    text: str
    level: int = 2


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: bool = True  # Aligns all columns but the first to the right.


class Picture(NamedTuple):
    name: str
    caption: str
    png: bytes


Block = Heading | Table | Picture | str

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff; max-width: 64rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: break-word }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ddd }
table { display: block; overflow-x: auto; border-collapse: collapse; margin: 1rem 0; font-size: 0.9rem;
  font-variant-numeric: tabular-nums }
th, td { padding: 0.3rem 0.7rem; border-bottom: 1px solid #ddd; text-align: left; vertical-align: bottom }
td[style] { white-space: nowrap }
img { max-width: 100%; margin-top: 1rem }
p:has(img) + p { color: #555; font-size: 0.9rem }
"""


def _plain(text: str) -> str:
    """Escapes text for Markdown. An underscore inside a word, as in most keys, needs no escape."""
    text = html.escape(" ".join(text.split()), quote=False)
    text = re.sub(r"[\\`*\[\]|#$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return re.sub(r"^(\d+(?=[.)](?: |$))|(?=[-+](?: |$)|---))", r"\1\\", text)  # Or it could begin a list.


def to_markdown(blocks: Sequence[Block], *, embeds_pictures: bool = False) -> str:
    def render(block: Block) -> str:
        match block:
            case Heading(text, level):
                return f"{'#' * level} {_plain(text)}"
            case Picture(name, caption, png):
                place = f"data:image/png;base64,{base64.b64encode(png).decode()}" if embeds_pictures else f"{name}.png"
                return f"![{name.replace('_', ' ')}]({place})\n\n{_plain(caption)}"
            case Table(header, rows, numeric):
                first, *rest = (f"| {' | '.join(map(_plain, row))} |" for row in (header, *rows))
                return "\n".join([first, "|---|" + ("--:|" if numeric else "---|") * (len(header) - 1), *rest])
        return _plain(block)

    return "\n\n".join(map(render, blocks)) + "\n"


def to_html(title: str, blocks: Sequence[Block]) -> str:
    """Returns one page, which loads nothing and runs nothing."""
    body = MarkdownIt("commonmark", {"html": False}).enable("table").render(to_markdown(blocks, embeds_pictures=True))
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    head += f"<title>{html.escape(title)}</title><style>{_STYLE}</style>"
    return f'<!doctype html>\n<html lang="en">{head}\n{body}</html>\n'


def _csv_cell(value: object) -> object:
    """Quotes text that starts like a formula, which a spreadsheet would run."""
    if isinstance(value, str) and (value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))):
        return f"'{value}"
    return value


def _csv_line(values: Iterable[object]) -> str:
    text = io.StringIO()  # `csv` quotes a carriage return only where its own lines end in one.
    csv.writer(text).writerow(map(_csv_cell, values))
    return text.getvalue().removesuffix("\r\n") + "\n"


def to_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """Returns the text of a CSV file. All rows must have the same keys."""
    return "".join(map(_csv_line, [rows[0], *(row.values() for row in rows)]))
