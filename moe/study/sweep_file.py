"""Reads and checks a sweep's keys, and makes a config of them for each setting at each size."""

import collections
import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from pydantic import Field

from moe.config import yaml_text
from moe.config.capacity import capacities, final_capacity, is_overruled
from moe.config.keys import Count, Natural, Number, Positive, Section, Text, Tree
from moe.config.loading import to_config
from moe.config.overrides import Changes, dotted, gives_length, with_keys
from moe.config.schema import Config, ResolvedConfig
from moe.data.dataset import Dataset
from moe.errors import UsageError, suggest
from moe.runtime import versions
from moe.sources.dataset import OpenData, remembering
from moe.study.tuning import Grid, Point, middle
from moe.training.resolving import resolve

MARGIN = 0.01  # The gap in held-out loss within which two settings count as equivalent.
TUNING_SEED = 1000

Cost = Literal["flops", "busiest_flops", "seconds"]
Place = tuple[str, str | None]  # A setting and a size.
Name = Annotated[Text, Field(max_length=200)]
MAX_RUNS = 10_000
_ALL = "all"


class TaskOptions(Section):
    """The options of a sweep's benchmarks, which are the flags of `moe eval --tasks`."""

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
    tune_sizes: list[Text] = []  # noqa: RUF012
    seeds: Annotated[list[Natural], Field(min_length=1)] = [0, 1, 2]  # noqa: RUF012
    baseline: Text | None = None
    eval_capacity_factors: list[Positive | None] = []  # noqa: RUF012
    margin: Positive = MARGIN
    cost: Cost | None = None
    tasks: list[Text] = []  # noqa: RUF012
    task_options: TaskOptions = TaskOptions()
    branch_at: Count | None = None
    trunk: Tree = {}  # noqa: RUF012
    run_dir: Text | None = None

    @pydantic.field_validator("settings", "sizes", mode="before")
    @classmethod
    def _name_alone(cls, named: object) -> object:
        """Reads a name with nothing under it as the base config."""
        return {name: keys or {} for name, keys in named.items()} if isinstance(named, dict) else named

    @pydantic.field_validator("tune_settings", "tune_sizes", "tasks", mode="before")
    @classmethod
    def _one_name(cls, names: object) -> object:
        return [names] if isinstance(names, str) else names


class SweepFile:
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
        self._check_together(keys)
        return keys

    def _check_together(self, keys: SweepKeys) -> None:
        if not (keys.settings or keys.grid or keys.sizes or keys.tune):
            raise UsageError(f"{self} has neither settings nor a grid. To train one config, use moe train.")
        if len(set(keys.seeds)) < len(keys.seeds):
            raise UsageError(f"{self}: seeds lists a seed twice, which would count one run as two.")
        needs = {
            "trunk": "branch_at",
            "tune_settings": "tune",
            "tune_sizes": "tune",
            "task_options": "tasks",
            "cost": "sizes",
        }
        for key, other in needs.items():
            if getattr(keys, key) != getattr(SweepKeys(), key) and not getattr(keys, other):
                raise UsageError(f"{self.locate(key)}: {key} needs {other}, and has no effect without it.")
        for size in set(keys.tune_sizes) - keys.sizes.keys():
            hint = suggest(size, keys.sizes) if keys.sizes else "The sweep has none."
            raise UsageError(f"{self.locate('tune_sizes')}: tune_sizes has {size!r}, which is no size. {hint}")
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


class _DataCache:
    """Opens each dataset once. A plan is pickled between processes, and leaves the datasets behind."""

    def __init__(self) -> None:
        self._open = remembering()

    def __call__(self, config: Config) -> Dataset:
        return self._open(config)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _DataCache, ()


