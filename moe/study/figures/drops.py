"""Where the drops fall, and the experts' load."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from moe import plots
from moe.study.figures.canvas import Canvas, Curve, Points, logged, panels, smoothed, wrapped
from moe.study.results import Run


def _share(dropped: Iterable[Sequence[int]], requested: Iterable[Sequence[int]]) -> Points:
    """Returns the share dropped in each row of counts. A position that only padding fills has none."""
    shares = [sum(part) / (sum(whole) or np.nan) for part, whole in zip(dropped, requested, strict=True)]
    return np.arange(len(shares)), np.array(shares)


def _by_layer(run: Run) -> Points:
    return _share(run.held_out["dropped"], run.held_out["requested"])


def _by_position(run: Run) -> Points:
    return _share(
        np.transpose(run.held_out["dropped_by_position"]), np.transpose(run.held_out["requested_by_position"])
    )


def _by_rank(name: str, run: Run) -> Points:
    """Returns a count by expert, busiest first and over an even share. Each rank is a mean over the layers with it."""
    layers = [
        np.array(counts)[np.argsort(-np.array(requested))] / max(np.mean(requested), 1e-9)
        for counts, requested in zip(run.held_out[name], run.held_out["requested"], strict=True)
    ]
    loads = np.nanmean(list(itertools.zip_longest(*layers, fillvalue=np.nan)), axis=1)
    return np.arange(len(loads)) + 1, loads


def _counted(canvas: Canvas) -> list[str]:
    """Returns the settings whose held-out routing was counted by expert, as a sweep does."""
    finished = canvas.study.finished
    return [name for name in canvas.with_experts if all("requested" in run.held_out for run in finished(name))]


def _drops(canvas: Canvas, names: Sequence[str], xlabel: str, curve: Curve, **style: Any) -> Figure | None:
    if not names or not canvas.study.has_capacity:
        return None
    figure, (ax,) = panels((xlabel, "assignments dropped"))
    figure.set_figheight(3.4)
    canvas.lines(ax, names, curve, **style)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    top = max(0.01, ax.get_ylim()[1])
    ax.set_ylim(-0.03 * top, top)
    return canvas.legend(figure, names)


def drops_over_training(canvas: Canvas) -> Figure | None:
    """Drops in the training batches."""
    return _drops(canvas, canvas.with_experts, "step", lambda run: smoothed(logged(run, "drop_rate")))


def drops_by_layer(canvas: Canvas) -> Figure | None:
    """Drops by layer, on held-out {data} at the training capacity."""
    return _drops(canvas, _counted(canvas), "MoE layer", _by_layer, marker="o")


def drops_by_position(canvas: Canvas) -> Figure | None:
    """Drops by position, on held-out {data} at the training capacity."""
    return _drops(canvas, _counted(canvas), "position in the sequence", _by_position)


def expert_load(canvas: Canvas) -> Figure | None:
    """The experts' assignments on held-out {data}, routed as in training. Experts are ranked by requests within each
    layer and seed, then averaged."""
    if not (settings := _counted(canvas)):
        return None
    names = ("requested", "kept") if canvas.study.has_capacity else ("requested",)
    figure, axes = panels(*(("expert, busiest first", f"{name}, over an even share") for name in names))
    for ax, name in zip(axes, names, strict=True):
        canvas.lines(ax, settings, functools.partial(_by_rank, name), marker="o")
        ax.set_ylim(0, 1.05 * axes[0].dataLim.y1)
    return canvas.legend(figure, settings)


def experts_by_set(canvas: Canvas) -> Figure | None:
    """Which experts serve which held-out set, in the last MoE layer of one run: the baseline's first, if it has
    experts. Each cell is an expert's share of the set's assignments."""
    names = sorted(canvas.with_experts, key=lambda name: name != canvas.study.baseline)
    runs = [run for name in names for run in canvas.study.finished(name) if run.summary.get("val_sets")]
    if not runs:
        return None
    figure = Figure(figsize=(10, 1.6 + 0.4 * len(runs[0].summary["val_sets"])), layout="constrained")
    ax = plots.experts_by_set(runs[0].summary, layer=-1, ax=figure.subplots())
    ax.set_title(wrapped(f"{runs[0].setting}, seed {runs[0].seed}", 80))
    return figure
