"""Pictures of routing, for notebooks. `import moe` does not load this module; use `from moe import plots`."""

import colorsys
import html
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from moe.errors import UsageError
from moe.routing.stats import Stats
from moe.routing.types import Routing

__all__ = ["drops_by_position", "expert_load", "experts_by_set", "routed_text"]


def _by_layer(counts: object) -> np.ndarray:
    table = np.atleast_2d(np.asarray(counts))
    if not table.size:
        raise UsageError("These stats come from a dense model, which routes nothing.")
    return table


def _axes(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    ax = ax or plt.subplots(figsize=(7, 3.4), layout="constrained")[1]
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def expert_load(stats: Stats, *, layer: int = 0, ax: Axes | None = None) -> Axes:
    """A bar per expert: the assignments it kept, and on top those it dropped. `layer` picks among a model's.

    Returns:
      The axes that it drew on.

    Example:
      plots.expert_load(layer(x)[1])
    """
    kept, dropped, requested = map(_by_layer, (stats.kept, stats.dropped, stats.requested))
    if not -len(kept) <= layer < len(kept):
        raise UsageError(f"layer={layer} is out of range: these stats cover {len(kept)} MoE layers.")
    ax, experts = _axes(ax, "expert", "assignments"), np.arange(kept.shape[1])
    ax.bar(experts, kept[layer], color="tab:blue", label="kept")
    ax.bar(experts, dropped[layer], bottom=kept[layer], color="tab:orange", label="dropped")
    ax.axhline(requested[layer].mean(), color="black", linestyle="--", linewidth=1, label="even share")
    ax.use_sticky_edges = False
    ax.set_ylim(0, 1.05 * max(1, (kept + dropped)[layer].max()))
    ax.legend(ncols=3, frameon=False, loc="lower left", bbox_to_anchor=(0, 1))
    return ax


def experts_by_set(row: Mapping[str, Any], *, layer: int = 0, ax: Axes | None = None) -> Axes:
    """A row for each of `data.val_sets`, with each expert's share of the assignments that it kept for that set.

    Args:
      row: A run's summary, or a row of its metrics that has an evaluation.

    Returns:
      The axes that it drew on.

    Example:
      run = moe.train("configs/tiny.yaml", {"data.val_sets": {"readme": "README.md"}, "run_dir": "runs/sets"})
      plots.experts_by_set(run.summary)
    """
    if not (sets := row.get("val_sets")):
        raise UsageError(
            "This row has no val_sets. Train with data.val_sets, and give the summary or an evaluated row."
        )
    kept = np.array([_by_layer(own["kept"]) for own in sets.values()])
    if not -kept.shape[1] <= layer < kept.shape[1]:
        raise UsageError(f"layer={layer} is out of range: the model has {kept.shape[1]} MoE layers.")
    shares = kept[:, layer] / kept[:, layer].sum(1, keepdims=True).clip(min=1)
    ax = _axes(ax, "expert", "")
    image = ax.imshow(shares, cmap="Blues", vmin=0, aspect="auto")
    ax.set_yticks(range(len(sets)), list(sets), parse_math=False)
    ax.grid(False)
    ax.figure.colorbar(image, ax=ax, format=PercentFormatter(1), label="share of the set")
    return ax


def drops_by_position(stats: Stats, *, whole_tokens: bool = False, ax: Axes | None = None) -> Axes:
    """A line per layer: the share of assignments dropped at each position, or of tokens that kept none.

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
    colours = plt.get_cmap("viridis")(np.linspace(0, 0.85, len(part)))
    for layer, share in enumerate(part / np.where(whole > 0, whole, np.nan)):
        ax.plot(share, color=colours[layer], label=f"layer {layer}")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set_ylim(bottom=0)
    if len(part) > 1:
        ax.legend(frameon=False, ncols=-(-len(part) // 10), loc="upper left", bbox_to_anchor=(1, 1))
    return ax


class _Html(str):
    def _repr_html_(self) -> str:
        return str(self)


def _span(text: str, expert: int | None, title: str, decoration: str = "none") -> str:
    # Steps of the golden ratio keep neighbouring experts' hues far apart, however many there are.
    rgb = (0.9, 0.9, 0.9) if expert is None else colorsys.hls_to_rgb(expert * 0.618 % 1, 0.82 - expert % 2 * 0.1, 0.8)
    colour = "".join(f"{round(255 * part):02x}" for part in rgb)
    style = f"color:#000;background:#{colour};text-decoration:{decoration}"
    return f'<span style="{style}" title="{html.escape(title)}">{html.escape(text)}</span>'


def routed_text(tokens: Sequence[str], routing: Routing, *, sequence: int = 0) -> str:
    """HTML, which a notebook displays: each token in the colour of its highest kept gate, with drops marked.

    Args:
      tokens: The text of each token. A string counts as one token per character.
      sequence: Which sequence of the batch they belong to.

    Returns:
      The HTML as text. The tokens in it are escaped.

    Example:
      plots.routed_text("Fellow citizens,", layer.route(x))
    """
    batch, seq, slots = routing.kept.shape
    if len(tokens) != seq or not -batch <= sequence < batch:
        raise UsageError(
            f"Got {len(tokens)} tokens of sequence {sequence}; the routing has {batch} sequences of {seq}."
        )
    experts, weights, kept = (np.asarray(x)[sequence] for x in (routing.experts, routing.weights, routing.kept))
    null = np.zeros_like(kept) if routing.null is None else np.asarray(routing.null)[sequence]
    # Under expert choice, a slot that no expert took is no drop.
    every_expert_has_a_slot = slots > 1 and bool((experts == np.arange(slots)).all()) and routing.preference is None
    partly, fully = "underline 2px #c00", "line-through 2px #c00"
    spans, seen = [], set()
    for text, choices, gates, served, is_null in zip(tokens, experts, weights, kept, null, strict=True):
        best = int(choices[np.where(served, gates, -np.inf).argmax()]) if served.any() else None
        shown = [k for k in range(slots) if served[k] or not (every_expert_has_a_slot or is_null[k])]
        title = ", ".join(f"expert {choices[k]}: {gates[k]:.2f}{'' if served[k] else ' (dropped)'}" for k in shown)
        is_lost = best is None and not is_null.all()
        spans.append(_span(str(text), best, title, fully if is_lost else "none" if served[shown].all() else partly))
        seen |= set() if best is None else {best}
    key = [_span(f" expert {expert} ", expert, "") for expert in sorted(seen)]
    key += [_span(" partly dropped ", None, "", partly), _span(" fully dropped ", None, "", fully)]
    paragraphs = f"<p>{''.join(spans)}</p><p>{' '.join(key)}</p>"
    return _Html(f'<div style="font-family:monospace;line-height:1.7;white-space:pre-wrap">{paragraphs}</div>')
