"""The runs of a sweep, each checked before any starts."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax

from moe import sharding
from moe.config.building import build_corpus, mesh_shape
from moe.config.capacity import final_capacity
from moe.config.schema import Config, ResolvedConfig
from moe.data import history
from moe.data.corpus import Corpus
from moe.data.dataset import Dataset
from moe.data.tokenizer import are_alike
from moe.errors import UsageError, warn
from moe.evaluation import tasks
from moe.evaluation.leaks import leak_of_run
from moe.layers.finding import moe_layers
from moe.model.cost import size
from moe.model.interface import Model
from moe.routing.capacity import Capacity
from moe.sources import dataset
from moe.sources.corpus import trained_before
from moe.sources.dataset import OpenData
from moe.sources.warm_start import WarmStart, check_tokenizer
from moe.study import identity, tuning
from moe.study.folder import (
    MOST_CRASHES,
    Job,
    Plan,
    SweepFolder,
    Tasks,
    Trunk,
    Tuning,
    read_result,
    run_at,
    tuning_loss,
)
from moe.study.sweep_file import Cell, Sweep
from moe.study.sweep_keys import TUNING_SEED, SweepKeys
from moe.study.tuning import Point
from moe.training import branch
from moe.training.building import Parts, build
from moe.training.hooks import named_callbacks
from moe.training.optimizer import build_optimizer
from moe.training.schedule import jump_in_rate


def _checked_parts(config: Config, cards: Sequence[str], open_data: OpenData, built: dict[str, Parts]) -> Parts:
    """Builds a run as the trainer would, for the devices that it will get.

    `built` gains the parts, since most tuned values change only the optimizer.
    """
    platform = "gpu" if cards else "cpu"
    devices = min(len(cards), config.mesh.fewest_devices) if cards else jax.device_count()
    shape = mesh_shape(config.mesh, devices, platform)
    named_callbacks(config)
    keys = f"{shape} {config.model_dump_json(exclude={'optimizer'})}"
    if parts := built.get(keys):
        return parts._replace(optimizer=build_optimizer(config, parts.model.split(parts.model.abstract)[0]))
    with jax.sharding.use_abstract_mesh(sharding.abstract_mesh(shape)):
        parts = built[keys] = build(config, platform, open_data)
    leak_of_run(config, parts.model.abstract)  # Calls the user's own parts.
    return parts


def _opener(before: Callable[[Config], Path | None]) -> OpenData:
    """Returns what opens each setting's data, given the history of the runs `before` it."""

    def open_corpus(config: Config) -> Corpus:
        corpus = build_corpus(config, trained_before=before(config))
        if corpus.held_out.text_bytes is None:
            raise UsageError("The report compares bits per byte, so token files need their data.tokenizer.")
        return corpus

    return dataset.remembering(functools.partial(dataset.open_data, open_corpus=open_corpus))


def _starting_weights(config: Config, parts: Parts, seeds: Sequence[int]) -> object:
    if config.branch_from:
        trunk = branch.checked_trunk(config)
        check_tokenizer("branch_from", trunk, parts.data.tokenizer_file)
        if list(seeds) != [config.seed]:
            raise UsageError(
                f"branch_from goes on with one seed, so set seeds=[{config.seed}]. For a trunk per seed, use branch_at."
            )
        return identity.of_start(trunk, None)
    if config.init_from:
        return identity.of_start(None, WarmStart(config, parts.model.abstract, parts.data.tokenizer_file))
    return None


def _capacities(config: Config, model: Model, sweep: Sweep) -> list[Capacity]:
    layers = moe_layers(model)
    if not layers:
        return [None]
    capacities: list[Capacity] = [*sweep.eval_capacity_factors, final_capacity(config)]
    if not layers[0].router_traits.experts_choose:
        capacities.append(None)
    return list(dict.fromkeys(capacities))


def _at_seed(config: ResolvedConfig, folder: Path, seed: int) -> ResolvedConfig:
    return config.model_copy(update={"seed": seed, "run_dir": str(run_at(folder, seed))})


def _steps_before(config: Config) -> int:
    return branch.find_trunk(config).step if config.branch_from else 0


def _tasks(keys: SweepKeys) -> Tasks | None:
    if not keys.tasks:
        return None
    options = keys.task_options
    content = tasks.digest(keys.tasks, options.include_path)
    asked = options.model_dump_json(exclude_defaults=True, exclude={"include_path", "batch_size"})
    return Tasks(
        names=keys.tasks, options=options, digest=hashlib.sha256(f"{content}{asked}".encode()).hexdigest()[:12]
    )


