"""Loss, multipliers and gaps against size, and the losses of tuning."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from moe.study import tuning
from moe.study.figures.canvas import MARKERS, MAX_SETTINGS, error_bars, has_gaps, panels, wrapped
from moe.study.ladder import Ladder, Tuned
from moe.study.scaling import COSTS, Scaling, interval
from moe.study.statistics import estimate

_WIDEST = 4  # A multiplier's axis shows intervals up to this factor beyond the points.
_ROOM = 1.3  # An axis of cost goes at least this factor past the sizes.


def _styles(ladder: Ladder) -> dict[str, dict[str, Any]]:
    """Returns a colour and marker for the baseline, and for each setting that has a run to show."""
    shown = [name for name in ladder.settings if any(run.setting == name for run in ladder.finished())][:MAX_SETTINGS]
    styles = {name: {"color": f"C{i % 10}", "marker": MARKERS[(i + i // 10) % 10]} for i, name in enumerate(shown)}
    styles.pop(ladder.baseline, None)
    return {ladder.baseline: {"color": "black", "marker": "o"}} | styles


def _label(ladder: Ladder, name: str) -> str:
    leaks = any(study.leak(name) for study in ladder.studies.values())
    return wrapped(f"{name} †" if leaks else name, 28)


def _shifted(costs: Sequence[float], index: int, count: int) -> np.ndarray:
    """Returns the costs shifted a little, so that the intervals at one size do not hide each other."""
    return np.array(costs) * 1.03 ** (index - (count - 1) / 2)


def _costs(ladder: Ladder, *settings: str) -> dict[str | None, float]:
    """Returns the cost of each size, rising. It is that of the first of `settings` that has run there."""
    costs = {}
    for size, study in ladder.studies.items():
        if found := [own for name in settings if (own := study.values(name, ladder.cost))]:
            costs[size] = estimate(found[0]).mean
    return dict(sorted(costs.items(), key=lambda pair: pair[1]))


def _mark_sizes(ax: Axes, costs: dict[str | None, float]) -> None:
    """Labels the axis of cost with the sizes. It fixes the axis's limits, so the points must be drawn first."""
    ax.set_xscale("log")
    ax.set_xticks(list(costs.values()), [f"{wrapped(str(size), 14)}\n{cost:.2g}" for size, cost in costs.items()])
    ax.minorticks_off()
    # Without room, the small shifts between the points of a single size would fill the axis.
    low, high = ax.get_xlim()
    ax.set_xlim(min(low, min(costs.values()) / _ROOM), max(high, max(costs.values()) * _ROOM))


def scaling_law(ladder: Ladder) -> Figure | None:
    """Left: held-out loss against what each run spent, with 95% intervals. Right: each
    setting's compute multiplier at each size. Above 1, the baseline needs more for the same loss."""
    if not (marks := _costs(ladder, ladder.baseline, *ladder.settings)):
        return None
    scaling, styles = Scaling(ladder, ladder.main), _styles(ladder)
    where = f", {ladder.evaluations[ladder.main].lower()}" * (len(ladder.evaluations) > 1)
    labels = [(f"{scaling.unit} of training", f"held-out {ladder.measure.unit}{where}")]
    if any(not scaling.why_not(name) for name in list(styles)[1:]):
        labels.append((f"size, and the baseline's {scaling.unit}", "compute multiplier"))
    figure, (left, *right) = panels(*labels)
    for name, style in styles.items():
        sizes = [size for size, study in ladder.studies.items() if study.values(name, ladder.cost)]
        losses = [estimate(ladder.studies[size].losses(name, ladder.main)) for size in sizes]
        costs = [scaling.cost(name, size) for size in sizes]
        if sizes:
            error_bars(left, costs, losses, label=_label(ladder, name), linestyle="none", **style)
    _mark_sizes(left, marks)
    if not scaling.obstacle:
        baseline = scaling.comparisons[ladder.baseline].baseline
        span = np.geomspace(*left.get_xlim())
        left.plot(span, baseline.law().loss(span), color="black", linewidth=1, label="the baseline's law")
        without = baseline.at(slice(-1)).law().loss(span)
        left.plot(span, without, color="grey", linewidth=1, linestyle="--", label="without the largest size")
    for ax in right:
        _multipliers(ax, scaling, styles)
    figure.legend(*left.get_legend_handles_labels(), loc="outside right upper")
    return figure


