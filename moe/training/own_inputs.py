"""What a run's config only points to: the user's code, and the files that its options name."""

import hashlib
import json
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import jax

from moe.config import own_code, parts
from moe.config.schema import Config
from moe.data.cache import content_hash
from moe.errors import UsageError, first_of, warn
from moe.runs.folder import RunFolder
from moe.sources.source import RunSource

_PYTHON = "Python"  # Each version compiles to other instructions.


def named_in_options(config: Config) -> Iterator[tuple[str, str]]:
    """Yields each file or run that the options of a user's parts name, such as a teacher, with its hash."""
    model = config.model
    options = [model.architecture_options, model.block_options, model.mixer_options, config.train.objective_options]
    options += [config.optimizer.options, config.optimizer.schedule_options]
    options += [keys.get("source_options", {}) for keys in config.data.functions.values()]
    for value in jax.tree.leaves(options):
        path = Path(os.path.expanduser(value)) if isinstance(value, str) and value else None  # noqa: PTH111
        if path and os.path.isfile(path):  # noqa: PTH113 (pathlib raises on a long name)
            yield value, content_hash(path)
        elif path and os.path.isdir(path) and any((run / "run.json").exists() for run in (path, path.parent.parent)):  # noqa: PTH112
            yield value, hashlib.sha256(json.dumps(RunSource(path).identity, sort_keys=True).encode()).hexdigest()


def digests(config: Config) -> dict[str, str]:
    """Returns a digest of each function, setting and file of the user's. A run of built-in parts has none."""
    found = own_code.digests(parts.imported_by_run(config)) | dict(named_in_options(config))
    return found and found | {_PYTHON: platform.python_version()}


def check_unchanged(folder: RunFolder, now: dict[str, str]) -> None:
    """Refuses to go on under other code. Whatever adds or drops a name also changes the function that uses it."""
    before = folder.lineage().get("code", {})
    if before.get(_PYTHON, now.get(_PYTHON)) != now.get(_PYTHON):
        warn(f"{folder} began under Python {before[_PYTHON]}, so an edit to your code since then would go unseen.")
    elif edited := [name for name in before if now.get(name, before[name]) != before[name]]:
        raise UsageError(
            f"{first_of(edited)} has changed since {folder} began, so its rows would not be of one run. "
            f"Undo the change to resume. Or set a new run_dir: with branch_from={folder} to go on from its last "
            "step, or alone to start again."
        )