class _SharedTrunk:
    def __init__(self, sweep: Sweep, config: ResolvedConfig, step: int, cards: Sequence[str]) -> None:
        self._config = config
        self._step = step
        try:
            if step > config.train.steps:
                raise UsageError(f"branch_at={step} is past its train.steps={config.train.steps}.")
            if config.branch_from and step <= (first := branch.find_trunk(config).step):
                raise UsageError(f"branch_at={step} is not past step {first}, where its branch_from begins.")
            parts = _checked_parts(config, cards, _opener(trained_before), {})
            start = _starting_weights(config, parts, sweep.keys.seeds)
        except UsageError as error:
            raise UsageError(f"The trunk: {error}") from error
        self._data = parts.data
        own = parts.data.corpus.history if parts.data.corpus else None
        self.history = history.merged(list(filter(None, (own, trained_before(config)))))
        self._inputs = identity.inputs_of(config, parts.data, start)
        self.fingerprint = identity.fingerprint(config, self._inputs, step)
        self.flops = parts.most_flops(config, _steps_before(config), step)

    def check_branch(self, name: str, config: Config, data: Dataset) -> None:
        branch.check_changes(self._config, config, self._step)
        if config.branch_from != self._config.branch_from:
            raise UsageError("It has a branch_from of its own, and branch_at gives all settings one trunk.")
        if jump := jump_in_rate(self._config, config, self._step):
            warn(f"Setting {name!r}: {jump}")
        if not are_alike(self._data.tokenizer_file, data.tokenizer_file):
            raise UsageError("Its tokenizer is not the trunk's. Name one tokenizer.json for both in data.tokenizer.")

    def at_seed(self, folder: SweepFolder, seed: int) -> Trunk:
        return Trunk(_at_seed(self._config, folder.trunk_folder(self.fingerprint), seed), self._step, self._inputs)


