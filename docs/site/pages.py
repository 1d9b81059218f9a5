"""A Sphinx extension that adds what the site needs to plain Markdown pages, so that they need no directives."""

import contextlib
import io
import re

from docutils import nodes
from sphinx import addnodes

from moe import cli


def contents(readme):
    """Returns the site's navigation: a section for each table under "Manual" in the README, with its rows' pages."""
    trees = []
    for section in readme.split("\n## Manual\n")[1].split("\n### ")[1:]:
        caption = section.splitlines()[0]
        entries = [f"{title} <{path}>" for title, path in re.findall(r"(?m)^\| \[(.+?)\]\((.+?)\)", section)]
        trees.append("\n".join(["```{toctree}", ":hidden:", f":caption: {caption}", *entries, "```"]))
    return "\n\n".join(trees)


def help_of(command):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        cli.main([command, "--help"])
    return output.getvalue().split("\nconfig keys,")[0]  # Those have a page of their own.


def complete(app, name, source):
    if name == "README":
        source[0] += f"\n{contents(source[0])}"
    elif name == "docs/commands":
        source[0] += "".join(f"\n## `moe {word}`\n\n```text\n{help_of(word)}```\n" for word in cli._COMMANDS)
    elif "/results/" in name:  # Its study links to it, and the navigation does not.
        title = "" if source[0].startswith("#") else "# Results\n\n"
        source[0] = f"---\norphan: true\n---\n{title}{source[0]}"


def link_names(app, page):
    """Links each `moe.name` in a page's text to the reference, if it is there."""
    for code in list(page.findall(nodes.literal)):
        if isinstance(code.parent, nodes.paragraph) and re.fullmatch(r"moe(\.\w+)+", code.astext()):
            link = addnodes.pending_xref("", code.deepcopy(), refdomain="py", reftype="obj", reftarget=code.astext())
            code.replace_self(link)


def setup(app):
    app.connect("source-read", complete)
    app.connect("doctree-read", link_names)
