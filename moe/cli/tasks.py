"""The part of `moe eval` that runs benchmarks."""

import argparse
import contextlib
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from moe.cli import shared
from moe.errors import UsageError
from moe.files import printable, with_null_for_nan, writable_path
from moe.layers.finding import moe_layers
from moe.routing.capacity import Capacity, capacity_name, loosest
from moe.runtime import processes

if TYPE_CHECKING:
    from moe.evaluation.tasks import Score
    from moe.sources.opening import OpenedModel


def run(arguments: argparse.Namespace, model: "OpenedModel", capacities: Sequence[Capacity]) -> None:
    from moe.evaluation import tasks

    plot = writable_path("--plot", arguments.plot or shared.TASKS_PLOT)
    if plot.suffix.lower() != ".png" or not plot.parent.is_dir():
        raise UsageError(f"--plot {plot} must be a .png file in a folder that exists.")
    names = [name.strip() for text in arguments.tasks for name in text.split(",")]
    options = {name: getattr(arguments, name) for name in (*shared.TASK_OPTIONS, "seq_len", "batch_size")}
    with contextlib.redirect_stdout(sys.stderr):  # It prints as it works.
        scores = tasks.scores(model, names, capacities, **options)
    results = with_null_for_nan({"model": model.name, "results": scores})
    processes.say(json.dumps(results) if arguments.json else _table(scores))
    if moe_layers(model.abstract) and scores and processes.is_leader():
        _draw(scores, plot)
        if not arguments.json:
            processes.say(f"The plot is {plot}")


def _by_metric(scores: "Sequence[Score]") -> "dict[tuple[str, str], list[Score]]":
    """Groups the scores by task and metric, each from the tightest capacity to the loosest."""
    found: dict[tuple[str, str], list[Score]] = {}
    for score in sorted(scores, key=lambda score: loosest(score["capacity_factor"]) or math.inf):
        found.setdefault((score["task"], score["metric"]), []).append(score)
    return found


def _table(scores: "Sequence[Score]") -> str:
    def cell(score: "Score") -> str:
        return f"{score['value']:.4f}" if score["stderr"] is None else f"{score['value']:.4f} ± {score['stderr']:.4f}"

    metrics = _by_metric(scores)
    header = [
        "Task",
        "Metric",
        *(capacity_name(score["capacity_factor"]) for score in next(iter(metrics.values()), [])),
    ]
    return shared.aligned([header, *([*map(printable, names), *map(cell, own)] for names, own in metrics.items())])


def _draw(scores: "Sequence[Score]", path: Path) -> None:
    from matplotlib.figure import Figure

    from moe.plots import make_legible

    metrics = _by_metric(scores)
    columns = min(3, len(metrics))
    rows = math.ceil(len(metrics) / columns)
    figure = Figure(figsize=(4 * columns, 3 * rows), layout="constrained")
    for index, ((task, metric), own) in enumerate(metrics.items(), 1):
        ax = figure.add_subplot(rows, columns, index)
        names = [capacity_name(score["capacity_factor"]) for score in own]
        values, errors = [score["value"] for score in own], [score["stderr"] or 0 for score in own]
        ax.errorbar(names, values, errors, marker="o", capsize=3)
        ax.set_title(task, parse_math=False)
        ax.set_ylabel(metric, parse_math=False)
        ax.set_xlabel("capacity factor")
        ax.spines[["top", "right"]].set_visible(False)
    make_legible(figure)
    try:
        figure.savefig(path, dpi=110, format="png")
    except OSError as error:
        raise UsageError(f"Cannot write --plot {path}: {error.strerror}.") from error
