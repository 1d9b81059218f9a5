"""The keys of a sweep, read from a file or a mapping and checked."""

import collections
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from moe.config import yaml_text
from moe.config.keys import Count, Natural, Number, Positive, Section, Text, Tree
from moe.config.overrides import Changes, dotted, with_keys
from moe.config.schema import Config
from moe.errors import UsageError, suggest
from moe.files import writable_path

MARGIN = 0.01  # Bits per byte within which two settings count as equivalent.
TUNING_SEED = 1000

Cost = Literal["flops", "seconds"]
Name = Annotated[Text, Field(max_length=200)]


class TaskOptions(Section):
    """As the flags of `moe eval --tasks`."""

    include_path: Text | None = None
    num_fewshot: Natural | None = None
    limit: Count | None = None
    chat: bool = False
    seq_len: Count | None = None
    batch_size: Count = 8


class SweepKeys(Section):
    base: Text | Tree | None = None
    overrides: Tree = {}  # noqa: RUF012
    settings: dict[Name, Tree] = {}  # noqa: RUF012
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}  # noqa: RUF012
    sizes: dict[Name, Tree] = {}  # noqa: RUF012
    tune: dict[str, Annotated[list[Annotated[int | float, Number]], Field(min_length=2)]] = {}  # noqa: RUF012
    tune_settings: list[Text] = []  # noqa: RUF012
    seeds: Annotated[list[Natural], Field(min_length=1)] = [0, 1, 2]  # noqa: RUF012
    baseline: Text | None = None
    eval_capacity_factors: list[Positive | None] = []  # noqa: RUF012
    margin: Positive = MARGIN
    cost: Cost = "flops"
    tasks: list[Text] = []  # noqa: RUF012
    task_options: TaskOptions = TaskOptions()
    branch_at: Count | None = None
    trunk: Tree = {}  # noqa: RUF012
    run_dir: Text | None = None

    @pydantic.field_validator("settings", "sizes", mode="before")
    @classmethod
    def _name_alone(cls, named: object) -> object:
        """A name with nothing under it is the base config."""
        return {name: keys or {} for name, keys in named.items()} if isinstance(named, dict) else named

    @pydantic.field_validator("tune_settings", "tasks", mode="before")
    @classmethod
    def _one_name(cls, names: object) -> object:
        return [names] if isinstance(names, str) else names


class Document:
    """A sweep's keys, from a file or from Python."""

    def __init__(self, source: str | Path | Mapping[str, Any]) -> None:
        self.path = None if isinstance(source, Mapping) else Path(source).expanduser()
        self.tree = dict(source) if isinstance(source, Mapping) else yaml_text.read_mapping(Path(source).expanduser())
        self.name = "sweep" if self.path is None else self.path.stem
        self.folder = Path() if self.path is None else self.path.parent

    def __str__(self) -> str:
        return "The sweep" if self.path is None else str(self.path)

    def locate(self, *keys: str) -> str:
        return str(self) if self.path is None else yaml_text.locate(self.path, *keys)

    def locate_in_setting(self, setting: str, size: str | None, key: str) -> str:
        own = [f"settings.{name}" for name in (setting, setting.partition(", ")[0])]
        at_size = [f"{place}.sizes.{size}" for place in own]
        places = *at_size, *own, "grid", f"sizes.{size}", "tune", "overrides", "base"
        return f"{self.locate(*(f'{place}.{key}' for place in places))}, setting {setting!r}"

    def read(self, changes: Changes) -> SweepKeys:
        tree = with_keys(self.tree, changes)
        for key in tree.keys() - SweepKeys.model_fields.keys():
            is_config_key = key != "seed" and key.partition(".")[0] in Config.model_fields
            hint = "Config keys go under overrides." if is_config_key else suggest(key, SweepKeys.model_fields)
            raise UsageError(f"{self.locate(key)}: unknown key {key}. {hint}")
        tree = {key: value for key, value in tree.items() if value not in ("", None)}
        if isinstance(tree.get("grid"), dict):
            tree["grid"] = dict(dotted(tree["grid"]))
        if isinstance(tree.get("tune"), dict):
            tree["tune"] = dict(dotted(tree["tune"]))
        try:
            keys = SweepKeys.model_validate(tree)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"][:2]))
            cause = first["msg"].removeprefix("Value error, ")
            raise UsageError(f"{self.locate(key)}: {key} is {first['input']!r:.60}. {cause}.") from error
        writable_path("run_dir", keys.run_dir or "")
        self._check_together(keys)
        return keys

    def _check_together(self, keys: SweepKeys) -> None:
        if not (keys.settings or keys.grid or keys.sizes or keys.tune):
            raise UsageError(f"{self} has neither settings nor a grid. To train one config, use moe train.")
        if len(set(keys.seeds)) < len(keys.seeds):
            raise UsageError(f"{self}: seeds lists a seed twice, which would count one run as two.")
        needs = {"trunk": "branch_at", "tune_settings": "tune", "task_options": "tasks", "cost": "sizes"}
        for key, other in needs.items():
            if getattr(keys, key) != getattr(SweepKeys(), key) and not getattr(keys, other):
                raise UsageError(f"{self.locate(key)}: {key} needs {other}, and has no effect without it.")
        if keys.branch_at and (keys.sizes or keys.tune):
            raise UsageError(
                f"{self.locate('branch_at')}: branch_at gives all runs of a seed one trunk, which neither sizes nor "
                "tuned values can share. Keep one."
            )
        if keys.tune and TUNING_SEED in keys.seeds:
            raise UsageError(f"{self.locate('seeds')}: seed {TUNING_SEED} tunes, so it cannot be reported too.")
        for key, values in keys.tune.items():
            if twice := [value for value, count in collections.Counter(values).items() if count > 1]:
                raise UsageError(f"{self.locate(f'tune.{key}')}: tune lists {key}={twice[0]} twice.")
            if key in keys.grid:
                raise UsageError(f"{self.locate(f'tune.{key}')}: {key} is set by tune and by the grid. Keep one.")
