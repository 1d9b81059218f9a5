"""What a run's config only points to: the user's code, and the files that its options name."""

import hashlib
import json
import os
import platform
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from moe.config import own_code, parts
from moe.config.keys import Tree
from moe.config.schema import Config
from moe.data.cache import content_hash
from moe.errors import UsageError, first_of, warn
from moe.runs.folder import RunFolder
from moe.sources.source import RunSource

_PYTHON = "Python"  # Each version compiles to other instructions.


def path_in(value: object) -> Path | None:
    """Returns the file or folder that an option's value names, if there is one."""
    name = os.path.expanduser(value) if isinstance(value, str) else ""  # noqa: PTH111
    return Path(name) if os.path.exists(name) else None  # noqa: PTH110 (pathlib raises on a long name)


def _hashed(options: list[Tree]) -> Iterator[tuple[str, str]]:
    for value in jax.tree.leaves(options):
        path = path_in(value)
        if path and path.is_file():
            yield value, content_hash(path)
        elif path and any((run / "run.json").exists() for run in (path, path.parent.parent)):
            yield value, hashlib.sha256(json.dumps(RunSource(path).identity, sort_keys=True).encode()).hexdigest()


def named_in_options(config: Config) -> Iterator[tuple[str, str]]:
    """Yields each file or run that the options of a user's parts name, such as a teacher, with its hash."""
    model = config.model
    options = [model.architecture_options, model.block_options, model.mixer_options, config.train.objective_options]
    options += [config.optimizer.options, config.optimizer.schedule_options]
    return _hashed(options + [keys.get("source_options", {}) for keys in config.data.functions.values()])


def named_in_layer_options(config: Config) -> Iterator[tuple[str, str]]:
    """Yields the same for a router, a drop rule and experts, whose files stored fingerprints leave out."""
    return _hashed([getattr(config.model.moe, f"{part}_options", {}) for part in parts.OF_THE_LAYER])


def map_options(function: Callable[[str, str], str], keys: object, name: str = "", is_option: bool = False) -> Any:
    """Returns a config's keys with `function(name, text)` for each text among the options of parts and callbacks."""
    if isinstance(keys, dict):
        is_option = is_option or name.endswith("options") or name == "callbacks"
        return {key: map_options(function, value, str(key), is_option) for key, value in keys.items()}
    if isinstance(keys, list):
        return [map_options(function, value, name, is_option) for value in keys]
    return function(name, keys) if is_option and isinstance(keys, str) else keys


def digests(config: Config) -> dict[str, str]:
    """Returns a digest of each function, setting and file of the user's. A run of built-in parts has none."""
    found = own_code.digests(parts.imported_by_run(config))
    found |= dict(named_in_options(config)) | dict(named_in_layer_options(config))
    return found and found | {_PYTHON: platform.python_version()}


def edited_since(folder: RunFolder, now: dict[str, str]) -> list[str]:
    """Returns the names whose digests differ. Whatever adds or drops a name also changes the function that uses it."""
    before = folder.lineage().get("code", {})
    return [name for name in before if name in now and name != _PYTHON and own_code.differ(before[name], now[name])]


def check_unchanged(folder: RunFolder, now: dict[str, str]) -> None:
    """Refuses to go on under other code."""
    edited = edited_since(folder, now)
    if edited and (python := folder.lineage()["code"][_PYTHON]) != now[_PYTHON]:
        warn(f"{folder} began under Python {python}, so an edit to {first_of(edited)} would go unseen.")
    elif edited:
        raise UsageError(
            f"{first_of(edited)} has changed since {folder} began, so its rows would not be of one run. "
            f"Undo the change to resume. Or set a new run_dir: with branch_from={folder} to go on from its last "
            "step, or alone to start again."
        )
