"""Puts any runs and sweeps together as if one sweep had made them."""

import collections
import dataclasses
import math
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from moe.buckets.mirror import address, local_path
from moe.config.schema import Config
from moe.errors import UsageError, first_of
from moe.files import is_url
from moe.routing.capacity import DROPLESS
from moe.runs.folder import RunFolder
from moe.study.folder import BITS_PER_BYTE, NATS_PER_TOKEN, Measure, SweepFolder
from moe.study.ladder import Ladder, read_ladder
from moe.study.results import Run, Study, read_run
from moe.study.sweep_file import MARGIN
from moe.study.varied import recipe, varied_keys
from moe.study.verdicts import names


@dataclasses.dataclass(eq=False)
class _Setting:
    """Runs that differ in their seed alone. Until the setting has a name, each run's `setting` is where it came from.

    Attributes:
      path: The parts of a name that no other has. The last alone is used, if that is enough.
      is_named: Whether a sweep defined it.
    """

    path: tuple[str, ...]
    runs: list[Run]
    size: str | None = None
    awaits: list[str] = dataclasses.field(default_factory=list)
    is_named: bool = False

    @property
    def example(self) -> Run:
        """A run that knows its data, if any does."""
        return max(self.runs, key=lambda run: bool(run.hashes))

    @property
    def standing(self) -> tuple[bool, bool]:
        """Where two turn out to be one, that of higher standing gives the name and the size."""
        return self.is_named, self.size is not None

    def lacks_seeds_of(self, other: "_Setting") -> bool:
        return {run.seed for run in self.runs}.isdisjoint(run.seed for run in other.runs)


def is_sweep(folder: Path) -> bool:
    return (folder / "sweep.json").exists()


def _holds_results(folder: Path) -> bool:
    return is_sweep(folder) or (folder / "run.json").exists()


def find(place: str | Path) -> list[Path]:
    """Returns the local folder of a run or a sweep. Any other folder stands for those right inside it."""
    path = local_path(place)
    if not path.is_dir():
        advice = " In a bucket, name each run, and not the folder that holds them." * is_url(str(place))
        raise UsageError(f"There is no run and no sweep at {place}. Give the run_dir of one.{advice}")
    if found := [path] if _holds_results(path) else sorted(filter(_holds_results, path.iterdir())):
        return found
    raise UsageError(
        f"{place} is no run's and no sweep's folder: it has neither run.json nor sweep.json, and nor has any folder in "
        "it. Give the run_dir of a run or of a sweep."
    )


def _place(folder: Path) -> PurePosixPath:
    """Returns the whole path or URL of a folder, to make names of."""
    return PurePosixPath(address(folder.resolve()).encode(errors="replace").decode())


def title(folders: Sequence[Path]) -> str:
    own = list(dict.fromkeys(_place(folder).name for folder in folders))
    return first_of(own) if len(own) > 4 else ", ".join(own)


def _placeless(config: Config) -> Config:
    """Returns the config without the keys that always differ. The data's hash covers the date."""
    data = config.data.model_copy(update={"date": None})
    return config.model_copy(update={"run_dir": None, "seed": 0, "data": data})


def _placed(run: Run) -> Config:
    """Returns the run's config with its folder, which thus gets a column in `results.csv`."""
    return run.config.model_copy(update={"run_dir": run.folder and address(run.folder)})


def _of_run(folder: Path) -> _Setting:
    config, place = RunFolder(folder).config(), _place(folder)
    run = read_run(Run(str(place), config.seed, _placeless(config), measure=NATS_PER_TOKEN), folder, in_sweep=False)
    return _Setting(place.parts, [run])


def _of_sweep(sweep: Ladder, place: PurePosixPath) -> Iterator[_Setting]:
    for size, study in sweep.studies.items():
        for name, config in study.configs.items():
            runs = [run for run in study.runs if run.setting == name]
            # An old sweep lists its keys as they were typed, and a run has them filled in.
            stored = (RunFolder(run.folder).config() for run in runs if run.folder and run.history)
            own = _placeless(next(stored, config))
            runs = [dataclasses.replace(run, setting=str(place), config=own) for run in runs]
            yield _Setting((*place.parts, name), runs, size, sweep.undecided[name, size], is_named=True)