class _Planner:
    def __init__(self, sweep: Sweep, cards: Sequence[str]) -> None:
        self._sweep = sweep
        self._cards = cards
        self._folder = SweepFolder(sweep.run_dir)
        step = sweep.keys.branch_at
        self.trunk = _SharedTrunk(sweep, sweep.trunk, step, cards) if sweep.trunk and step else None
        self._tasks = _tasks(sweep.keys)
        self._checked: dict[str, tuple[Job, str]] = {}
        self._built: dict[str, Parts] = {}
        self._open_data = _opener(lambda config: self.trunk.history if self.trunk else trained_before(config))
        self._folders: dict[tuple[bool, str], Path] = {}
        self.warnings: dict[str, str] = {}  # Each with the first setting that earns it.

    def _check(self, cell: Cell, point: Point) -> tuple[Job, str]:
        """A job that lacks its seed and folder, and its fingerprint."""
        config, trunk = cell.config if point == tuning.middle(cell.grid) else cell.config_at(point), self.trunk
        try:
            if cell.grid and config.branch_from:
                raise UsageError("branch_from goes on with one seed, and tune needs another. Use grid.")
            parts = _checked_parts(config, self._cards, self._open_data, self._built)
            if trunk is not None:
                trunk.check_branch(cell.setting, config, parts.data)
            start = None if trunk else _starting_weights(config, parts, self._sweep.keys.seeds)
            inputs = identity.inputs_of(config, parts.data, start)
        except UsageError as error:
            raise UsageError(f"{cell}: {error}") from error
        for warning in parts.warnings(config):
            self.warnings.setdefault(warning, cell.setting)
        job = Job(
            setting=cell.setting,
            size=cell.size,
            config=config,
            capacities=_capacities(config, parts.model.abstract, self._sweep),
            inputs=inputs,
            parameters=size(parts.model.abstract),
            flops=parts.most_flops(config, self._sweep.keys.branch_at or _steps_before(config), config.train.steps),
            tuned=point,
            tasks=self._tasks,
        )
        return job, identity.fingerprint(config, inputs, trunk.fingerprint if trunk else None)

    def _checked_job(self, cell: Cell, point: Point) -> tuple[Job, str]:
        if (key := repr((cell.setting, cell.size, point))) not in self._checked:
            self._checked[key] = self._check(cell, point)
        return self._checked[key]

    def job(self, cell: Cell, point: Point, seed: int, *, tunes: bool = False) -> Job:
        job, fingerprint = self._checked_job(cell, point)
        name = " ".join(filter(None, (cell.size, cell.setting)))
        folder = self._folder.setting_folder("tuning" if tunes else "runs", name, fingerprint)
        config = _at_seed(job.config, self._folders.setdefault((tunes, fingerprint), folder), seed)
        if tunes:
            job = dataclasses.replace(job, config=config, capacities=[final_capacity(config)], tunes=True, tasks=None)
            return dataclasses.replace(job, widens=any(value not in cell.grid[key] for key, value in point.items()))
        trunk = self.trunk.at_seed(self._folder, seed) if self.trunk else None
        return dataclasses.replace(job, config=config, trunk=trunk)

    def _check_heirs(self, tuner: Cell, point: Point) -> None:
        """Raises if a setting that takes its values from `tuner` refuses these."""
        for cell in self._sweep.cells:
            if cell.grid and (self._sweep.tuner_of(cell), cell.size) == (tuner.setting, tuner.size):
                self._checked_job(cell, {key: point[key] for key in cell.grid})

    def _obstacle(self, cell: Cell, point: Point) -> str | None:
        """Returns why the grid cannot widen to this point, or None."""
        try:
            trial = self.job(cell, point, TUNING_SEED, tunes=True)
            # A value that has been tried stays, or a setting that is added later could change the others' values.
            if tuning_loss(trial.run_dir) is None:
                self._check_heirs(cell, point)
        except UsageError as error:
            return f"which is refused. {error}"
        if trial.status() != "given up":
            return None
        cause = read_result(trial.run_dir)["error"].rstrip(".")
        return f"which crashed {MOST_CRASHES} times: {cause}. To try it again, delete {trial.run_dir}."

    def search(self, cell: Cell) -> tuple[Tuning, list[Job]]:
        """As far as the runs on disk take it."""
        trial = functools.partial(self.job, cell, seed=TUNING_SEED, tunes=True)
        obstacles: dict[str, str] = {}

        def is_allowed(point: Point) -> bool:
            if obstacle := self._obstacle(cell, point):
                obstacles[tuning.in_words(point)] = obstacle
            return obstacle is None

        grid, best = tuning.search(cell.grid, lambda point: tuning_loss(trial(point).run_dir), is_allowed)
        for point in tuning.points(grid) if best is None else [best]:
            try:
                self._check_heirs(cell, point)
            except UsageError as error:
                raise UsageError(
                    f"{error}\nThat setting takes its tuned values from {cell.setting!r}, which may choose "
                    f"{tuning.in_words(point)}. Give the setting a value of its own, or change the values under tune."
                ) from error
        jobs = [trial(point) for point in tuning.points(grid)]
        found = Tuning(
            setting=cell.setting,
            size=cell.size,
            grid=grid,
            best=best,
            folders=[job.run_dir.parent.name for job in jobs],
            left_out=[f"{point}, {obstacle}" for point, obstacle in obstacles.items()],
        )
        return found, jobs

    def reported(self, tunings: Sequence[Tuning]) -> Iterator[Job]:
        """Seed by seed, so that a machine that slows down, or a sweep cut short, treats all settings alike."""
        sweep, found = self._sweep, {(own.setting, own.size): own.best for own in tunings}
        for seed in sweep.keys.seeds:
            for cell in sweep.cells:
                if (best := found[sweep.tuner_of(cell), cell.size] if cell.grid else {}) is None:
                    yield dataclasses.replace(self.job(cell, tuning.middle(cell.grid), seed), waits=True)
                else:
                    yield self.job(cell, {key: best[key] for key in cell.grid}, seed)


def plan_jobs(sweep: Sweep, cards: Sequence[str], *, warns: bool = True) -> Plan:
    """The runs that tune come first."""
    planner = _Planner(sweep, cards)
    searches = [planner.search(cell) for cell in sweep.cells if cell.grid and cell.setting in sweep.tuned_settings]
    tunings = [own for own, _ in searches]
    jobs = [*(job for _, trials in searches for job in trials), *planner.reported(tunings)]
    for warning, name in planner.warnings.items() if warns else ():
        warn(f"From the setting {name!r} on: {warning}")
    return Plan(sweep, jobs, tunings, list(cards), planner.trunk.flops if planner.trunk else 0)
