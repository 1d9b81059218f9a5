"""Measure perplexity, routing or benchmark scores of a run or a Hugging Face model, at several capacities."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from moe.cli import shared
from moe.errors import UsageError, counted
from moe.files import printable
from moe.runtime import setup

if TYPE_CHECKING:
    from moe.evaluation.documents import Report

USAGE = "MODEL (DATA ... | --tasks LIST) [key=value ...] [--capacity-factors LIST] [...]"

_COLUMNS = {
    "loss": ("Loss", ".4f"),
    "perplexity": ("Perplexity", ",.3f"),
    "bits_per_byte": ("Bits/byte", ".4f"),
    "drop_rate": ("Dropped", ".2%"),
    "token_drop_rate": ("Tokens dropped", ".2%"),
    "load_imbalance": ("Expert imbalance", ".2f"),
    "busiest_device": ("Busiest device", ".2f"),
    "device_imbalance": ("Device imbalance", ".2f"),
    "dead_experts": ("Dead experts", "d"),
    "entropy": ("Entropy", ".3f"),
}


def add_arguments(command: argparse.ArgumentParser) -> None:
    about = "files, folders or patterns, and overrides of the model's config"
    shared.add_model(command, words="DATA key=value", about=about, batch_size=8)
    command.add_argument("--json", action="store_true", help="print JSON")
    command.add_argument(
        "--capacity-factors",
        action="append",
        default=[],
        metavar="LIST",
        help="such as 0.5,1.25,none; default: dropless and the model's own",
    )
    command.add_argument("--by-file", action="store_true", help="give each file rows of its own")
    command.add_argument(
        "--seq-len",
        type=int,
        metavar="N",
        help="default: a run's own, or else up to 2048; with --tasks, the model's whole context",
    )
    _add_task_arguments(command)
    shared.add_process_flags(command)


def _add_task_arguments(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("benchmarks, in place of DATA")
    group.add_argument("--tasks", action="append", default=[], metavar="LIST", help="of lm-eval, such as arc_easy,piqa")
    group.add_argument("--include-path", type=Path, metavar="FOLDER", help="with task files of your own")
    group.add_argument("--num-fewshot", type=int, metavar="N", help="default: the task's own")
    group.add_argument("--limit", type=int, metavar="N", help="examples per task")
    group.add_argument("--chat", action="store_true", help="apply the model's chat template")
    group.add_argument("--plot", metavar="FILE", help=f"a PNG; default: {shared.TASKS_PLOT}")


def _check_no_task_arguments(arguments: argparse.Namespace) -> None:
    for name in (*shared.TASK_OPTIONS, "plot"):
        if getattr(arguments, name) is not None and getattr(arguments, name) is not False:
            raise UsageError(f"--{name.replace('_', '-')} needs --tasks.")


def run(arguments: argparse.Namespace) -> int:
    shared.join_processes(arguments)
    data, overrides = shared.data_and_overrides(arguments.words)
    if arguments.tasks and (data or arguments.by_file):
        raise UsageError("--tasks takes the place of DATA and --by-file. Separate several tasks with commas.")
    if not arguments.tasks:
        _check_no_task_arguments(arguments)
        if not data:
            raise UsageError("moe eval needs DATA, which is a file, a folder or a pattern, or else --tasks.")
    from moe.cli import tasks
    from moe.evaluation import documents
    from moe.runtime import processes
    from moe.sources.opening import open_model

    setup.keep_freed_memory()
    shared.use_cache()
    words = [word for text in arguments.capacity_factors for word in text.split(",")]
    factors = [shared.capacity_factor("--capacity-factors", word, "a list such as 0.5,1.25,none") for word in words]
    model = open_model(arguments.model, overrides=overrides, allow_import=arguments.allow_import)
    if arguments.tasks:
        tasks.run(arguments, model, factors)
        return 0
    report = documents.report(model, data, factors, arguments.seq_len, arguments.batch_size, arguments.by_file)
    processes.say(json.dumps(report) if arguments.json else _table(report))
    return 0


def _table(report: "Report") -> str:
    from moe.routing.capacity import capacity_name

    results = report["results"]
    shown = {name: column for name, column in _COLUMNS.items() if results[0].get(name) is not None}
    by_file = "file" in results[0]
    rows = [[*(["File"] if by_file else []), "Capacity", *(title for title, _ in shown.values())]]
    for result in results:
        cells = (format(result[name], layout) for name, (_, layout) in shown.items())
        rows.append(
            [*([printable(result["file"])] if by_file else []), capacity_name(result["capacity_factor"]), *cells]
        )
    heading = f"{counted(report['tokens'], 'token')} in {counted(report['documents'], 'document')}"
    heading += f", in windows of {report['seq_len']:,}."
    if report["too_long"] is not None:
        heading += f" Left out as too long: {counted(report['too_long'], 'conversation')}."
    elif report["start_token"] is None:
        heading += " With no start token, each document's first is not scored."
    return f"{heading}\n{shared.aligned(rows)}"