def _is_copy(run: Run, other: Run) -> bool:
    """Returns whether two runs are the same to the last bit, as with a baseline that two sweeps share."""
    if (run.seed, run.hashes, len(run.history)) != (other.seed, other.hashes, len(other.history)):
        return False
    rows = zip(run.history, other.history, strict=True)
    return all(own.get("loss") == theirs.get("loss") for own, theirs in rows) and run.config == other.config


def _without_copies(settings: Sequence[_Setting]) -> tuple[list[_Setting], list[str]]:
    """Returns the settings with each run once, and the places of the copies. A sweep's run knows more, and stays."""
    kept: list[Run] = []
    copies = []
    for setting in sorted(settings, key=lambda own: own.standing, reverse=True):
        own = [run for run in setting.runs if not any(_is_copy(run, other) for other in kept)]
        copies += [run.setting for run in setting.runs if not any(run is other for other in own)]
        setting.runs = own
        kept += own
    return [setting for setting in settings if setting.runs], copies


def _merged(settings: Sequence[_Setting], key: Callable[[_Setting], object]) -> list[_Setting]:
    """Adds each setting to the first one with the same key that lacks its seeds."""
    merged: list[tuple[object, _Setting]] = []
    for setting in settings:
        own = key(setting)
        alike = (other for theirs, other in merged if theirs == own and other.lacks_seeds_of(setting))
        if (home := next(alike, None)) is None:
            merged.append((own, setting))
            continue
        home.runs += setting.runs
        if setting.standing > home.standing:
            home.path, home.size, home.is_named = setting.path, setting.size, True
    return [setting for _, setting in merged]


def _give_sizes(settings: Sequence[_Setting]) -> None:
    """Beside a ladder, a setting without a size gets that of the nearest setting: by keys, and then by steps."""

    def distance(own: Config, other: Config) -> tuple[int, float]:
        return len(varied_keys([own, other])), abs(math.log(own.train.steps / other.train.steps))

    sized = [setting for setting in settings if setting.size]
    for setting in settings:
        if sized and not setting.size:
            distances = {other: distance(setting.example.config, other.example.config) for other in sized}
            setting.size = min(distances, key=distances.__getitem__).size


def _common_path(setting: _Setting) -> tuple[str, ...]:
    """Returns the path of several seeds' folders: a/b for a/b-s0 and a/b-s1, or for a/b/seed-0 and a/b/seed-1."""
    stems = {
        re.sub(rf"[-_./]+(seed[-_=]?|s)?0*{run.seed}$|(?<![a-z])(seed[-_=]?|s)0*{run.seed}[-_]", "", run.setting)
        for run in setting.runs
    }
    if len(stems) == 1 and (parts := PurePosixPath(*stems).parts):
        return parts
    return (*setting.path[:-1], f"{setting.path[-1]} and {len(setting.runs) - 1} more")


def _names(settings: Sequence[_Setting]) -> dict[_Setting, str]:
    """Names each setting by the shortest end of its path that no other of the same size has."""
    for setting in settings:
        if not setting.is_named and len(setting.runs) > 1:
            path = _common_path(setting)
            setting.path = setting.path if any(other.path == path for other in settings) else path

    def name(path: tuple[str, ...]) -> str:
        sizes = {own.size for own in settings if own.path == path}
        others = [own.path for own in settings if own.path != path and own.size in sizes]
        ends = ("/".join(path[-parts:]) for parts in range(1, len(path) + 1))
        is_free = (end for end in ends if not any(f"/{'/'.join(other)}".endswith(f"/{end}") for other in others))
        return next(is_free, "/".join(path))

    return {setting: name(setting.path) for setting in settings}


