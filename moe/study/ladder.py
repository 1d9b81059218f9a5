"""A sweep's whole folder: a study at each size, and what tuning found. Without sizes, there is one study."""

import dataclasses
import json
from collections.abc import Mapping
from typing import NamedTuple

from moe.config.keys import Tree, flatten
from moe.config.loading import to_config
from moe.config.overrides import dotted
from moe.config.schema import Config
from moe.routing.capacity import DROPLESS, capacity_name
from moe.runs.folder import Row
from moe.study import tuning
from moe.study.folder import MEASURES, Manifest, Measure, Setting, SweepFolder, run_at, tuning_loss
from moe.study.results import AT_TRAINING, EVALUATIONS, Run, Study, read_run
from moe.study.sweep_file import TUNING_SEED, Cost


class Tuned(NamedTuple):
    setting: str
    size: str | None
    search: tuning.Search
    losses: list[float | None]  # At each point of the grid: infinite if it diverged, None if it is still to do.
    left_out: list[str]  # A sentence for each point that stopped the grid from widening.


def _keys(config: Config) -> Tree:
    """Returns a config's dotted keys, with each option of a part as a key of its own."""
    keys: Tree = {}
    for key, value in flatten(config).items():
        keys |= dict(dotted(value, f"{key}.")) if key.endswith("options") else {key: value}
    return keys


def _cell(config: Config, key: str) -> object:
    """Returns a key's value for a CSV file. The key may lie inside any mapping, as the weight of a source does."""
    value: object = config.model_dump(mode="json")
    for name in key.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return json.dumps(value) if isinstance(value, dict | list) else value


@dataclasses.dataclass(frozen=True)
class Ladder:
    name: str
    baseline: str
    cost: Cost
    measure: Measure
    studies: dict[str | None, Study]  # By size.
    tunings: list[Tuned]
    undecided: dict[tuple[str, str | None], list[str]]  # The keys that a setting at a size awaits from tuning.

    @property
    def has_sizes(self) -> bool:
        return None not in self.studies

    @property
    def settings(self) -> list[str]:
        return list(dict.fromkeys(name for study in self.studies.values() for name in study.configs))

    @property
    def evaluations(self) -> dict[str, str]:
        """The capacities to report, with their titles. Where no run has a capacity, one says all."""
        at = self.measure.at
        differ = any(run.row[at(AT_TRAINING)] != run.row.get(at(DROPLESS)) for run in self.finished())
        return dict(list(EVALUATIONS.items())[: 1 + differ])

    def finished(self) -> list[Run]:
        return [run for study in self.studies.values() for run in study.finished()]

    def _varied(self) -> dict[tuple[str, str | None], Row]:
        """Returns, for each setting at each size, the keys that are tuned or differ between runs."""
        configs = {(name, size): c for size, study in self.studies.items() for name, c in study.configs.items()}
        keys = list(map(_keys, configs.values()))

        def varies(key: str) -> bool:
            is_of_experts = f"{key}.".startswith("model.moe.")  # A dense model has no say in those.
            return len({repr(own.get(key)) for own in keys if not (is_of_experts and "model.moe" in own)}) > 1

        columns = [*filter(varies, dict.fromkeys(key for own in keys for key in own))]
        columns += [key for tuned in self.tunings for key in tuned.search.grid]
        return {
            cell: {key: None if key in self.undecided[cell] else _cell(config, key) for key in columns}
            for cell, config in configs.items()
        }

    def table(self) -> list[Row]:
        """Returns the rows of `results.csv`: one for each reported run, all with the same columns."""
        varied = self._varied()
        rows = [
            run.row | ({"size": size} if size else {}) | varied[run.setting, size]
            for size, study in self.studies.items()
            for run in study.runs
        ]
        found = (name for row in sorted(rows, key=len, reverse=True) for name in row)
        first = ["setting", *["size"] * self.has_sizes, "seed", "status", self.measure.column]
        columns = dict.fromkeys([*first, *found, "error"])
        return [columns | row for row in rows]


def _read_study(folder: SweepFolder, manifest: Manifest, settings: Mapping[str, Setting]) -> Study:
    configs = {name: to_config(setting.config) for name, setting in settings.items()}
    measure = MEASURES[manifest.measure]

    def run(name: str, seed: int) -> Run:
        pending, setting = Run(name, seed, configs[name], measure=measure), settings[name]
        if setting.awaits:
            return pending
        return read_run(pending, run_at(folder.path / "runs" / setting.folder, seed), manifest.tasks)

    return Study(
        command=manifest.command,
        baseline=manifest.baseline,
        seeds=manifest.seeds,
        capacities=[*map(capacity_name, manifest.eval_capacity_factors), DROPLESS],
        configs=configs,
        runs=[run(name, seed) for name in settings for seed in manifest.seeds],
        branch_at=manifest.branch_at,
        measure=measure,
        margin=manifest.margin,
    )


def read_ladder(folder: SweepFolder) -> Ladder:
    manifest = folder.manifest()
    measure = MEASURES[manifest.measure]
    by_size: dict[str | None, dict[str, Setting]] = dict(manifest.sizes.items()) or {None: manifest.settings}
    tunings = [
        Tuned(
            own.setting,
            own.size,
            tuning.Search(own.grid, own.best),
            [tuning_loss(run_at(folder.path / "tuning" / name, TUNING_SEED), measure) for name in own.folders],
            own.left_out,
        )
        for own in manifest.tunings
    ]
    return Ladder(
        name=manifest.name,
        baseline=manifest.baseline,
        cost=manifest.cost,
        measure=measure,
        studies={size: _read_study(folder, manifest, settings) for size, settings in by_size.items()},
        tunings=tunings,
        undecided={(name, size): own.awaits for size, settings in by_size.items() for name, own in settings.items()},
    )
