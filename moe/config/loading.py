"""From a file or a mapping, and overrides of it, to a checked `Config`."""

import difflib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic
from pydantic_core import ErrorDetails

from moe.config.keys import Tree
from moe.config.overrides import Changes, Overrides, as_changes, with_keys
from moe.config.schema import Config, describe_keys
from moe.config.yaml_text import locate, read_mapping
from moe.errors import UsageError

FileOrMapping = str | os.PathLike[str] | Mapping[str, Any]


def load_config(config: FileOrMapping | None = None, overrides: Overrides = None) -> Config:
    """Keys that are not given keep their defaults, and `run_dir` becomes `runs/<config name>`."""
    path = None
    tree: Tree
    if config is None or isinstance(config, Mapping):
        tree = with_keys({}, as_changes(config))
    elif isinstance(config, str | os.PathLike):
        path = Path(config).expanduser()
        tree = read_mapping(path)
    else:
        raise UsageError(f"config must be the path of a YAML file or a mapping, got {config!r:.60}.")
    changes = as_changes(overrides)
    tree = with_keys(tree, changes)
    if tree.get("run_dir") is None:
        tree["run_dir"] = f"runs/{'tiny' if path is None else path.stem}"

    def source(key: str) -> str | None:
        is_overridden = any(f"{name}.".startswith(f"{key}.") for name, _ in changes)
        return None if is_overridden or path is None else locate(path, key)

    return to_config(tree, source)


def to_config(tree: Mapping[str, Any], source: Callable[[str], str | None] = lambda key: None) -> Config:
    """Checks a tree of keys. `source` says where a key came from, for the message about it."""
    try:
        return Config.model_validate(tree)
    except pydantic.ValidationError as error:
        key, message = _explain(error.errors())
        place = source(key)
        raise UsageError(f"{place}: {message}" if place else message) from error


def check_key_names(changes: Changes) -> None:
    """Refuses unknown keys among overrides, without the config that their values are checked beside."""
    try:
        Config.model_validate(with_keys({}, changes))
    except pydantic.ValidationError as error:
        if unknown := [each for each in error.errors() if each["type"] == "extra_forbidden"]:
            raise UsageError(_explain(unknown)[1]) from error


def _path_of(error: ErrorDetails) -> str:
    return ".".join(map(str, error["loc"]))


def _explain(errors: Sequence[ErrorDetails]) -> tuple[str, str]:
    """Returns the key of the first mistake, and a message."""
    keys, first = describe_keys(), errors[0]
    path = _path_of(first)
    if first["type"] in ("extra_forbidden", "missing") and path.startswith(("data.mix.", "data.val_sets.")):
        fault = "is missing" if first["type"] == "missing" else "is unknown"
        return path, f"{path} {fault}. A source has a path, and may have a column and, in a mix, a weight."
    if first["type"] == "extra_forbidden":
        return path, _about_unknown_key(path, str(first["loc"][-1]))
    if first["type"] == "model_type":
        return path, f"{path} must be a section of keys, got {first['input']!r:.60}."
    key = max((known for known in keys if f"{path}.".startswith(f"{known}.")), key=len, default=path)
    # A key of several forms has an error for each. The deepest is about the form that was meant.
    about_key = [error for error in errors if f"{_path_of(error)}.".startswith(f"{key}.")]
    error = max(about_key, key=lambda error: len(error["loc"]))
    if error["input"] == "":
        return key, f"{key} has no value. Give it one, write null, or remove the line."
    cause = error["msg"].removeprefix("Value error, ").replace("Input should", "it should", 1)
    description = keys[key][1] if key in keys else ""
    return key, f"{key} is {error['input']!r:.60}, but {cause}. {description}".strip()


def _about_unknown_key(key: str, last_name: str) -> str:
    keys = describe_keys()
    if key in keys:
        return f"{key} must be nested in the file, one level for each dot."
    same_name = [known for known in keys if known.rpartition(".")[2] == last_name]
    sections = {known.rpartition(".")[0] for known in keys}
    if close := same_name or difflib.get_close_matches(key, [*keys, *sections], n=1, cutoff=0.75):
        return f"Unknown key {key}. Did you mean {' or '.join(close)}?"
    return f"Unknown key {key}. `moe train --help` lists all keys."
