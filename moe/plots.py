"""Pictures of routing, for notebooks. `import moe` does not load this module; use `from moe import plots`."""

import colorsys
import contextlib
import functools
import html
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt
import numpy as np
from jaxtyping import Bool
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator, PercentFormatter

from moe.errors import UsageError, warn
from moe.routing.stats import Stats
from moe.routing.types import Routing

if TYPE_CHECKING:
    from moe.inspection.counts import Inspection

__all__ = ["co_activation", "drops_by_position", "expert_load", "experts_by_set", "routed_text", "router_saturation"]

_POINTS = 32  # On an inspection's line of drops. Its windows may be long and few, so neighbouring positions are pooled.
_ESCAPED_WIDTH = 36  # Of a line of code points, each of which takes six characters.

# The CSS for what became of a token. Borders lie outside its letters, so they hide none in any script.
MARKS = {
    "partly dropped": "border-bottom:2px solid #c00",
    "fully dropped": "border-bottom:5px double #c00",
    "null expert": "border-top:2px solid #06c",
    "chosen by no expert": "border-top:5px double #06c",
}


@functools.cache
def _characters_of(font_file: str) -> frozenset[str]:
    return frozenset(map(chr, font_manager.get_font(font_file).get_charmap()))


def _lacking(text: Text) -> set[str]:
    return set(text.get_text()) - {"\n"} - _characters_of(font_manager.findfont(text.get_fontproperties()))


def _installed_fonts() -> list[font_manager.FontEntry]:
    """Looks for them anew, since Matplotlib's own list lacks any that were installed after its first run."""
    fonts = font_manager.fontManager.ttflist
    for file in set(font_manager.findSystemFonts()) - {font.fname for font in fonts}:
        with contextlib.suppress(OSError, RuntimeError):  # Matplotlib cannot draw with it, as with bitmaps of emoji.
            font_manager.fontManager.addfont(file)
    # A last resort has a box for every character.
    usable = (font for font in fonts if not re.search("last ?resort", font.name, re.I) and Path(font.fname).is_file())
    return sorted(usable, key=lambda font: (font.weight != 400, font.style != "normal", font.name))


def _add_fonts(text: Text, fonts: Sequence[font_manager.FontEntry]) -> set[str]:
    """Gives a text those of the fonts that it needs, and returns its characters that none has."""
    lacking = _lacking(text)
    for font in fonts:
        if lacking and (found := lacking & _characters_of(font.fname)):
            text.set_fontfamily([*text.get_fontfamily(), font.name])
            lacking -= found
    return lacking


@functools.cache
def _warn_once_of(lacking: str) -> None:
    warn(
        f"No installed font has {lacking!r}, so plots show code points. Install one, such as Noto Sans CJK for Chinese."
    )


def make_legible(artist: Artist) -> None:
    """Gives each text of a figure or of axes the installed fonts that it needs, so that no character becomes a box.

    A character that no font has is written as its code point, with a warning.
    """
    tick_labels = {axis: axis.get_ticklabels() for axis in artist.findobj(Axis)}  # This also writes them.
    texts = list(filter(_lacking, artist.findobj(Text)))
    fonts = _installed_fonts() if texts else []
    escaped = set()
    for text in texts:
        if lacking := _add_fonts(text, fonts):
            escaped.add(text)
            _warn_once_of("".join(sorted(lacking)))
            escapes = {ord(character): ascii(character)[1:-1] for character in lacking}
            text.set_text(textwrap.fill(text.get_text().translate(escapes), _ESCAPED_WIDTH, replace_whitespace=False))
    for axis, labels in tick_labels.items():
        if escaped.intersection(labels):  # Or its formatter would write them anew.
            axis.set_ticklabels([label.get_text() for label in labels])


def _by_layer(counts: object) -> np.ndarray:
    table = np.atleast_2d(np.asarray(counts))
    _check_layer(0, len(table))
    return table


def _check_layer(layer: int, layers: int) -> None:
    if not layers:
        raise UsageError("These stats come from a dense model, which routes nothing.")
    if not -layers <= layer < layers:
        raise UsageError(f"layer={layer} is out of range: the model has {layers} MoE layers.")


def _experts_in(stats: "Stats | Inspection", layer: int) -> int:
    by_layer = np.atleast_1d(stats.num_experts)
    _check_layer(layer, len(by_layer))
    return int(by_layer[layer])


def colours_of_layers(layers: int) -> np.ndarray:
    return plt.get_cmap("viridis")(np.linspace(0, 0.85, layers))


