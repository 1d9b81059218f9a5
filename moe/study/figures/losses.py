"""The held-out loss of each setting, and its course."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from moe.config.capacity import final_capacity
from moe.config.schema import Config
from moe.routing.capacity import DROPLESS
from moe.study.figures.canvas import BITS, Canvas, error_bars, has_gaps, logged, panels, smoothed, wrapped
from moe.study.results import AT_TRAINING, loss_at
from moe.study.statistics import differences, estimate


def _mean_factor(config: Config) -> float:
    """Over the layers, at the end of training."""
    capacity = final_capacity(config)
    factors = capacity if isinstance(capacity, Sequence) else [capacity]
    return float(np.mean([factor or math.inf for factor in factors]))


def loss_by_capacity(canvas: Canvas) -> Figure:
    """Held-out loss with 95% intervals; small dots are single seeds. A difference from the baseline whose interval
    crosses zero is within seed noise."""
    study = canvas.study
    labels = ("", BITS), ("", wrapped(f"difference from {study.baseline}", 40))
    figure, axes = panels(*labels[: 1 + has_gaps(study, canvas.settings)])
    layers = {name: study.configs[name].model.moe for name in canvas.settings}
    factors = {name: _mean_factor(study.configs[name]) for name, moe in layers.items() if moe}
    order = [*sorted(factors, key=factors.__getitem__), *(name for name in layers if name not in factors)]
    is_trend = len(set(factors.values())) == len(factors)
    series = {"evaluated at the training capacity": AT_TRAINING, "evaluated dropless": loss_at(DROPLESS)}
    for index, (label, column) in enumerate(series.items()):
        x, colour = np.arange(len(order)) + 0.2 * index - 0.1, ("#0072b2", "#d55e00")[index]
        values, baseline = [study.values(name, column) for name in order], study.values(study.baseline, column)
        gaps = [differences(own, baseline) for own in values]
        for ax, samples in zip(axes, (values, gaps), strict=False):
            estimates = [estimate(sample) for sample in samples]
            error_bars(ax, x.tolist(), estimates, color=colour, marker="os"[index], linestyle="none", label=label)
            means = [e.mean for e in estimates]
            if is_trend:
                ax.plot(x[: len(factors)], means[: len(factors)], color=colour, linewidth=1, alpha=0.6)
            for place, sample in zip(x, samples, strict=True):
                ax.plot([place] * len(sample), list(sample.values()), ".", color="black", markersize=2, zorder=3)
    for ax in axes[1:]:
        ax.axhline(0, color="black", linewidth=0.8, zorder=1)
    for ax in axes:
        names = [wrapped(study.label(name), 30) for name in order]
        ax.set_xticks(range(len(order)), names, rotation=35, ha="right", rotation_mode="anchor")
        ax.tick_params("x", labelsize="medium" if len(order) < 10 else "x-small")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure


def capacity_matrix(canvas: Canvas) -> Figure | None:
    """Held-out bits per byte of each trained model at each evaluation capacity. Its own capacity is in bold."""
    study, names = canvas.study, canvas.with_experts
    if not names or len(study.capacities) < 2:
        return None
    cells = [[estimate(study.values(name, loss_at(c))) for c in study.capacities] for name in names]
    table = np.array([[e.mean if e.seeds == max(e.seeds for e in row) else np.nan for e in row] for row in cells])
    figure, (ax,) = panels(("capacity factor in evaluation", "trained as"))
    figure.set_figheight(1.2 + 0.45 * len(names))
    # By rank, or one starved corner would leave all other cells the same shade.
    ranks = np.searchsorted(np.sort(table.round(3), axis=None), table.round(3)) / table.size
    ax.imshow(np.where(np.isnan(table), np.nan, ranks), cmap="Oranges", vmin=0, vmax=1.7, aspect="auto")
    for (row, column), value in np.ndenumerate(table):
        weight = "bold" if study.finished(names[row])[0].capacity == study.capacities[column] else "normal"
        ax.text(column, row, "" if np.isnan(value) else f"{value:.3f}", ha="center", va="center", weight=weight)
    ax.set_xticks(range(table.shape[1]), study.capacities)
    ax.set_yticks(range(len(names)), [wrapped(study.label(name), 40) for name in names])
    ax.grid(False)
    return figure


def learning_curves(canvas: Canvas) -> Figure:
    """The training loss, averaged over neighbouring steps, and the held-out loss at eval_capacity_factor."""
    figure, (left, right) = panels(("step", "training loss, nats"), ("step", canvas.logged_bits))
    canvas.lines(left, canvas.settings, lambda run: smoothed(*logged(run, "loss")))
    canvas.lines(right, canvas.settings, lambda run: logged(run, "val_bits_per_byte"), marker="o")
    # The first steps' fall would squeeze the rest flat.
    curves = [np.asarray(line.get_ydata()) for line in left.lines]
    late = np.concatenate([y[len(y) // 10 :] for y in curves])
    low, high = np.fmin.reduce(late), np.fmax.reduce(late)
    if high > low:
        left.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))
    return canvas.legend(figure, canvas.settings)
