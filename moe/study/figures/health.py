"""What shows a run going wrong: its loss, and the sizes of its gradients, updates, activations and logits."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from moe.plots import colours_of_layers
from moe.study.figures.canvas import Canvas, Curve, Points, logged, whole_numbers, wrapped
from moe.study.results import Run

BY_BLOCK = {
    "grad_norm": "gradient norm",
    "update_norm": "update norm",
    "activation_rms": "activation RMS",
    "max_attention_logit": "attention logit",
    "max_router_logit": "router logit",
}
_LOSS = "training loss"
_COLUMNS = 3
_WIDEST_LINEAR = 100  # Values that reach this many times their lower quartile get a logarithmic axis.


def lists(run: Run, group: str, name: str) -> tuple[Float[np.ndarray, " rows"], Float[np.ndarray, "rows blocks"]]:
    """Returns the steps that logged a figure under `blocks` or `layers`, and its values. A missing entry is NaN."""
    rows = [row for row in run.history if row.get(group, {}).get(name)]
    values = np.array([row[group][name] for row in rows] or np.zeros((0, 1)), float)
    return np.array([row["step"] for row in rows]), values


def _extreme(pick: np.ufunc, group: str, name: str, run: Run) -> Points:
    steps, values = lists(run, group, name)
    return steps, pick.reduce(values, axis=1)


_OF_A_RUN: dict[str, Curve] = {
    _LOSS: lambda run: logged(run, "loss"),
    "gradient norm": lambda run: logged(run, "grad_norm"),
    **{
        f"largest {words}": functools.partial(_extreme, np.fmax, "blocks", name)
        for name, words in BY_BLOCK.items()
        if name != "grad_norm"
    },
    "lowest router entropy": functools.partial(_extreme, np.fmin, "layers", "entropy"),
    "busiest expert's excess load": functools.partial(_extreme, np.fmax, "layers", "max_violation"),
    "learning rate": lambda run: logged(run, "learning_rate"),
}


def _scale(ax: Axes) -> None:
    """Keeps a run that blew up from squeezing the others flat."""
    values = np.concatenate([np.asarray(line.get_ydata(), float) for line in ax.lines])
    values = values[np.isfinite(values)]
    usual = np.quantile(np.abs(values), 0.25)
    if not 0 < _WIDEST_LINEAR * usual < values.max():
        return
    if values.min() > 0:
        ax.set_yscale("log")
    else:  # A logit may be negative, and a skipped step has no update.
        ax.set_yscale("symlog", linthresh=10 ** math.ceil(math.log10(usual)))
        ax.locator_params("y", numticks=6)
    ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}"))
    ax.yaxis.set_minor_formatter(NullFormatter())


def _lone(values: Float[np.ndarray, " rows"]) -> list[bool]:
    """Marks the finite values that have no finite neighbour, which a line alone would not show."""
    is_finite = np.pad(np.isfinite(values), 1)
    return (is_finite[1:-1] & ~is_finite[:-2] & ~is_finite[2:]).tolist()


def _grid(titles: Sequence[str], draw: Callable[[Axes, str], None]) -> Figure:
    """Returns a figure with a panel over the steps for each title."""
    rows, columns = math.ceil(len(titles) / _COLUMNS), min(len(titles), _COLUMNS)
    figure = Figure(figsize=(10, 0.4 + 2.2 * rows), layout="constrained")
    for index, title in enumerate(titles):
        ax = figure.add_subplot(rows, columns, index + 1, sharex=figure.axes[0] if index else None)
        draw(ax, title)
        ax.set_title(title, fontsize="medium")
        ax.set_xlabel("step" * (index >= len(titles) - columns))
        _scale(ax)
        whole_numbers(ax, most=4)
    return figure


def health_by_run(canvas: Canvas) -> Figure | None:
    """Every logged step of every run. “Largest” and “lowest” are over the blocks. An excess load of 1 is twice an even
    share. A triangle is the top of a spike. A run that is not finished is dotted, and
    ends in a cross if it diverged."""
    curves = {title: [curve(run) for run in canvas.runs] for title, curve in _OF_A_RUN.items()}
    if not (titles := [title for title, own in curves.items() if any(np.isfinite(y).any() for _, y in own)]):
        return None

    def draw(ax: Axes, title: str) -> None:
        for run, points in zip(canvas.runs, curves[title], strict=True):
            canvas.line_of_run(ax, run, points)
            if title == _LOSS and (spikes := run.summary.get("spikes")):
                steps, losses = ([spike[name] for spike in spikes] for name in ("step", "loss"))
                ax.plot(steps, losses, "^", color=canvas.style(run.setting)["color"], markersize=5)

    return canvas.legend(_grid(titles, draw), canvas.begun)


def health_by_block(canvas: Canvas) -> Figure | None:
    """A line for each block of one run: the first that diverged or had a problem, if any did. For another, report on
    that run alone."""
    runs = [run for run in canvas.runs if any("blocks" in row for row in run.history)]
    if not runs:
        return None
    run = max(runs, key=lambda run: (run.result["status"] == "diverged", bool(run.problems)))
    found = {words: lists(run, "blocks", name) for name, words in BY_BLOCK.items()}
    if not (found := {words: own for words, own in found.items() if np.isfinite(own[1]).any()}):
        return None
    colours = colours_of_layers(max(values.shape[1] for _, values in found.values()))

    def draw(ax: Axes, title: str) -> None:
        steps, values = found[title]
        for block, colour in zip(values.T, colours, strict=False):
            ax.plot(steps, block, color=colour, linewidth=1, marker=".", markevery=_lone(block))

    figure = _grid(list(found), draw)
    figure.suptitle(wrapped(f"{run.setting}, seed {run.seed}", 80))
    scale = ScalarMappable(BoundaryNorm(np.arange(len(colours) + 1) - 0.5, len(colours)), ListedColormap(colours))
    bar = figure.colorbar(scale, ax=figure.axes, label="block", ticks=MaxNLocator(integer=True, min_n_ticks=1))
    bar.minorticks_off()
    return figure
