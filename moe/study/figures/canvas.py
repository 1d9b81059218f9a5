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
from matplotlib.ticker import MaxNLocator
from matplotlib.typing import ColorType

from moe.config.capacity import capacities
from moe.config.keys import flatten
from moe.study.results import AT_TRAINING, Run, Study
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
    return textwrap.fill(text, width, max_lines=3, placeholder="…")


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
    return any(study.gap(name, AT_TRAINING).seeds for name in settings if name != study.baseline)


def logged(run: Run, name: str) -> Points:
    """Returns the steps and values of a metric. One that was not finite is NaN, so all seeds have the same steps."""
    train = run.config.train
    every = (train.eval_every or train.steps) if name.startswith("val_") else 1
    rows = [row for row in run.history if row["step"] % every == 0 or row["step"] == train.steps]
    return np.array([row["step"] for row in rows]), np.array([row.get(name) for row in rows], float)


def smoothed(curve: Points, points: int = 40) -> Points:
    steps, values = curve
    parts = np.array_split(np.arange(len(steps)), min(points, len(steps)))
    return np.array([steps[part].mean() for part in parts]), np.array([values[part].mean() for part in parts])


class Canvas:
    """The settings that a study's plots show, and their styles. A series has one hue, darker at tighter capacity."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.measure = study.measure
        self.settings = study.settings[:MAX_SETTINGS]
        self.with_experts = [name for name in study.with_experts if name in self.settings]
        self.series = series_of(study, self.settings)
        in_series = {name for series in self.series for name in series.settings.values()}
        self.others = [name for name in self.settings if name not in in_series]
        layers = [config.model.moe for config in study.configs.values() if config.model.moe]
        is_dropless = all(moe.eval_capacity_factor is None for moe in layers)
        self.loss_label = f"held-out {study.measure.unit}"
        self.logged_loss_label = self.loss_label + ", evaluated dropless" * is_dropless

    def style(self, name: str) -> dict[str, Any]:
        for index, series in enumerate(self.series):
            if name in (names := list(series.settings.values())):
                paleness = 0.7 * names.index(name) / len(names)
                return {"color": paleness + (1 - paleness) * np.array(to_rgb(f"C{index}"))}
        index = len(self.series) + self.others.index(name)
        return {"color": f"C{index % 10}", "linestyle": "-" if index < 10 else "--"}

    def lines(self, ax: Axes, names: Sequence[str], curve: Curve, **style: Any) -> None:
        for name in names:
            curves = [curve(run) for run in self.study.finished(name)]
            shortest = min(len(points[0]) for points in curves)  # A callback may have stopped a seed early.
            x, y = (np.mean([points[axis][:shortest] for points in curves], axis=0) for axis in (0, 1))
            ax.plot(x, y, markersize=4, **self.style(name), **style)
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))

    def legend(self, figure: Figure, names: Sequence[str]) -> Figure:
        labels = [wrapped(self.study.label(name), 28) for name in names]
        size = "medium" if sum(label.count("\n") + 1 for label in labels) < 16 else "x-small"
        figure.legend(figure.axes[0].lines[: len(names)], labels, loc="outside right upper", fontsize=size)
        return figure
