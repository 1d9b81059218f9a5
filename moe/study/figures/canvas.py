"""What the plots share. A setting has one colour in all of them, and a line is the mean over its seeds."""

import json
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from matplotlib.typing import ColorType

from moe.config.capacity import capacities
from moe.config.keys import flatten
from moe.study.results import Run, Study
from moe.study.statistics import Estimate

MAX_SETTINGS = 20
MARKERS = "sD^vPX*h<>"

Points = tuple[Float[np.ndarray, " points"], Float[np.ndarray, " points"]]
Curve = Callable[[Run], Points]


class Series(NamedTuple):
    """Settings that differ in nothing but their capacity factor."""

    label: str  # What sets it apart from the others, such as drop=paced.
    settings: dict[float, str]  # By rising factor.
    leaks: bool


def series_of(study: Study, settings: Sequence[str]) -> list[Series]:
    """Returns the series with two factors or more, each of which holds in all layers and to the end."""
    found: dict[str, dict[float, str]] = {}
    for name in settings:
        config = study.configs[name]
        factor, *later = capacities(config, study.branch_at or 0)
        if isinstance(factor, float) and not later:
            keys = flatten(config) | {"model.moe.capacity_factor": None, "train.capacity_schedule": None}
            if config.train.flops:  # The steps then follow from the factor.
                keys["train.steps"] = None
            found.setdefault(json.dumps(keys, default=str), {}).setdefault(factor, name)
    lines = [(json.loads(keys), dict(sorted(names.items()))) for keys, names in found.items() if len(names) > 1]

    def series(own: dict[str, object], names: dict[float, str]) -> Series:
        apart = {key: value for key, value in own.items() if any(other[key] != value for other, _ in lines)}
        words = (f"{key.rpartition('.')[2]}={_text(value)}" for key, value in apart.items())
        leaks = any(map(study.leak, names.values()))
        label = ", ".join(words) or "with a capacity"
        return Series(f"{label} †" if leaks else label, names, leaks)

    return [series(*line) for line in lines]


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def wrapped(text: str, width: int) -> str:
    text = textwrap.fill(text, width, max_lines=3, placeholder="…")
    return f"\N{ZERO WIDTH SPACE}{text}" if text.startswith("_") else text  # Or a legend would leave it out.


def panels(*labels: tuple[str, str]) -> tuple[Figure, Sequence[Axes]]:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    axes = figure.subplots(1, len(labels), squeeze=False)[0]
    for ax, (xlabel, ylabel) in zip(axes, labels, strict=True):
        ax.set(xlabel=xlabel, ylabel=ylabel)
    return figure, list(axes)


def error_bars(
    ax: Axes, x: Sequence[float], y: Sequence[Estimate], *, color: ColorType, marker: str, **style: Any
) -> None:
    """Draws means with their intervals. One seed bounds nothing, so its point is hollow and its bar has no end."""
    is_bounded = np.array([value.seeds > 1 for value in y], bool)
    means, margins = [value.mean for value in y], np.where(is_bounded, [value.margin for value in y], np.nan)
    ax.errorbar(x, means, margins, color=color, marker=marker, markersize=5, capsize=3, **style)
    if lone := [(place, value.mean) for place, value in zip(x, y, strict=True) if value.seeds == 1]:
        places, heights = zip(*lone, strict=True)
        ax.plot(
            places,
            heights,
            marker=marker,
            markersize=6,
            color=color,
            markerfacecolor="white",
            linestyle="none",
            zorder=4,
        )
        ax.vlines(places, 0, 1, transform=ax.get_xaxis_transform(), color=color, linestyle=":", linewidth=1, alpha=0.6)
        ax.figure.supxlabel("A hollow point has one seed, so its interval has no end.", fontsize="small")


def has_gaps(study: Study, settings: Iterable[str]) -> bool:
    """Returns whether any of these settings has finished a seed that the baseline has too."""
    return any(study.gap(name, study.main).seeds for name in settings if name != study.baseline)