@dataclasses.dataclass(frozen=True)
class Cell:
    """A setting at a size, whose config may yet depend on tuning.

    Attributes:
      size: None in a sweep without sizes.
      grid: The keys of `tune` that neither the size nor the setting gives a value.
      shared: What changes `base` before the setting's `own` keys do, in order. Tuned values go in first.
      trunk: Its config and last step.
    """

    setting: str
    size: str | None
    grid: Grid
    base: Tree
    shared: list[Changes]
    own: Changes
    file: SweepFile
    open_data: OpenData
    trunk: tuple[Config, int] | None = None

    def __str__(self) -> str:
        return f"Setting {self.setting!r}" + (f" at size {self.size!r}" if self.size else "")

    @property
    def place(self) -> Place:
        return self.setting, self.size

    def config_at(self, point: Point) -> ResolvedConfig:
        """Returns the config with these tuned values. Its `seed` and `run_dir` are set later, for each run."""
        tree = functools.reduce(_with_config_keys, [list(point.items()), *self.shared, self.own], self.base)
        config = to_config(tree, functools.partial(self.file.locate_in_setting, self.setting, self.size))
        try:
            if "model.moe.capacity_factor" in dict(self.own) and is_overruled(config):
                raise UsageError(
                    "its model.moe.capacity_factor never applies, since train.capacity_schedule begins at 0. Vary the "
                    "schedule instead."
                )
            return resolve(config.model_copy(update={"run_dir": None}), self.trunk, self.open_data)
        except UsageError as error:
            raise UsageError(f"{self}: {error}") from error

    @functools.cached_property
    def config(self) -> ResolvedConfig:
        """The config with the middle of the grid in place of what tuning will find."""
        return self.config_at(middle(self.grid))


@dataclasses.dataclass(frozen=True)
class Sweep:
    name: str
    run_dir: str
    keys: SweepKeys
    cells: list[Cell]
    baseline: str
    tuners: dict[Place, Place]  # For each cell with a grid, the one whose tuning gives it its values.
    eval_capacity_factors: list[float]  # Dropless goes without saying.
    trunk: ResolvedConfig | None = None

    def followers(self, tuner: Cell) -> list[Cell]:
        """Returns the cells that take their values from the tuning of this one. If it tunes, it is among them."""
        return [cell for cell in self.cells if self.tuners.get(cell.place) == tuner.place]


class _Setting(NamedTuple):
    own: Changes
    by_size: dict[str | None, Changes]  # The sizes that it runs at, each with any further keys.


def _with_config_keys(tree: Tree, changes: Changes) -> Tree:
    if reserved := {"seed", "run_dir"} & dict(changes).keys():
        raise UsageError(f"The sweep sets each run's {min(reserved)}. Give the sweep seeds=[...] or run_dir=.")
    return with_keys(tree, changes)


def _sizes_of(name: str, given: object, keys: SweepKeys, file: SweepFile) -> dict[str | None, Changes]:
    if given is None:
        return {size: [] for size in keys.sizes} or {None: []}
    place = f"{file.locate(f'settings.{name}.sizes')}: the setting {name!r}"
    if not keys.sizes:
        raise UsageError(f"{place} names sizes, and the sweep has none.")
    named = dict.fromkeys(map(str, given)) if isinstance(given, list) else given
    if not named or not isinstance(named, dict) or not all(isinstance(own or {}, dict) for own in named.values()):
        raise UsageError(f"{place} has sizes={given!r:.60}. Give a list of sizes, or config keys under each.")
    for size in named.keys() - keys.sizes.keys():
        raise UsageError(f"{place} names the unknown size {size!r}. {suggest(size, keys.sizes)}")
    return {size: list(dotted(own or {})) for size, own in named.items()}


def _labelled(key: str, values: Sequence[object]) -> list[tuple[str, object]]:
    """Names each value of a key in the grid. Reports show the names, so a value's number stands in for its secrets."""
    shown = (versions.shareable(key, value, f"[{place}]") for place, value in enumerate(values, 1))
    labels = (own if isinstance(own, str) else json.dumps(own, default=str) for own in shown)
    return list(zip(labels, values, strict=True))