def _line_by_layer(ax: Axes, x: Sequence[int], shares: np.ndarray, **style: str) -> None:
    colours = colours_of_layers(len(shares))
    for layer, share in enumerate(shares):
        ax.plot(x, share, color=colours[layer], label=f"layer {layer}", **style)  # type: ignore[arg-type]
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set_ylim(bottom=0)
    if len(shares) > 1:
        ax.legend(frameon=False, ncols=-(-len(shares) // 12), loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")


def _axes(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    ax = ax or plt.subplots(figsize=(7, 3.4), layout="constrained")[1]
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def expert_load(stats: "Stats | Inspection", *, layer: int = 0, ax: Axes | None = None) -> Axes:
    """Plots each expert's kept and dropped assignments, from `Stats` or an `Inspection`. `layer` picks the layer.

    Returns:
      The axes that it drew on.

    Example:
      plots.expert_load(layer(x)[1])
    """
    tables = [_by_layer(counts) for counts in (stats.kept, stats.dropped, stats.requested)]
    experts = np.arange(_experts_in(stats, layer))
    kept, dropped, requested = (table[layer, experts] for table in tables)
    ax = _axes(ax, "expert", "assignments")
    ax.bar(experts, kept, color="tab:blue", label="kept")
    ax.bar(experts, dropped, bottom=kept, color="tab:orange", label="dropped")
    ax.axhline(requested.mean(), color="black", linestyle="--", linewidth=1, label="even share")
    ax.use_sticky_edges = False
    ax.set_ylim(0, 1.05 * max(1, (kept + dropped).max()))
    ax.legend(ncols=3, frameon=False, loc="lower left", bbox_to_anchor=(0, 1))
    return ax


def experts_by_set(row: "Mapping[str, Any] | Inspection", *, layer: int = 0, ax: Axes | None = None) -> Axes:
    """Plots, for each set in `data.val_sets`, each expert's share of the assignments that were kept.

    Args:
      row: A run's summary, a row of its metrics that has an evaluation, or an `Inspection`. An `Inspection`
        has sets of its own, and counts requests.

    Returns:
      The axes that it drew on.

    Example:
      run = moe.train("configs/tiny.yaml", {"data.val_sets": {"readme": "README.md"}, "run_dir": "runs/sets"})
      plots.experts_by_set(run.summary)
    """
    if not isinstance(row, Mapping):
        experts = _experts_in(row, layer)
        sets, counts = row.sets, row.requested_by_set[:, layer, :experts]
    elif sets := row.get("val_sets", []):
        by_set = [own["kept"] for own in row["val_sets"].values()]
        _check_layer(layer, len(by_set[0]))
        counts = np.array([own[layer] for own in by_set])
    else:
        raise UsageError(
            "This row has no val_sets. Train with data.val_sets, and give the summary or an evaluated row."
        )
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    ax = _axes(ax, "expert", "")
    image = ax.imshow(shares, cmap="Blues", vmin=0, aspect="auto")
    ax.set_yticks(range(len(sets)), [name if len(name) <= 40 else f"…{name[-39:]}" for name in sets], parse_math=False)
    ax.grid(False)
    ax.figure.colorbar(image, ax=ax, format=PercentFormatter(1), label="share of the set")
    make_legible(ax)
    return ax


def drops_by_position(stats: "Stats | Inspection", *, whole_tokens: bool = False, ax: Axes | None = None) -> Axes:
    """Plots, for each layer, the share of assignments dropped at each position, or of tokens that kept none.

    Returns:
      The axes that it drew on.

    Example:
      plots.drops_by_position(layer(x)[1])
    """
    part, whole = (
        map(_by_layer, (stats.tokens_dropped_by_position, stats.tokens_by_position))
        if whole_tokens
        else map(_by_layer, (stats.dropped_by_position, stats.requested_by_position))
    )
    ax = _axes(ax, "position in the sequence", "tokens fully dropped" if whole_tokens else "assignments dropped")
    firsts = range(0, part.shape[1], 1 if isinstance(stats, Stats) else -(-part.shape[1] // _POINTS))
    part, whole = (np.add.reduceat(counts, firsts, axis=1) for counts in (part, whole))
    _line_by_layer(ax, firsts, part / np.where(whole > 0, whole, np.nan))
    return ax


def co_activation(found: "Inspection", *, layer: int = 0, ax: Axes | None = None) -> Axes:
    """Plots how often experts are requested together: the share of a row's tokens that also request the column.

    Returns:
      The axes that it drew on.

    Example:
      plots.co_activation(moe.inspect("runs/tiny", "README.md"))
    """
    own = slice(_experts_in(found, layer))
    shares = found.together[layer, own, own] / found.requested[layer, own, None].clip(min=1)
    np.fill_diagonal(shares, 0)
    ax = _axes(ax, "also asked for", "expert")
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    image = ax.imshow(shares, cmap="Blues", vmin=0, vmax=shares.max() or 1, interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, format=PercentFormatter(1), label="share of the expert's tokens")
    return ax


def router_saturation(found: "Inspection", *, ax: Axes | None = None) -> Axes:
    """Plots how early a run's routing settles: the share of the last step's choices that each checkpoint made too.

    Returns:
      The axes that it drew on.

    Example:
      run = moe.train("configs/tiny.yaml", {"checkpoint.keep": None, "run_dir": "runs/all"})
      plots.router_saturation(moe.inspect(run))
    """
    if not found.agreement:
        raise UsageError("This needs a run with several checkpoints. Train with checkpoint.keep=null.")
    ax = _axes(ax, "step", "choices shared with the last step")
    chances = found.requested.sum(1) / found.num_experts / found.seen.sum()
    if (chances == chances[0]).all():
        ax.axhline(chances[0], color="black", linestyle="--", linewidth=1, label="chance")
    else:
        ax.plot([], color="black", linestyle="--", linewidth=1, label="chance, by layer")
        for chance, colour in zip(chances, colours_of_layers(len(chances)), strict=True):
            ax.axhline(chance, color=colour, linestyle="--", linewidth=1)
    _line_by_layer(ax, list(found.agreement), np.transpose(list(found.agreement.values())), marker="o")
    return ax


class _Html(str):
    def _repr_html_(self) -> str:
        return str(self)


def colour_of(expert: int | None) -> str:
    # Steps of the golden ratio keep neighbouring experts' hues far apart, however many there are.
    rgb = (0.9, 0.9, 0.9) if expert is None else colorsys.hls_to_rgb(expert * 0.618 % 1, 0.82 - expert % 2 * 0.1, 0.8)
    return "#" + "".join(f"{round(255 * part):02x}" for part in rgb)


def marks_of(
    kept: Bool[np.ndarray, " slots"], requested: Bool[np.ndarray, " slots"], null: Bool[np.ndarray, " slots"]
) -> list[str]:
    """Returns the keys of `MARKS` that apply to one token."""
    has_lost = (requested & ~kept & ~null).any()
    applies = {
        "partly dropped": has_lost and kept.any(),
        "fully dropped": has_lost and not kept.any(),
        "null expert": null.any(),
        "chosen by no expert": not (kept | requested | null).any(),
    }
    return [mark for mark in MARKS if applies[mark]]


def _span(text: str, expert: int | None, title: str, marks: Sequence[str] = ()) -> str:
    style = ";".join(["color:#000", f"background:{colour_of(expert)}", *(MARKS[mark] for mark in marks)])
    return f'<span style="{style}" title="{html.escape(title)}">{html.escape(text)}</span>'


def routed_text(tokens: Sequence[str], routing: Routing, *, sequence: int = 0) -> str:
    """Shows text in a notebook, with each token in the colour of its highest kept gate and with drops marked.

    Args:
      tokens: The text of each token. A string counts as one token per character.
      sequence: Which sequence of the batch they belong to.

    Returns:
      The HTML as text. The tokens in it are escaped.

    Example:
      plots.routed_text("Fellow citizens,", layer.route(x))
    """
    batch, seq, _ = routing.kept.shape
    if len(tokens) != seq or not -batch <= sequence < batch:
        raise UsageError(
            f"Got {len(tokens)} tokens of sequence {sequence}; the routing has {batch} sequences of {seq}."
        )
    experts, weights, kept = (np.asarray(x)[sequence] for x in (routing.experts, routing.weights, routing.kept))
    requested = np.ones_like(kept) if routing.requested is None else np.asarray(routing.requested)[sequence]
    null = np.zeros_like(kept) if routing.null is None else np.asarray(routing.null)[sequence]
    spans, seen, marked = [], set(), set()
    for text, choices, gates, served, wanted, is_null in zip(
        tokens, experts, weights, kept, requested, null, strict=True
    ):
        best = int(choices[np.where(served, gates, -np.inf).argmax()]) if served.any() else None
        shown = np.flatnonzero(served | wanted)
        title = ", ".join(f"expert {choices[k]}: {gates[k]:.2f}{'' if served[k] else ' (dropped)'}" for k in shown)
        marks = marks_of(served, wanted, is_null)
        spans.append(_span(str(text), best, title, marks))
        marked.update(marks)
        seen |= set() if best is None else {best}
    key = [_span(f" expert {expert} ", expert, "") for expert in sorted(seen)]
    key += [_span(f" {mark} ", None, "", [mark]) for mark in MARKS if mark in marked]
    paragraphs = f"<p>{''.join(spans)}</p><p>{' '.join(key)}</p>"
    return _Html(f'<div style="font-family:monospace;line-height:1.9;white-space:pre-wrap">{paragraphs}</div>')
