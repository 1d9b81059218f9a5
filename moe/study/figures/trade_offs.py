"""The final loss against what it cost: capacity, FLOPs, time or the busiest device."""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from moe.study.figures.canvas import BITS, MARKERS, Canvas, error_bars, has_gaps, panels, wrapped
from moe.study.results import AT_TRAINING, MEASURES
from moe.study.statistics import estimate


def loss_by_factor(canvas: Canvas) -> Figure | None:
    """Held-out loss above the baseline's, paired by seed, with 95% intervals. A setting whose whole interval
    lies in the grey band is equivalent to it."""
    study = canvas.study
    if not any(has_gaps(study, series.settings.values()) for series in canvas.series):
        return None
    above = wrapped(f"bits per byte above {study.baseline}", 40)
    figure, axes = panels(("capacity factor in training", above), ("capacity factor in training", ""))
    axes[1].sharey(axes[0])
    dense = [name for name in canvas.others if name not in canvas.with_experts and name != study.baseline]
    factors = sorted({factor for series in canvas.series for factor in series.settings})
    for ax, (column, title) in zip(axes, MEASURES.items(), strict=True):
        for index, series in enumerate(canvas.series):
            gaps = [study.gap(name, column) for name in series.settings.values()]
            style = {"color": f"C{index}", "linestyle": "--" if series.leaks else "-"}
            error_bars(ax, list(series.settings), gaps, marker="o", label=wrapped(series.label, 28), **style)
        for index, name in enumerate(dense, 1):
            colour, gap = canvas.style(name)["color"], study.gap(name, column)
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
    figure, (ax,) = panels((xlabel, f"{BITS}, at the training capacity"))

    def show(names: Sequence[str], label: str, **style: Any) -> None:
        if not (names := [name for name in names if study.values(name, column)]):
            return
        costs = [estimate(study.values(name, column)).mean / unit for name in names]
        losses = [estimate(study.values(name, AT_TRAINING)) for name in names]
        if shows_drops:
            rates = (estimate(study.values(name, "train_drop_rate")).mean for name in names)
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
