"""Benchmarks at several capacities: `moe.lm_eval_model` and `moe eval --tasks`."""

import difflib
import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from moe.config.capacity import as_written
from moe.config.overrides import Overrides
from moe.errors import RunError, UsageError, check_counts, first_line, import_extra, is_out_of_memory, suggest
from moe.evaluation import likelihood
from moe.evaluation.checks import (
    check_kernels,
    checked_capacities,
    load_checked,
    warn_of_leaks,
)
from moe.model.interface import Model
from moe.routing.capacity import Capacity
from moe.sources.opening import OpenedModel, PathLike, open_model

if TYPE_CHECKING:
    from lm_eval.api.task import Task
    from lm_eval.tasks import TaskManager
    from tokenizers import Tokenizer

    from moe.evaluation.harness import HarnessModel


class Score(TypedDict):
    task: str
    metric: str
    capacity_factor: Capacity
    value: float
    stderr: float | None


def _adapters(
    opened: OpenedModel, capacities: Sequence[Capacity], seq_len: int | None, batch_size: int
) -> "list[HarnessModel]":
    import_extra("lm_eval", "A benchmark", extra="eval")
    from moe.evaluation.harness import HarnessModel

    seq_len = (opened.text.context or opened.seq_len) if seq_len is None else seq_len
    check_counts(seq_len=seq_len, batch_size=batch_size)
    opened.check_reads_text()
    check_kernels(opened, likelihood.SHORTEST, packed=[False])
    warn_of_leaks(opened, capacities)
    model = load_checked(opened, seq_len)
    return [HarnessModel(opened, model, capacity, seq_len, batch_size) for capacity in capacities]


def lm_eval_model(
    model: PathLike | Model,
    *,
    capacity_factor: Capacity = None,
    tokenizer: "PathLike | Tokenizer | None" = None,
    seq_len: int | None = None,
    batch_size: int = 8,
    overrides: Overrides = None,
    allow_import: bool = False,
) -> "HarnessModel":
    """Wraps a model for `lm_eval.simple_evaluate`, at one capacity. The other arguments are those of `evaluate`.

    Each request has the experts' slots to itself, so its score depends neither on other requests nor on padding.
    Needs the `eval` extra.

    Returns:
      An `lm_eval.api.model.LM`.

    Example:
      adapter = moe.lm_eval_model("runs/tiny", capacity_factor=1.0)  # For lm_eval.simple_evaluate.
    """
    opened = open_model(model, tokenizer, overrides, allow_import=allow_import)
    if opened.capacity_override:
        raise UsageError(
            f"{opened.capacity_override} does not apply to a benchmark. Give capacity_factor= in its place."
        )
    return _adapters(opened, checked_capacities(opened.abstract, [capacity_factor]), seq_len, batch_size)[0]


def _task_manager(names: Sequence[str], include_path: str | Path | None) -> "TaskManager":
    import_extra("lm_eval", "A benchmark", extra="eval")
    from lm_eval import tasks

    folder = Path(include_path).expanduser() if include_path else None
    if folder is not None and not folder.is_dir():
        raise UsageError(f"--include-path {folder} is no folder.")
    if folder is not None:  # Listing the harness's own thousands takes seconds.
        own = tasks.TaskManager(include_path=os.fspath(folder), include_defaults=False)
        if set(names) <= set(own.all_subtasks):
            return own
    manager = tasks.TaskManager(include_path=folder and os.fspath(folder))
    for name in names:
        if name not in manager.all_tasks:
            close = difflib.get_close_matches(name, manager.all_tasks)
            raise UsageError(
                f"The task {name!r} is unknown. {suggest(name, close) if close else '`lm-eval ls tasks` lists them.'}"
            )
    return manager


def _loaded(manager: "TaskManager", names: Sequence[str]) -> "dict[str, Task]":
    try:
        return manager.load(list(names))["tasks"]
    except Exception as error:
        raise RunError(f"Cannot load the tasks: {type(error).__name__}, {first_line(error)}") from error


def digest(names: Sequence[str], include_path: str | Path | None) -> str:
    """Returns a digest of the tasks' definitions and documents, wherever their files lie."""
    found = hashlib.sha256(repr(sorted(names)).encode())
    for _, task in sorted(_loaded(_task_manager(names, include_path), names).items()):
        definition = repr(task.dump_config() | {"metadata": None})
        found.update(re.sub(r" at 0x[0-9a-f]+", "", definition).encode())  # A function's address.
        for document in task.eval_docs:
            found.update(repr(document).encode())
    return found.hexdigest()


def scores(
    opened: OpenedModel,
    names: Sequence[str],
    asked: Sequence[Capacity],
    *,
    seq_len: int | None,
    batch_size: int,
    include_path: str | Path | None,
    num_fewshot: int | None,
    limit: int | None,
    chat: bool,
) -> list[Score]:
    check_counts(limit=1 if limit is None else limit)
    check_counts(0, num_fewshot=num_fewshot or 0)
    capacities = checked_capacities(opened.abstract, asked)
    if chat:
        opened.chat_format.template.source_for()  # Refuses a model that has none.
    manager = _task_manager(names, include_path)
    _loaded(manager, names)  # Before the weights are read.
    harness = import_extra("lm_eval", "A benchmark", extra="eval")
    os.environ.setdefault("DISABLE_MULTIPROC", "1")  # The harness would fork, which JAX's threads do not survive.
    found: list[Score] = []
    for capacity, adapter in zip(capacities, _adapters(opened, capacities, seq_len, batch_size), strict=True):
        try:
            results = harness.simple_evaluate(
                adapter,
                tasks=list(names),
                task_manager=manager,
                num_fewshot=num_fewshot,
                limit=limit,
                apply_chat_template=chat,
                bootstrap_iters=1000,
                log_samples=False,
            )
        except ValueError as error:
            if isinstance(error, UsageError) or is_out_of_memory(error):
                raise
            raise UsageError(f"lm-eval cannot run {', '.join(names)} like this: {first_line(error)}") from error
        found += _rows(results, capacity)
    return found


def _rows(results: dict[str, Any], capacity: Capacity) -> list[Score]:
    """Returns each task's scores. A group, such as mmlu, stands for its tasks if it has a score of its own."""

    def metrics(task: str) -> list[str]:
        figures = results["results"].get(task, {})
        return [
            key
            for key, value in figures.items()
            if "," in key and "_stderr," not in key and isinstance(value, int | float)
        ]

    within = {task for group, tasks in results.get("group_subtasks", {}).items() if metrics(group) for task in tasks}
    rows = []
    for task, figures in results["results"].items():
        for key in metrics(task) if task not in within else ():
            stderr = figures.get(key.replace(",", "_stderr,", 1))
            rows.append(
                Score(
                    task=task,
                    metric=key.removesuffix(",none"),
                    capacity_factor=as_written(capacity),
                    value=float(figures[key]),
                    stderr=stderr if isinstance(stderr, float) else None,
                )
            )
    return rows
