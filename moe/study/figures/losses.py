"""Plots of the held-out loss: by setting, over training, and against capacity, FLOPs, time or device load."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from moe.config.capacity import final_capacity
from moe.config.schema import Config
from moe.routing.capacity import DROPLESS
from moe.study.figures.canvas import MARKERS, Canvas, error_bars, has_gaps, logged, panels, smoothed, wrapped
from moe.study.results import AT_TRAINING, EVALUATIONS
from moe.study.statistics import differences, estimate


def _mean_factor(config: Config) -> float:
    """Returns the capacity factor at the end of training, averaged over the layers."""
    capacity = final_capacity(config)
    factors = capacity if isinstance(capacity, Sequence) else [capacity]
    return float(np.mean([factor or math.inf for factor in factors]))


def loss_by_capacity(canvas: Canvas) -> Figure:
    """Held-out loss with 95% intervals; small dots are single seeds. A difference from the baseline whose interval
    crosses zero is within seed noise."""
    study = canvas.study
    labels = ("", canvas.loss_label), ("", wrapped(f"difference from {study.baseline}", 40))
    figure, axes = panels(*labels[: 1 + has_gaps(study, canvas.settings)])
    layers = {name: study.configs[name].model.moe for name in canvas.settings}
    factors = {name: _mean_factor(study.configs[name]) for name, moe in layers.items() if moe}
    order = [*sorted(factors, key=factors.__getitem__), *(name for name in layers if name not in factors)]
    is_trend = len(set(factors.values())) == len(factors)
    series = {"evaluated at the training capacity": AT_TRAINING, "evaluated dropless": DROPLESS}
    for index, (label, capacity) in enumerate(series.items()):
        x, colour = np.arange(len(order)) + 0.2 * index - 0.1, ("#0072b2", "#d55e00")[index]
        values, baseline = [study.losses(name, capacity) for name in order], study.losses(study.baseline, capacity)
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
    """Held-out {unit} of each trained model at each evaluation capacity. Its own capacity is in bold."""
    study, names = canvas.study, canvas.with_experts
    if not names or len(study.capacities) < 2:
        return None
    cells = [[estimate(study.losses(name, c)) for c in study.capacities] for name in names]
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
    figure, (left, right) = panels(("step", "training loss, nats"), ("step", canvas.logged_loss_label))
    canvas.lines(left, canvas.settings, lambda run: smoothed(logged(run, "loss")))
    canvas.lines(right, canvas.settings, lambda run: logged(run, canvas.measure.column), marker="o")
    # The first steps' fall would squeeze the rest flat.
    curves = [np.asarray(line.get_ydata()) for line in left.lines]
    late = np.concatenate([y[len(y) // 10 :] for y in curves])
    low, high = np.fmin.reduce(late), np.fmax.reduce(late)
    if high > low:
        left.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))
    return canvas.legend(figure, canvas.settings)


def loss_by_factor(canvas: Canvas) -> Figure | None:
    """Held-out loss above the baseline's, paired by seed, with 95% intervals. A setting whose whole interval
    lies in the grey band is equivalent to it."""
    study = canvas.study
    if not any(has_gaps(study, series.settings.values()) for series in canvas.series):
        return None
    above = wrapped(f"{study.measure.unit} above {study.baseline}", 40)
    figure, axes = panels(("capacity factor in training", above), ("capacity factor in training", ""))
    axes[1].sharey(axes[0])
    dense = [name for name in canvas.others if name not in canvas.with_experts and name != study.baseline]
    factors = sorted({factor for series in canvas.series for factor in series.settings})
    for ax, (capacity, title) in zip(axes, EVALUATIONS.items(), strict=True):
        for index, series in enumerate(canvas.series):
            gaps = [study.gap(name, capacity) for name in series.settings.values()]
            style = {"color": f"C{index}", "linestyle": "--" if series.leaks else "-"}
            error_bars(ax, list(series.settings), gaps, marker="o", label=wrapped(series.label, 28), **style)
        for index, name in enumerate(dense, 1):
            colour, gap = canvas.style(name)["color"], study.gap(name, capacity)
            ax.axhline(gap.mean, color=colour, linestyle=":")
            # It has no factor, so its interval stands past the last.
            place = factors[-1] + 0.05 * index * (factors[-1] - factors[0])
            error_bars(ax, [place], [gap], color=colour, marker="s", linestyle=":", label=wrapped(name, 28))
        ax.axhline(0, color="black", linewidth=0.8, zorder=1)
        ax.axhspan(-study.margin, study.margin, color="#dddddd", zorder=0, label=f"within {study.margin:g}")
        ax.set_xticks(factors)
        ax.set_title(title)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right upper")
    return figure


def _loss_by_cost(canvas: Canvas, column: str, unit: float, xlabel: str, shows_drops: bool = False) -> Figure | None:
    study = canvas.study
    if not any(study.values(name, column) for name in canvas.settings):
        return None
    figure, (ax,) = panels((xlabel, f"{canvas.loss_label}, at the training capacity"))

    def show(names: Sequence[str], label: str, **style: Any) -> None:
        if not (names := [name for name in names if study.values(name, column)]):
            return
        costs = [study.mean(name, column) / unit for name in names]
        losses = [estimate(study.losses(name, AT_TRAINING)) for name in names]
        if shows_drops:
            rates = (study.mean(name, "train_drop_rate") for name in names)
            label += f" ({', '.join(f'{rate:.0%}' for rate in rates)} dropped)"
        error_bars(ax, costs, losses, label=wrapped(label, 28), **style)

    for index, series in enumerate(canvas.series):
        dashes = "--" if series.leaks else "-"
        show(list(series.settings.values()), series.label, color=f"C{index}", marker="o", linestyle=dashes)
    for index, name in enumerate(canvas.others):
        colour, marker = canvas.style(name)["color"], MARKERS[index % len(MARKERS)]
        show([name], study.label(name), color=colour, marker=marker, linestyle="none")
    figure.legend(loc="outside right upper", fontsize="medium" if len(ax.containers) < 14 else "x-small")
    return figure


def loss_by_flops(canvas: Canvas) -> Figure | None:
    """Final held-out loss, with 95% intervals, against the model FLOPs of the whole training. A dropped assignment
    costs none. A line joins settings that differ only in their capacity factor."""
    return _loss_by_cost(canvas, "flops", 1e12, "TFLOPs of training")


def loss_by_time(canvas: Canvas) -> Figure | None:
    """The same losses against time, which is tokens over the run's median speed. That leaves out compiling,
    evaluating and saving."""
    return _loss_by_cost(canvas, "seconds", 1, "seconds of training")


def loss_by_busiest_device(canvas: Canvas) -> Figure | None:
    """The same losses against the rows of the busiest device in training, over the mean device's. Every layer waits
    for that device. A drop moves a setting to the left only where it evens the devices out."""
    return _loss_by_cost(canvas, "device_imbalance", 1, "rows of the busiest device, over the mean", shows_drops=True)
