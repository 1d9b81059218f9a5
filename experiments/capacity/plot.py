"""Draws the study's plot from its CSV file: `python -m experiments.capacity.plot`."""

from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.capacity.arms import BASELINE, GUEST, LADDER, RESULTS, Arm, Results
from moe.study.scaling import interval

STEERING, MOVING, GREY = "#997700", "#228833", "#999999"


class Curve(NamedTuple):
    name: str
    arms: list[Arm]
    colour: str
    style: str


def _by_factor(setting: str, *factors: float) -> list[Arm]:
    return [Arm(f"{setting} {factor}") for factor in factors]


CURVES = [
    Curve("dropless: balance loss", [BASELINE], STEERING, "s"),
    Curve("dropless: loss-free, quantile", [Arm("loss-free"), Arm("quantile")], STEERING, "^"),
    Curve("dropless: null experts", [Arm("null experts")], STEERING, "D"),
    Curve("dropless with a guest: top-4, top-3", [GUEST, Arm("top-3").with_guest()], MOVING, "s-"),
    Curve("position, per expert: factors 1.25, 1.0", _by_factor("position", 1.25, 1.0), "#cc3311", "o:"),
    Curve("position, pooled: 1.0, 0.75", _by_factor("pooled position", 1.0, 0.75), "#cc3311", "o-"),
    Curve("paced, per expert: 1.25, 1.0", _by_factor("paced", 1.25, 1.0), "#4477aa", "o:"),
    Curve("paced, pooled: 1.0, 0.75", _by_factor("pooled paced", 1.0, 0.75), "#4477aa", "o-"),
]


def _loss_by_work(ax: Axes, results: Results) -> None:
    for curve in CURVES:
        losses, margins, _ = zip(*(results.gap(arm, "medium") for arm in curve.arms), strict=True)
        work = [results.work(arm, "medium") for arm in curve.arms]
        ax.errorbar(work, losses, margins, fmt=curve.style, color=curve.colour, label=curve.name, elinewidth=0.7)
    ax.axhline(0, color=GREY, linewidth=0.8, zorder=0)
    ax.set_title("The medium size, evaluated dropless", loc="left", fontsize="medium")
    ax.set(xlabel="work of the busiest device, over an even share", ylabel="bits per byte above the baseline")
    ax.legend(title="Points from right to left", frameon=False, fontsize="small", title_fontsize="small")


def _multipliers(ax: Axes, results: Results) -> None:
    for arm in LADDER:
        value, low, high = interval(results.comparison(arm).log_multiplier)
        drops = results.mean(arm, "large", "train_drop_rate") > 0
        colour = "#4477aa" if drops else STEERING if arm == Arm(arm.setting) else MOVING
        ax.errorbar(value, str(arm), xerr=[[value - low], [high - value]], fmt="o" if drops else "s", color=colour)
    ax.axvline(1, color=GREY, linewidth=0.8, zorder=0)
    ax.invert_yaxis()
    ax.set_title("Over three sizes", loc="left", fontsize="medium")
    ax.set_xlabel("compute multiplier, at the busiest device")


def plot(results: Results) -> Figure:
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    left, right = axes = figure.subplots(1, 2, width_ratios=[1.6, 1])
    _loss_by_work(left, results)
    _multipliers(right, results)
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure


if __name__ == "__main__":
    plot(Results.read()).savefig(RESULTS / "even_devices.png", dpi=110)