def logged(run: Run, name: str) -> Points:
    """Returns the steps that logged a metric, and its values. One that was not finite is NaN."""
    rows = [row for row in run.history if name in row]
    return np.array([row["step"] for row in rows]), np.array([row[name] for row in rows], float)


def smoothed(curve: Points, points: int = 40) -> Points:
    steps, values = curve
    if len(steps) <= points:
        return curve
    parts = np.array_split(np.arange(len(steps)), points)
    return np.array([steps[part].mean() for part in parts]), np.array([values[part].mean() for part in parts])


def mean_of(curves: Sequence[Points]) -> Points:
    """Returns the mean curve, as far as all reach. Seeds may log at other steps, and a callback may stop one early."""
    x = np.unique(np.concatenate([own for own, _ in curves]))
    x = x[(x >= max(own[0] for own, _ in curves)) & (x <= min(own[-1] for own, _ in curves))]
    return x, np.mean([np.interp(x, *curve) for curve in curves], axis=0)


def whole_numbers(ax: Axes, most: int = 6) -> None:
    ax.xaxis.set_major_locator(MaxNLocator(most, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


class Canvas:
    """The settings that a study's plots show, and their styles. A series has one hue, darker at tighter capacity.

    Attributes:
      begun: The settings that have logged anything.
      settings: Those of them that have a finished run.
    """

    def __init__(self, study: Study) -> None:
        self.study = study
        self.measure = study.measure
        self.begun = study.begun[:MAX_SETTINGS]
        self.settings = [name for name in self.begun if name in study.settings]
        self.with_experts = [name for name in study.with_experts if name in self.settings]
        self.runs = [run for run in study.runs if run.setting in self.begun and run.history]
        self.series = series_of(study, self.settings)
        in_series = {name for series in self.series for name in series.settings.values()}
        self.others = [name for name in self.begun if name not in in_series]
        layers = [config.model.moe for config in study.configs.values() if config.model.moe]
        is_dropless = all(moe.eval_capacity_factor is None for moe in layers)
        self.loss_label = f"held-out {study.measure.unit}"
        self.logged_loss_label = self.loss_label + ", evaluated dropless" * (is_dropless and study.has_capacity)
        self.final_loss_label = self.loss_label + f", {study.evaluations[study.main].lower()}" * study.has_capacity

    def style(self, name: str) -> dict[str, Any]:
        for index, series in enumerate(self.series):
            if name in (names := list(series.settings.values())):
                paleness = 0.7 * names.index(name) / len(names)
                return {"color": paleness + (1 - paleness) * np.array(to_rgb(f"C{index}"))}
        index = len(self.series) + self.others.index(name)
        return {"color": f"C{index % 10}", "linestyle": "-" if index < 10 else "--"}

    def lines(self, ax: Axes, names: Sequence[str], curve: Curve, **style: Any) -> None:
        """Draws each setting's mean over its finished runs."""
        for name in names:
            if curves := [own for own in map(curve, self.study.finished(name)) if len(own[0])]:
                ax.plot(*mean_of(curves), markersize=4, **self.style(name), **style)
        whole_numbers(ax)

    def line_of_run(self, ax: Axes, run: Run, points: Points) -> None:
        """Draws one run. If it has not finished, it is dotted, and ends in a cross if it diverged, or else a ring."""
        style = self.style(run.setting)
        style |= {"linewidth": 1} if run.finished else {"linestyle": ":", "linewidth": 2}
        ax.plot(*points, **style)
        x, y = (values[np.isfinite(points[1])][-1:] for values in points)
        if not run.finished or len(points[0]) == 1:
            marker = "." if run.finished else "x" if run.result["status"] == "diverged" else "o"
            ax.plot(x, y, marker, color=style["color"], markerfacecolor="white")

    def legend(self, figure: Figure, names: Sequence[str]) -> Figure:
        labels = [wrapped(self.study.label(name), 28) for name in names]
        size = "medium" if sum(label.count("\n") + 1 for label in labels) < 16 else "x-small"
        handles = [Line2D([], [], **self.style(name)) for name in names]
        figure.legend(handles, labels, loc="outside right upper", fontsize=size)
        return figure
