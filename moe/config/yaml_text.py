"""The YAML of configs and of `key=value` overrides. Nothing in it is evaluated."""

import copy
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from moe.config.keys import Policy, Tree
from moe.config.schema import Config, keys_with
from moe.errors import UsageError
from moe.files import read_text

MAX_BYTES = 1 << 20
MAX_VALUES = 10_000  # With aliases expanded.
MAX_DEPTH = 32
_BASELINE = "baseline"  # Of a sweep. It names a setting, which may even be called none.
_TEXT_KEYS = {*keys_with(Policy.TEXT), _BASELINE}
_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """Reads `3e-4`, `010` and `None` as people mean them, and refuses a key given twice."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def __init__(self, stream: str) -> None:
        super().__init__(stream)
        self._depth = 0
        self._values = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: object) -> yaml.Node:
        mark = self.peek_event().start_mark
        is_alias = self.check_event(yaml.AliasEvent)
        values_before = self._values
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"nested more than {MAX_DEPTH} deep", problem_mark=mark)
        node = super().compose_node(parent, index)  # type: ignore[arg-type]
        self._depth -= 1
        # An alias inside its own anchor has no size yet, and would never end.
        self._values += self._sizes.get(node, MAX_VALUES + 1) if is_alias else 1
        if self._values > MAX_VALUES:
            raise yaml.MarkedYAMLError(problem=f"more than {MAX_VALUES:,} values", problem_mark=mark)
        self._sizes[node] = self._values - values_before
        if isinstance(node, yaml.MappingNode):
            is_nested = isinstance(index, yaml.ScalarNode) and self._depth > 0
            _read_keys_as_text(node, f"{index.value}." if is_nested else "")  # type: ignore[attr-defined]
        return node


def _read_keys_as_text(mapping: yaml.MappingNode, section: str) -> None:
    """Marks all keys as text, and also the values of the keys that hold text."""
    seen = set()
    for key, value in mapping.value:
        kinds = ("int", "float", "bool", "null") if key.value == _BASELINE else ("int", "float", "bool")
        if f"{section}{key.value}" in _TEXT_KEYS and value.tag.endswith(kinds):
            value.tag = f"{_TAG}str"
        if isinstance(key, yaml.ScalarNode) and not key.tag.endswith(":merge"):
            key.tag = f"{_TAG}str"  # A setting may be called 1.0 or none.
        if str(key.value) in seen:
            raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        seen.add(str(key.value))


for _kind, _pattern in {
    "null": r"~|null|none",
    "bool": r"true|false",
    "int": r"[-+]?\d+(_\d+)*",
    "float": r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)(e[-+]?\d+)?",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(_TAG + _kind, re.compile(f"(?:{_pattern})$", re.IGNORECASE), None)
_Loader.add_constructor(f"{_TAG}int", lambda _, node: int(node.value))


@functools.lru_cache(maxsize=256)
def _load(text: str) -> object:
    """Parsing is slow, and a run's config is read many times."""
    return yaml.load(text, _Loader)


def _parse(text: str, source: str) -> object:
    try:
        return copy.deepcopy(_load(text))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = "tabs are not allowed; use spaces" if "'\\t'" in str(error.problem) else error.problem
        if "\xa0" in text:
            pasted = text.count("\n", 0, text.index("\xa0")) + 1
            problem = f"{problem}. Line {pasted} has a no-break space, which YAML does not take for a space"
        raise UsageError(f"{source}{line}: {problem}.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{source}: {str(error).splitlines()[0]}.") from error


def read_mapping(path: Path) -> Tree:
    tree = _parse(read_text(path, MAX_BYTES), str(path))
    if tree in (None, ""):
        return {}
    if not isinstance(tree, dict):
        raise UsageError(f"{path} must hold keys and values, one `key: value` on a line.")
    return tree


def locate(path: Path, *keys: str) -> str:
    """Returns the file's name, with the line of the first of these dotted keys that it has."""

    def lines(node: yaml.Node | None, prefix: str) -> Iterator[tuple[str, int]]:
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            yield f"{prefix}{key.value}", key.start_mark.line + 1
            yield from lines(value, f"{prefix}{key.value}.")

    found = dict(lines(yaml.compose(read_text(path, MAX_BYTES), _Loader), ""))
    return next((f"{path}, line {found[key]}" for key in keys if key in found), str(path))


def parse_override(override: str) -> tuple[str, object]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UsageError(f"{override!r} is no override. Write key=value, such as train.steps=100.")
    if not text.strip():
        raise UsageError(f"{override} has no value. For none, write {key}=null.")
    is_list = key.startswith("data.") and text.startswith("[") and text.endswith("]") and not os.path.lexists(text)
    is_null = text.lower() in ("null", "none") and key != _BASELINE
    is_named_path = key.startswith(("data.mix.", "data.val_sets.")) and key.endswith(".path")
    if (key in _TEXT_KEYS or is_named_path) and not is_list and not is_null:
        return key, text
    return key, _parse(text, override)


class _Dumper(yaml.SafeDumper):
    """Quotes whatever `_Loader` would not read back as text."""

    yaml_implicit_resolvers = yaml.SafeDumper.yaml_implicit_resolvers | _Loader.yaml_implicit_resolvers


def to_yaml(config: Config) -> str:
    return yaml.dump(config.model_dump(mode="json"), Dumper=_Dumper, sort_keys=False, allow_unicode=True)
