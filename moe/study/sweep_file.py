"""From a sweep file and `key=value` overrides to one checked config per setting."""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import Field

from moe.errors import UsageError, suggest
from moe.files import writable_path
from moe.training import config_file
from moe.training.config import Config, Natural, Positive, Section, Text
from moe.training.warm_start import inherit

MAX_RUNS = 10_000

Changes = list[tuple[str, Any]]


class _File(Section):
    base: Text | dict[str, Any] | None = None
    overrides: dict[str, Any] = {}  # noqa: RUF012
    settings: dict[Annotated[Text, Field(max_length=200)], dict[str, Any]] = {}  # noqa: RUF012
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}  # noqa: RUF012
    seeds: Annotated[list[Natural], Field(min_length=1)] = [0, 1, 2]  # noqa: RUF012
    baseline: Text | None = None
    eval_capacity_factors: list[Positive | None] = []  # noqa: RUF012
    run_dir: Text | None = None

    @pydantic.field_validator("settings", mode="before")
    @classmethod
    def _name_alone(cls, settings: Any) -> Any:
        """A name with nothing under it is the base config."""
        return {name: keys or {} for name, keys in settings.items()} if isinstance(settings, dict) else settings


@dataclasses.dataclass(frozen=True)
class Sweep:
    name: str
    run_dir: str
    settings: dict[str, Config]  # Their `seed` and `run_dir` are set for each run.
    seeds: list[int]
    baseline: str
    eval_capacity_factors: list[float]  # Dropless goes without saying.


def _dotted(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested and dotted keys alike. Options belong to one router or rule, so they are replaced whole."""
    for name, value in tree.items():
        if isinstance(value, dict) and value and not str(name).endswith("_options"):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _read(path: Path, changes: Changes) -> _File:
    tree = config_file.with_keys(config_file.read_mapping(path), changes)
    for key in tree.keys() - _File.model_fields.keys():
        hint = "Config keys go under overrides." if str(key).partition(".")[0] in Config.model_fields else None
        hint = hint if key != "seed" else None
        raise UsageError(
            f"{config_file.locate(path, key)}: unknown key {key}. {hint or suggest(key, _File.model_fields)}"
        )
    tree = {key: value for key, value in tree.items() if value not in ("", None)}
    if isinstance(tree.get("grid"), dict):
        tree["grid"] = dict(_dotted(tree["grid"]))
    try:
        return _File.model_validate(tree)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        key, cause = ".".join(map(str, first["loc"][:2])), first["msg"].removeprefix("Value error, ")
        raise UsageError(f"{config_file.locate(path, key)}: {key} is {first['input']!r:.60}. {cause}.") from error


def _expand(file: _File, path: Path) -> dict[str, Changes]:
    """Every named setting at every point of the grid."""
    if not file.settings and not file.grid:
        raise UsageError(f"{path} has neither settings nor a grid. To train one config, use moe train.")
    runs = max(1, len(file.settings)) * math.prod(map(len, file.grid.values())) * len(file.seeds)
    if runs > MAX_RUNS:
        raise UsageError(f"{path} makes more than the limit of {MAX_RUNS:,} runs. Split it into several sweeps.")
    short = [key.rpartition(".")[2] for key in file.grid]
    titles = short if len(set(short)) == len(short) else list(file.grid)
    expanded: dict[str, Changes] = {}
    for name, keys in (file.settings or {"": {}}).items():
        if both := [key for key, _ in _dotted(keys) if key in file.grid]:
            raise UsageError(f"{path}: {both[0]} is set by the setting {name!r} and by the grid. Keep one.")
        for point in itertools.product(*file.grid.values()):
            shown = (value if isinstance(value, str) else json.dumps(value, default=str) for value in point)
            label = ", ".join(filter(None, [name, *map("=".join, zip(titles, shown, strict=True))]))
            if label in expanded:
                raise UsageError(f"{path}: the setting {label!r} comes up twice.")
            # The setting comes last, so that `model.moe: null` stays dense under a grid of expert keys.
            expanded[label] = [*_dotted(dict(zip(file.grid, point, strict=True))), *_dotted(keys)]
    return expanded


def _source(path: Path, setting: str, key: str) -> str:
    places = f"settings.{setting}", f"settings.{setting.partition(', ')[0]}", "grid", "overrides", "base"
    return f"{config_file.locate(path, *(f'{place}.{key}' for place in places))}, setting {setting!r}"


def load_sweep(path: str | Path, overrides: Sequence[str] = ()) -> Sweep:
    """An override is a key of the sweep file, such as `seeds`, or else a config key for every run."""
    path, changes = Path(path).expanduser(), [config_file.parse_override(override) for override in overrides]
    file = _read(path, [change for change in changes if change[0] in _File.model_fields])
    writable_path("run_dir", file.run_dir or "")
    typed = list(_dotted({key: value for key, value in changes if key not in _File.model_fields}))
    if len(set(file.seeds)) < len(file.seeds):
        raise UsageError(f"{path}: seeds lists a seed twice, which would count one run as two.")

    if isinstance(file.base, str):
        base_path = path.parent / Path(file.base).expanduser()
        base = config_file.read_mapping(base_path)
        config_file.to_config(base, functools.partial(config_file.locate, base_path))
    else:
        base = config_file.with_keys({}, _dotted(file.base or {}))
    settings = {}
    for name, own in _expand(file, path).items():
        keys = [*_dotted(file.overrides), *typed, *own]
        if reserved := {"seed", "run_dir"} & dict(keys).keys():
            raise UsageError(f"The sweep sets each run's {min(reserved)}. Give the sweep seeds=[...] or run_dir=.")
        if both := dict(typed).keys() & dict(own).keys():
            raise UsageError(f"{min(both)} is what the setting {name!r} varies, so it cannot be set for every run.")
        config = config_file.to_config(config_file.with_keys(base, keys), functools.partial(_source, path, name))
        settings[name] = inherit(config.model_copy(update={"run_dir": None}))

    if file.baseline not in (None, "null", *settings):
        raise UsageError(f"{path}: baseline={file.baseline!r} is no setting. {suggest(file.baseline, settings)}")
    layers = {name: config.model.moe for name, config in settings.items() if config.model.moe}
    dropless = (name for name, moe in layers.items() if moe.capacity_factor is None)
    factors = {*file.eval_capacity_factors, *(moe.capacity_factor for moe in layers.values())}
    return Sweep(
        name=path.stem,
        run_dir=file.run_dir or f"runs/{path.stem}",
        settings=settings,
        seeds=file.seeds,
        baseline=file.baseline if file.baseline in settings else next(dropless, next(iter(settings))),
        eval_capacity_factors=sorted(factor for factor in factors if factor is not None),
    )
