"""A benchmark's results as a CSV file, Markdown tables and a plot."""

import csv
import itertools
import math
import os
import platform
import re
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter


class Result(NamedTuple):
    suite: str
    case: str
    contender: str
    median_ms: float
    spread_ms: float  # The interquartile range.
    ratio: float  # The median over rounds of its time over the first contender's.
    ratio_q1: float
    ratio_q3: float
    gflops: float
    peak_mib: float


HEADER = (
    "| Case | Contender | Median ms | Spread ms | Relative time (quartiles) | GFLOP/s | Peak MiB |\n"
    + "|---" * 2
    + "|--:" * 5
    + "|"
)


def hardware_name() -> str:
    if jax.default_backend() != "cpu":
        return jax.devices()[0].device_kind
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    vectors = " with AVX-512" if name and "avx512f" in name.string else ""
    return f"{os.cpu_count()} cores of {name[1] if name else platform.machine()}{vectors}"


def _whole(number: float) -> str:
    return "" if math.isnan(number) else f"{number:,.0f}"


def table_row(r: Result) -> str:
    ratio = f"{r.ratio:.2f} ({r.ratio_q1:.2f} to {r.ratio_q3:.2f})"
    times, rest = f"{r.median_ms:.2f} | {r.spread_ms:.2f}", f"{_whole(r.gflops)} | {_whole(r.peak_mib)}"
    return f"| {r.case} | {r.contender} | {times} | {ratio} | {rest} |"


def against_pytorch(results: list[Result]) -> str:
    """Returns a table of each case's first contender over PyTorch's fastest form, and beside its leanest."""
    lines = ["| Suite | Case | Fastest PyTorch | Our time over it (quartiles) | Our MiB | PyTorch's least MiB |"]
    lines.append("|---|---|---|--:|--:|--:|")
    for (suite, case), (ours, *others) in itertools.groupby(results, lambda r: (r.suite, r.case)):
        if peers := [r for r in others if r.contender.startswith("PyTorch")]:
            best = min(peers, key=lambda r: r.ratio)
            ratio = f"{1 / best.ratio:.2f} ({1 / best.ratio_q3:.2f} to {1 / best.ratio_q1:.2f})"
            memory = f"{_whole(ours.peak_mib)} | {_whole(min(r.peak_mib for r in peers))}"
            lines.append(f"| {suite} | {case} | {best.contender} | {ratio} | {memory} |")
    return "\n".join(lines) if len(lines) > 2 else "PyTorch took no part."


def _dots(ax: Axes, results: list[Result]) -> None:
    """Draws a row per case and a colour per contender, around a line at the first contender's time."""
    cases = list(dict.fromkeys(r.case for r in results))
    first, *others = dict.fromkeys(r.contender for r in results)
    ax.axvline(1, color="black", linewidth=1, label=first)
    for index, name in enumerate(others):
        own, shift = [r for r in results if r.contender == name], 0.17 * (index - (len(others) - 1) / 2)
        whiskers = [[r.ratio - r.ratio_q1 for r in own], [r.ratio_q3 - r.ratio for r in own]]
        rows = [cases.index(r.case) + shift for r in own]
        ax.errorbar([r.ratio for r in own], rows, xerr=whiskers, fmt="osD^v"[index % 5], markersize=5, label=name)
    for row in range(0, len(cases), 2):
        ax.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
    ax.set_xscale("log", base=2)
    ax.xaxis.set_major_formatter("{x:g}x")
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.set_yticks(range(len(cases)), cases)
    ax.set(ylim=(len(cases) - 0.5, -0.5), xlabel=f"time over {first}'s; right of the line is slower")
    ax.set_xlim(min(0.48, ax.get_xlim()[0]), max(2.1, ax.get_xlim()[1]))
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _bars(ax: Axes, results: list[Result]) -> None:
    cases = list(dict.fromkeys(r.case for r in results))
    for index, case in enumerate(cases):
        own = [(row + 0.5 * index, r) for row, r in enumerate(results) if r.case == case]
        bars = ax.barh([row for row, _ in own], [r.ratio for _, r in own], label=case)
        ax.bar_label(bars, fmt="{:.2f}x", padding=2, fontsize=8)
    ax.set_yticks([row + 0.5 * cases.index(r.case) for row, r in enumerate(results)], [r.contender for r in results])
    ax.invert_yaxis()
    ax.margins(x=0.12, y=0.02)
    ax.set(xlabel="the layer's time over that in the first bar of its colour")
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def write_report(results: list[Result], setting: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "results.csv").open("w", newline="") as file:
        rows = ([f"{value:.4g}" if isinstance(value, float) else value for value in r] for r in results)
        csv.writer(file, lineterminator="\n").writerows([Result._fields, *rows])

    suites = {suite: list(group) for suite, group in itertools.groupby(results, lambda r: r.suite)}
    tables = (f"## {suite}\n\n" + "\n".join([HEADER, *map(table_row, group)]) for suite, group in suites.items())
    page = ["# Benchmark results", setting, "![Relative times](results.png)", "## Against PyTorch"]
    page += [against_pytorch(results), *tables]
    (folder / "results.md").write_text("\n\n".join(page) + "\n")

    heights = np.array([0.2 * len(g) if s == "growth" else 0.45 * len({r.case for r in g}) for s, g in suites.items()])
    figure = Figure(figsize=(12, heights.sum() + len(suites)), layout="constrained")
    axes = figure.subplots(len(suites), squeeze=False, height_ratios=heights.tolist())[:, 0]
    for ax, (suite, group) in zip(axes, suites.items(), strict=True):
        (_bars if suite == "growth" else _dots)(ax, group)
        ax.set_title(suite, loc="left", fontweight="bold")
    figure.savefig(folder / "results.png", dpi=100)
