"""A report as a list of blocks, written out as Markdown or HTML, and tables as CSV or LaTeX. Text is only ever text."""

import base64
import collections
import csv
import html
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

NONE = "\N{EN DASH}"  # In a cell without a figure.
SECTION = 2  # The level of the headings that a table of contents lists.


class Heading(NamedTuple):
    text: str
    level: int = SECTION
    folded: bool = False  # In HTML, the section opens on a click.


class Contents:
    """Stands for a list of links to the sections."""


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: bool = True  # Aligns all columns but the first to the right.
    name: str | None = None  # That of its LaTeX file, if a paper could use it.

    def without_empty_columns(self) -> "Table":
        kept = [i for i in range(len(self.header)) if any(row[i] not in ("", NONE) for row in self.rows)]
        header, *rows = ([row[i] for i in kept] for row in (self.header, *self.rows))
        return self._replace(header=header, rows=rows)


class Picture(NamedTuple):
    name: str
    caption: str
    as_file: Callable[[str], bytes]  # Takes png, pdf or svg.


Block = Heading | Contents | Table | Picture | str

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff; max-width: 64rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.7rem; line-height: 1.25 }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ddd }
nav { background: #f4f5f7; padding: 0.6rem 1rem; border-radius: 0.4rem }
nav ul { display: flex; flex-wrap: wrap; gap: 0.3rem 1.5rem; list-style: none; margin: 0.3rem 0 0; padding: 0 }
a { color: #0b57a4 }
summary { cursor: pointer; margin-top: 1.2rem; border-bottom: 1px solid #ddd }
summary > * { display: inline; border: 0 }
details > div { scroll-margin-top: 4rem }
table { display: block; overflow-x: auto; border-collapse: collapse; margin: 1rem 0; font-size: 0.9rem;
  font-variant-numeric: tabular-nums;  /* A shadow shows that there is more to the right. */
  background: linear-gradient(#fff, #fff) right / 2rem 100% no-repeat local,
    linear-gradient(to left, #0003, #0000) right / 1rem 100% no-repeat scroll }
th, td { padding: 0.3rem 0.7rem; border-bottom: 1px solid #ddd; text-align: left; vertical-align: top }
th { vertical-align: bottom }
td:first-child { min-width: 7rem }
.numeric :is(th, td):not(:first-child) { text-align: right }
.numeric td:not(:first-child) { white-space: nowrap }
figure { margin: 1.5rem 0 }
figure > div { overflow-x: auto }
img { width: 100%; min-width: 40rem }
figcaption { color: #555; font-size: 0.9rem }
"""
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[*"},  # Or the line break before would take them.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    '"': r"\texttt{\char34}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "†": r"\dag{}",
    NONE: r"\textendash{}",
}


def _anchors(blocks: Sequence[Block]) -> dict[int, str]:
    """Returns the anchor of the heading at each index. They are those that GitHub gives."""
    anchors, seen = {}, collections.Counter[str]()
    for index, block in enumerate(blocks):
        if isinstance(block, Heading):
            slug = re.sub(r"[^\w-]", "", "-".join(block.text.lower().split()))
            anchors[index] = f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1
    return anchors


def _sections(blocks: Sequence[Block]) -> list[tuple[str, str]]:
    """Returns the title and the anchor of each section."""
    headings = ((blocks[index], anchor) for index, anchor in _anchors(blocks).items())
    return [(own.text, anchor) for own, anchor in headings if isinstance(own, Heading) and own.level == SECTION]


def _plain(text: str) -> str:
    """Escapes text for Markdown. An underscore inside a word, as in most keys, needs no escape."""
    text = html.escape(" ".join(text.split()), quote=False)
    text = re.sub(r"[\\`*\[\]|#$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return re.sub(r"^(\d+(?=[.)](?: |$))|(?=[-+](?: |$)|---))", r"\1\\", text)  # Or it could begin a list.


def to_markdown(blocks: Sequence[Block]) -> str:
    def render(block: Block) -> str:
        match block:
            case Heading(text, level):
                return f"{'#' * level} {_plain(text)}"
            case Contents():
                return "\n".join(f"- [{_plain(text)}](#{anchor})" for text, anchor in _sections(blocks))
            case Picture(name, caption):
                return f"![{name.replace('_', ' ')}]({name}.png)\n\n{_plain(caption)}"
            case Table(header, rows, numeric):
                first, *rest = (f"| {' | '.join(map(_plain, row))} |" for row in (header, *rows))
                return "\n".join([first, "|---|" + ("--:|" if numeric else "---|") * (len(header) - 1), *rest])
        return _plain(block)

    return "\n\n".join(map(render, blocks)) + "\n"


def _html_table(table: Table) -> str:
    # A dotted key may break after its dots, or a few of them would fill the page's width.
    header = "".join(f"<th>{re.sub(r'(?<=[a-z][.])(?=[a-z])', '<wbr>', html.escape(c))}</th>" for c in table.header)
    rows = ("".join(f"<td>{html.escape(cell)}</td>" for cell in row) for row in table.rows)
    lines = "".join(f"<tr>{line}</tr>\n" for line in (header, *rows))
    return f'<table class="{"numeric" if table.numeric else "text"}">\n{lines}</table>'


def to_html(title: str, blocks: Sequence[Block]) -> str:
    """Returns one page, which loads nothing and runs nothing."""
    anchors, parts, is_folded = _anchors(blocks), [], False
    for index, block in enumerate(blocks):
        match block:
            case Heading(text, level, folded):
                if level <= SECTION:
                    parts += ["</div></details>"] * is_folded
                    is_folded = folded
                text, anchor = html.escape(text), anchors[index]
                # A browser unfolds a section when a link leads to something inside it.
                opening = f'<details><summary><h{level}>{text}</h{level}></summary><div id="{anchor}">'
                parts.append(opening if folded else f'<h{level} id="{anchor}">{text}</h{level}>')
            case Contents():
                links = (f'<li><a href="#{anchor}">{html.escape(text)}</a></li>' for text, anchor in _sections(blocks))
                parts.append(f"<nav><strong>Contents</strong><ul>{''.join(links)}</ul></nav>")
            case Picture(name, caption, as_file):
                source = f"data:image/png;base64,{base64.b64encode(as_file('png')).decode()}"
                image = f'<img src="{source}" alt="{name.replace("_", " ")}">'
                parts.append(f"<figure><div>{image}</div><figcaption>{html.escape(caption)}</figcaption></figure>")
            case Table():
                parts.append(_html_table(block))
            case _:
                parts.append(f"<p>{html.escape(block)}</p>")
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    head += f"<title>{html.escape(title)}</title><style>{_STYLE}</style>"
    return "\n".join(["<!doctype html>", f'<html lang="en">{head}', *parts, "</div></details>" * is_folded, "</html>"])


def _latex_cell(text: str) -> str:
    text = "".join(_LATEX.get(character, character) for character in " ".join(text.split()) if character.isprintable())
    text = re.sub(r"(?<![^ (])-(?=\d)", "$-$", text)
    return re.sub(r"(?<=[-,])(?=[-,])", "{}", text)  # Two in a row would become a dash or a quotation mark.


def to_latex(table: Table) -> str:
    """Returns a `tabular` for the package booktabs."""
    columns = "l" + ("r" if table.numeric else "l") * (len(table.header) - 1)
    header, *rows = (" & ".join(map(_latex_cell, row)) + r" \\" for row in (table.header, *table.rows))
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", ""])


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