def _multipliers(ax: Axes, scaling: Scaling, styles: dict[str, dict[str, Any]]) -> None:
    names = [name for name in list(styles)[1:] if not scaling.why_not(name)]
    found = [1.0]
    for index, name in enumerate(names):
        own = scaling.comparisons[name]
        value, low, high = np.clip([interval(each) for each in own.log_multipliers], 1e-9, 1e9).T
        costs = _shifted(own.baseline.cost[own.own.has_run], index, len(names))
        ax.errorbar(costs, value, [value - low, high - value], markersize=5, capsize=3, **styles[name])
        found += value.tolist()
    ax.axhline(1, color="black", linewidth=0.8, zorder=1)
    ax.set_yscale("log")
    bottom, top = ax.get_ylim()
    bottom, top = ax.set_ylim(max(bottom, min(found) / _WIDEST), min(top, max(found) * _WIDEST))
    ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if top > 8 * bottom else (1, 1.5, 2, 3, 5, 7)))
    ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    ax.yaxis.set_minor_formatter(NullFormatter())
    _mark_sizes(ax, _costs(scaling.ladder, scaling.ladder.baseline))


def gap_by_size(ladder: Ladder) -> Figure | None:
    """Held-out loss above that of the baseline of the same size, paired by seed, with 95% intervals. A setting whose
    whole interval lies in the grey band is equivalent to it."""
    costs = _costs(ladder, ladder.baseline)
    styles = [
        (name, style)
        for name, style in _styles(ladder).items()
        if any(has_gaps(ladder.studies[size], [name]) for size in costs)
    ]
    if not styles:
        return None
    xlabel = f"size, and the baseline's {COSTS[ladder.cost]}"
    ylabel = wrapped(f"{ladder.measure.unit} above {ladder.baseline}", 40)
    figure, axes = panels((xlabel, ylabel), *[(xlabel, "")] * (len(ladder.evaluations) - 1))
    for ax in axes[1:]:
        ax.sharey(axes[0])
    margin = next(iter(ladder.studies.values())).margin
    for ax, (capacity, title) in zip(axes, ladder.evaluations.items(), strict=True):
        for index, (name, style) in enumerate(styles):
            gaps = {size: gap for size in costs if (gap := ladder.studies[size].gap(name, capacity)).seeds}
            places = _shifted([costs[size] for size in gaps], index, len(styles))
            error_bars(ax, places.tolist(), list(gaps.values()), label=_label(ladder, name), **style)
        ax.axhline(0, color="black", linewidth=0.8, zorder=1)
        ax.axhspan(-margin, margin, color="#dddddd", zorder=0)
        ax.set_title(title * (len(axes) > 1))
        _mark_sizes(ax, costs)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right upper")
    return figure


def _profile(tuned: Tuned, key: str) -> tuple[list[float], list[float]]:
    """Returns the lowest loss at each value of one key, above the lowest of all."""
    trials = zip(tuning.points(tuned.search.grid), tuned.losses, strict=True)
    known = [(point[key], loss) for point, loss in trials if loss is not None and math.isfinite(loss)]
    values = sorted({value for value, _ in known})
    lowest = [min(loss for own, loss in known if own == value) for value in values]
    return values, [loss - min(lowest) for loss in lowest]


def tuning_losses(ladder: Ladder) -> Figure | None:
    """Held-out loss of the tuning runs, above the best of their own search. Each point is one run, at the best values
    of any other tuned key. A diverged run has none."""
    tunings = [tuned for tuned in ladder.tunings if any(tuned.losses)][:MAX_SETTINGS]
    keys = list(dict.fromkeys(key for tuned in tunings for key in tuned.search.grid))
    if not keys:
        return None
    figure, axes = panels(*((key, f"{ladder.measure.unit} above the best") for key in keys))
    names, sizes = list(dict.fromkeys(tuned.setting for tuned in tunings)), list(ladder.studies)
    handles = {}
    for ax, key in zip(axes, keys, strict=True):
        searched = [tuned for tuned in tunings if key in tuned.search.grid]
        for tuned in searched:
            label = wrapped(", ".join(filter(None, (tuned.setting, tuned.size))), 28)
            colour, marker = f"C{sizes.index(tuned.size) % 10}", MARKERS[names.index(tuned.setting) % 10]
            (handles[label],) = ax.plot(*_profile(tuned, key), color=colour, marker=marker)
        values = sorted({value for tuned in searched for value in tuned.search.grid[key]})
        ax.set_xscale("log" if values[0] > 0 else "linear")
        ax.set_xticks(values, [f"{value:g}" for value in values])
        ax.minorticks_off()
    figure.legend(handles.values(), handles, loc="outside right upper")
    return figure
