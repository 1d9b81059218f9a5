"""Changes to a tree of keys, from a command line, a sweep or Python."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from moe.config.keys import Policy, Tree
from moe.config.schema import callbacks_by_name, keys_with
from moe.config.yaml_text import MAX_DEPTH, parse_override
from moe.errors import UsageError

Changes = list[tuple[str, Any]]  # Dotted keys and their values.
Overrides = Mapping[str, Any] | Sequence[str] | None  # Dotted or nested keys, or words such as "seed=1".

_WHOLE_NAMES = {key.rpartition(".")[2] for key in keys_with(Policy.WHOLE)}


def _is_whole(key: str) -> bool:
    return key.rpartition(".")[2] in _WHOLE_NAMES


def dotted(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value under its dotted key, whether the tree nests its keys or dots them."""
    for name, value in tree.items():
        if isinstance(value, dict) and value and not _is_whole(str(name)):
            yield from dotted(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def as_changes(overrides: Overrides) -> Changes:
    if isinstance(overrides, Mapping):
        return list(dotted(as_tree(overrides)))
    if overrides is None:
        return []
    if not isinstance(overrides, list | tuple) or not all(isinstance(word, str) for word in overrides):
        raise UsageError(f"overrides must be a mapping such as {{'train.steps': 100}}, got {overrides!r:.60}.")
    return [parse_override(word) for word in overrides]


def as_tree(mapping: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Tree:
    """Returns Python's values as YAML would give them, so that a run folder can hold them."""
    return {str(name): _as_written(value, f"{prefix}{name}", depth + 1) for name, value in mapping.items()}


def _as_written(value: object, key: str, depth: int) -> object:
    if depth > MAX_DEPTH:
        raise UsageError(f"{key:.60} is nested more than {MAX_DEPTH} deep.")
    if hasattr(value, "tolist") and not isinstance(value, type):  # Of NumPy or JAX.
        return value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return as_tree(value, f"{key}.", depth)
    if isinstance(value, list | tuple | range):
        return [_as_written(entry, key, depth + 1) for entry in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return _named(value, key)


def _named(value: object, key: str) -> str:
    """Returns the name under which a config holds a type, a class or a function."""
    # Here, since a command checks its keys before it spends seconds on importing JAX.
    import numpy as np

    from moe.config import parts

    if key.endswith("dtype"):
        with contextlib.suppress(TypeError):
            return np.dtype(value).name  # type: ignore[call-overload]
    if name := parts.name_of(value):
        return name
    raise UsageError(
        f"{key} is {value!r:.60}, which a config cannot hold. It takes numbers, text, paths, lists and mappings, and "
        "classes or functions from the top level of a module or notebook. Their arguments have keys of their own."
    )


def with_keys(tree: Mapping[str, Any], changes: Iterable[tuple[str, Any]]) -> Tree:
    """Returns a copy with dotted keys set. `tree` stays as it is, since an alias may share its sections."""
    changes = list(changes)
    changed = without_length(tree) if gives_length(changes) else dict(tree)
    for key, value in changes:
        changed = _with_key(changed, key, value)
    return changed


def _with_key(tree: Mapping[str, Any], key: str, value: object) -> Tree:
    section, dot, rest = key.partition(".")
    inner = tree.get(section)
    if dot:
        if section == "callbacks":
            with contextlib.suppress(ValueError):
                inner = callbacks_by_name(inner)
        value = _with_key(inner if isinstance(inner, dict) else {}, rest, value)
    elif isinstance(inner, dict) and value in ("", {}) and not _is_whole(section):
        value = inner  # A heading with nothing under it leaves its section as it was.
    return {**tree, section: value}


def gives_length(changes: Iterable[tuple[str, Any]]) -> bool:
    return any(key in keys_with(Policy.LENGTH) and value is not None for key, value in changes)


def without_length(tree: Mapping[str, Any]) -> Tree:
    train = tree.get("train")
    if not isinstance(train, dict):
        return dict(tree)
    rest = {name: value for name, value in train.items() if f"train.{name}" not in keys_with(Policy.LENGTH)}
    return {**tree, "train": rest}