def _measure(settings: Sequence[_Setting], sweeps: Sequence[Ladder]) -> Measure:
    rows = (row for setting in settings for run in setting.runs for row in run.history if row.get("val_loss"))
    has_bytes = all(row.get(BITS_PER_BYTE.column) for row in rows)
    return BITS_PER_BYTE if has_bytes and all(own.measure == BITS_PER_BYTE for own in sweeps) else NATS_PER_TOKEN


def _notes(named: Mapping[_Setting, str], copies: Sequence[str]) -> list[str]:
    notes = []
    if copies:
        where = first_of([PurePosixPath(place).name for place in dict.fromkeys(copies)])
        notes.append(f"What is given twice counts once: see {where}.")
    first: dict[tuple[str, str | None], str] = {}
    for setting, name in named.items():
        if (other := first.setdefault((recipe(setting.example), setting.size), name)) != name and not setting.is_named:
            notes.append(
                f"{names([name])} repeats seeds of {names([other])}, with no key changed that decides a result. "
                "It stands apart, and adds no seed to it."
            )
    return notes


def read_folders(given_folders: Sequence[Path]) -> Ladder:
    """Returns the runs of all folders, grouped into settings. The first folder gives the baseline."""
    folders = list({folder.resolve(): folder for folder in given_folders}.values())
    sweeps = {folder: read_ladder(SweepFolder(folder)) for folder in folders if is_sweep(folder)}
    if len(folders) == len(sweeps) == 1:
        return sweeps[folders[0]]
    given = [
        setting
        for folder in folders
        for setting in (_of_sweep(sweeps[folder], _place(folder)) if folder in sweeps else [_of_run(folder)])
    ]
    # A ladder's law needs the baseline at every size, which a run has not.
    leader = min(folders, key=lambda folder: not (folder in sweeps and sweeps[folder].has_sizes))
    path = (*_place(leader).parts, *([sweeps[leader].baseline] if leader in sweeps else []))
    anchor = next(setting.example for setting in given if setting.path == path)

    settings, copies = _without_copies(given)
    times = collections.Counter(folder.resolve() for folder in given_folders)
    copies += [str(_place(folder)) for folder in folders if times[folder.resolve()] > 1]
    # Equal configs go first, so that runs on two machines at the same seeds make a setting for each machine.
    settings = _merged(settings, lambda own: (own.example.config, recipe(own.example)))
    settings = _merged(settings, lambda own: recipe(own.example))
    _give_sizes(settings)
    named, measure = _names(settings), _measure(settings, list(sweeps.values()))
    baseline = next(name for own, name in named.items() if any(_is_copy(anchor, run) for run in own.runs))
    studies = [study for sweep in sweeps.values() for study in sweep.studies.values()]

    def study(size: str | None) -> Study:
        own = {name: setting for setting, name in named.items() if setting.size == size}
        runs = [
            dataclasses.replace(run, setting=name, config=_placed(run), measure=measure)
            for name, setting in own.items()
            for run in sorted(setting.runs, key=lambda run: run.seed)
        ]
        return Study(
            command=shlex.join(["moe", "report", *map(address, given_folders)]),
            baseline=baseline,
            seeds=sorted({run.seed for run in runs}),
            capacities=[*dict.fromkeys(c for study in studies for c in study.capacities if c != DROPLESS), DROPLESS],
            configs={name: setting.example.config for name, setting in own.items()},
            runs=runs,
            branch_at=None,
            measure=measure,
            margin=next((study.margin for study in studies if study.measure == measure), MARGIN),
        )

    return Ladder(
        name=title(folders),
        baseline=baseline,
        cost=sweeps[leader].cost if leader in sweeps else "flops",
        measure=measure,
        studies={size: study(size) for size in dict.fromkeys(setting.size for setting in settings)},
        tunings=[],
        undecided={(name, setting.size): setting.awaits for setting, name in named.items()},
        notes=_notes(named, copies),
    )
