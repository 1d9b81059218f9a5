"""Plots of the held-out loss: by setting, over training, and against capacity, FLOPs, time or device load."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from moe.config.capacity import final_capacity
from moe.config.schema import Config
from moe.study.figures.canvas import MARKERS, Canvas, Curve, error_bars, has_gaps, logged, panels, smoothed, wrapped
from moe.study.statistics import estimate


def _mean_factor(config: Config) -> float:
    """Returns the capacity factor at the end of training, averaged over the layers."""
    capacity = final_capacity(config)
    factors = capacity if isinstance(capacity, Sequence) else [capacity]
    return float(np.mean([factor or math.inf for factor in factors]))


def loss_by_capacity(canvas: Canvas) -> Figure | None:
    """Held-out loss with 95% intervals; small dots are single seeds. A difference from the baseline whose interval
    crosses zero is within seed noise."""
    study = canvas.study
    if len(canvas.settings) < 2:
        return None
    labels = ("", canvas.loss_label), ("", wrapped(f"difference from {study.baseline}", 40))
    figure, axes = panels(*labels[: 1 + has_gaps(study, canvas.settings)])
    layers = {name: study.configs[name].model.moe for name in canvas.settings}
    factors = {name: _mean_factor(study.configs[name]) for name, moe in layers.items() if moe}
    order = [*sorted(factors, key=factors.__getitem__), *(name for name in layers if name not in factors)]
    is_trend = len(set(factors.values())) == len(factors)
    for index, (capacity, title) in enumerate(study.evaluations.items()):
        x = np.arange(len(order)) + 0.2 * index - 0.1 * (len(study.evaluations) - 1)
        colour = ("#0072b2", "#d55e00", "#009e73")[index]
        for ax, sample_of in zip(axes, (study.losses, study.gaps), strict=False):
            samples = [sample_of(name, capacity) for name in order]
            estimates = [estimate(sample) for sample in samples]
            error_bars(ax, x.tolist(), estimates, color=colour, marker="osD"[index], linestyle="none", label=title)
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
        ax.set_xlim(-0.5, len(order) - 0.5)
    if study.has_capacity:
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def capacity_matrix(canvas: Canvas) -> Figure | None:
    """Held-out {unit} of each trained model at each evaluation capacity. Its own capacity is in bold."""
    study = canvas.study
    names = [name for name in canvas.with_experts if any(study.losses(name, own) for own in study.capacities)]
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


def learning_curves(canvas: Canvas) -> Figure | None:
    """The training loss, averaged over neighbouring steps, and the held-out loss. A solid line is a mean over the
    finished seeds. A run that is not finished is dotted, and ends in a cross if it diverged. One that blew up may lie
    above the plot."""
    if not canvas.runs:
        return None
    curves: dict[str, Curve] = {"training loss, nats": lambda run: smoothed(logged(run, "loss"))}
    if any(canvas.measure.column in row for run in canvas.runs for row in run.history):
        curves[canvas.logged_loss_label] = lambda run: logged(run, canvas.measure.column)
    figure, axes = panels(*(("step", label) for label in curves))
    for ax, curve, marker in zip(axes, curves.values(), ("", "o"), strict=False):
        canvas.lines(ax, canvas.settings, curve, marker=marker)
        for run in canvas.runs:
            if not run.finished:
                canvas.line_of_run(ax, run, curve(run))
    # The first steps' fall, or a run that blew up, would squeeze the rest flat. The plots of health show those.
    sound = [run for run in canvas.runs if not run.problems]
    for ax, curve in zip(axes, curves.values(), strict=True):
        high = np.fmax.reduce(np.concatenate([[np.nan], *(y[len(y) // 10 :] for _, y in map(curve, sound))]))
        every = [y for _, y in map(curve, canvas.runs) if len(y)]
        high = max([high, *(y[-1] for y in every if y[-1] < 2 * high)])  # A run that recovered stays in view.
        low = np.fmin.reduce(np.concatenate([[np.nan], *every]))
        if high > low:
            ax.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))
    return canvas.legend(figure, canvas.begun)


def loss_by_factor(canvas: Canvas) -> Figure | None:
    """Held-out loss above the baseline's, paired by seed, with 95% intervals. A setting whose whole interval
    lies in the grey band is equivalent to it."""
    study = canvas.study
    if not any(has_gaps(study, series.settings.values()) for series in canvas.series):
        return None
    above = wrapped(f"{study.measure.unit} above {study.baseline}", 40)
    xlabel = "capacity factor in training"
    figure, axes = panels((xlabel, above), *[(xlabel, "")] * (len(study.evaluations) - 1))
    for ax in axes[1:]:
        ax.sharey(axes[0])
    dense = [name for name in canvas.settings if name not in canvas.with_experts and name != study.baseline]
    factors = sorted({factor for series in canvas.series for factor in series.settings})
    for ax, (capacity, title) in zip(axes, study.evaluations.items(), strict=True):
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
    if len({f"{study.mean(name, column):.4g}" for name in canvas.settings if study.values(name, column)}) < 2:
        return None
    figure, (ax,) = panels((xlabel, canvas.final_loss_label))

    def show(names: Sequence[str], label: str, **style: Any) -> None:
        if not (names := [name for name in names if study.values(name, column)]):
            return
        costs = [study.mean(name, column) / unit for name in names]
        losses = [estimate(study.losses(name, study.main)) for name in names]
        if shows_drops and study.has_capacity:
            rates = (study.mean(name, "train_drop_rate") for name in names)
            label += f" ({', '.join(f'{rate:.0%}' for rate in rates)} dropped)"
        error_bars(ax, costs, losses, label=wrapped(label, 28), **style)

    for index, series in enumerate(canvas.series):
        dashes = "--" if series.leaks else "-"
        show(list(series.settings.values()), series.label, color=f"C{index}", marker="o", linestyle=dashes)
    for index, name in enumerate(canvas.others):
        colour, marker = canvas.style(name)["color"], MARKERS[(index + index // 10) % len(MARKERS)]
        show([name], study.label(name), color=colour, marker=marker, linestyle="none")
    figure.legend(loc="outside right upper", fontsize="medium" if len(ax.containers) < 14 else "x-small")
    return figure


def loss_by_flops(canvas: Canvas) -> Figure | None:
    """Final held-out loss, with 95% intervals, against the model FLOPs of the whole training."""
    return _loss_by_cost(canvas, "flops", 1e12, "TFLOPs of training")


def loss_by_time(canvas: Canvas) -> Figure | None:
    """Final held-out loss against time, which is tokens over the run's median speed. That leaves out compiling,
    evaluating and saving."""
    return _loss_by_cost(canvas, "seconds", 1, "seconds of training")


def loss_by_busiest_device(canvas: Canvas) -> Figure | None:
    """Final held-out loss against the rows of the busiest device in training, over the mean device's. Every layer
    waits for that device."""
    if not canvas.study.spans_devices:
        return None
    return _loss_by_cost(canvas, "device_imbalance", 1, "rows of the busiest device, over the mean", shows_drops=True)