def _expand(keys: SweepKeys, file: SweepFile) -> dict[str, _Setting]:
    """Returns every named setting at every point of the grid."""
    cells = max(1, len(keys.settings)) * max(1, len(keys.sizes)) * math.prod(map(len, keys.grid.values()))
    trials = math.prod(map(len, keys.tune.values())) if keys.tune else 0
    if cells * len(keys.seeds) + trials * (cells if keys.tune_settings else max(1, len(keys.sizes))) > MAX_RUNS:
        raise UsageError(f"{file} makes more than the limit of {MAX_RUNS:,} runs. Split it into several sweeps.")
    short = [key.rpartition(".")[2] for key in keys.grid]
    titles = short if len(set(short)) == len(short) else list(keys.grid)
    expanded: dict[str, _Setting] = {}
    for name, tree in (keys.settings or {"": {}}).items():
        own = list(dotted({key: value for key, value in tree.items() if key != "sizes"}))
        by_size = _sizes_of(name, tree.get("sizes"), keys, file)
        if both := [key for key, _ in itertools.chain(own, *by_size.values()) if key in keys.grid]:
            raise UsageError(f"{file}: {both[0]} is set by the setting {name!r} and by the grid. Keep one.")
        for point in itertools.product(*itertools.starmap(_labelled, keys.grid.items())):
            coordinates = [f"{title}={shown}" for title, (shown, _) in zip(titles, point, strict=True)]
            values = {key: value for key, (_, value) in zip(keys.grid, point, strict=True)}
            label = ", ".join([name, *coordinates] if name else coordinates) or "base"
            if label in expanded:
                raise UsageError(f"{file}: the setting {label!r} comes up twice.")
            # The setting comes last, so that `model.moe: null` stays dense under a grid of expert keys.
            expanded[label] = _Setting([*dotted(values), *own], by_size)
    return expanded


def _base(keys: SweepKeys, file: SweepFile) -> Tree:
    if not isinstance(keys.base, str):
        return with_keys({}, dotted(keys.base or {}))
    path = file.folder / Path(keys.base).expanduser()
    base = yaml_text.read_mapping(path)
    to_config(base, functools.partial(yaml_text.locate, path))
    return base


def _in_both(some: Changes, others: Changes) -> str | None:
    if gives_length(some) and gives_length(others):
        return "The length of a run"
    return min(dict(some).keys() & dict(others).keys(), default=None)


def _gives(changes: Changes, key: str) -> bool:
    """Returns whether the changes set a key, or replace all that holds it, as `model.moe: null` does."""
    return any(key == given or (key.startswith(f"{given}.") and value not in ("", {})) for given, value in changes)


def _cells(
    keys: SweepKeys, file: SweepFile, base: Tree, typed: Changes, trunk: Config | None, open_data: OpenData
) -> Iterator[Cell]:
    settings = _expand(keys, file)
    if both := _in_both(typed, list(keys.tune.items())):
        raise UsageError(f"{both} is what the sweep tunes, so it cannot be set for every run. Add tune=null.")
    for size, tree in keys.sizes.items() or [(None, {})]:
        of_size = list(dotted(tree))
        if both := _in_both(typed, of_size):
            raise UsageError(f"{both} is what the size {size!r} sets, so it cannot be set for every run.")
        for name, setting in settings.items():
            if size not in setting.by_size:
                continue
            own = [*setting.own, *setting.by_size[size]]
            if both := _in_both(typed, own):
                raise UsageError(f"{both} is what the setting {name!r} varies, so it cannot be set for every run.")
            if both := _in_both(setting.own, of_size):
                raise UsageError(
                    f"{file}: {both} is set by the size {size!r}, and for all sizes by the setting {name!r}. Give "
                    "the setting a value for each size, under its own sizes."
                )
            if trunk and "model.moe.capacity_factor" in dict(own):  # As in any branch, that ends the trunk's schedule.
                own = [("train.capacity_schedule", None), *own]
            grid = {key: sorted(values) for key, values in keys.tune.items() if not _gives([*of_size, *own], key)}
            start = (trunk, keys.branch_at) if trunk and keys.branch_at else None
            yield Cell(name, size, grid, base, [of_size, typed], own, file, open_data, start)


def _baseline(keys: SweepKeys, file: SweepFile, cells: list[Cell]) -> str:
    names = dict.fromkeys(cell.setting for cell in cells)
    if keys.baseline not in (None, "null", *names):
        raise UsageError(f"{file}: baseline={keys.baseline!r} is no setting. {suggest(keys.baseline, names)}")
    layered = [cell for cell in cells if cell.config.model.moe]
    dropless = (cell.setting for cell in layered if capacities(cell.config, keys.branch_at or 0) == [None])
    baseline = keys.baseline if keys.baseline in names else next(dropless, cells[0].setting)
    if missing := keys.sizes.keys() - {cell.size for cell in cells if cell.setting == baseline}:
        raise UsageError(f"{file}: the baseline {baseline!r} must run at every size, and lacks {min(missing)!r}.")
    return baseline


def _tuners(keys: SweepKeys, file: SweepFile, cells: list[Cell], baseline: str) -> dict[Place, Place]:
    names = dict.fromkeys(cell.setting for cell in cells)
    asked = list(names) if keys.tune_settings == [_ALL] else keys.tune_settings
    for name in set(asked) - names.keys():
        raise UsageError(f"{file}: tune_settings has {name!r}, which is no setting. {suggest(name, [*names, _ALL])}")
    grids = {cell.place: cell.grid for cell in cells}

    def tuner(cell: Cell) -> Place:
        setting = cell.setting if cell.setting in asked else baseline
        is_carried = keys.tune_sizes and cell.size not in keys.tune_sizes
        size = keys.tune_sizes[-1] if is_carried else cell.size
        if lacking := cell.grid.keys() - grids.get((setting, size), {}).keys():
            source = f"{setting!r} at size {size!r}" if is_carried else "the baseline"
            fix = "add its size to tune_sizes" if is_carried else "add it to tune_settings"
            raise UsageError(
                f"{cell} would take {min(lacking)} from {source}, which does not tune it. Give the setting a value, "
                f"or {fix}."
            )
        return setting, size

    tuners = {cell.place: tuner(cell) for cell in cells if cell.grid}
    for key in keys.tune.keys() - {key for cell in cells for key in cell.grid}:
        raise UsageError(f"{file.locate(f'tune.{key}')}: no run is left to tune {key}, since each has its own value.")
    return tuners


def _is_of_the_sweep(key: str) -> bool:
    return key in SweepKeys.model_fields or key.startswith("task_options.")


def load_sweep(
    source: str | Path | Mapping[str, Any],
    changes: Changes | None = None,
    kept_keys: Callable[[str], Changes] = lambda run_dir: [],
) -> Sweep:
    """Reads a sweep from a file or a mapping, and resolves the config of each setting.

    Args:
      changes: Each is to a key of the sweep, such as `seeds`, or else to a config key of every run.
      kept_keys: Gives the config keys that the sweep's folder keeps for all its runs, unless they are overridden.
    """
    file = SweepFile(source)
    keys = file.read([(key, value) for key, value in changes or [] if _is_of_the_sweep(key)])
    typed = list(dotted({key: value for key, value in changes or [] if not _is_of_the_sweep(key)}))
    run_dir = keys.run_dir or f"runs/{file.name}"
    base = _base(keys, file)
    is_dated = (base.get("data") or {}).get("date") is not None
    base = with_keys(base, [pair for pair in kept_keys(run_dir) if not (is_dated and pair[0] == "data.date")])
    base = _with_config_keys(base, list(dotted(keys.overrides)))
    trunk, open_data = None, _DataCache()
    if keys.branch_at:
        trunk = Cell("trunk", None, {}, base, [typed, list(dotted(keys.trunk))], [], file, open_data).config
    cells = list(_cells(keys, file, base, typed, trunk, open_data))
    baseline = _baseline(keys, file, cells)
    factors = {*keys.eval_capacity_factors, *(final_capacity(cell.config) for cell in cells)}
    return Sweep(
        name=file.name,
        run_dir=run_dir,
        keys=keys,
        cells=cells,
        baseline=baseline,
        tuners=_tuners(keys, file, cells, baseline),
        eval_capacity_factors=sorted(factor for factor in factors if isinstance(factor, float)),
        trunk=trunk,
    )
