"""The runs of a sweep, each checked before any starts."""

from collections.abc import Sequence
from pathlib import Path

import jax
from jax.sharding import AbstractMesh

from moe.config import building
from moe.config.capacity import final_capacity
from moe.config.kernels import chosen_kernels
from moe.config.models import abstract_model, warnings_about
from moe.config.parts import importing_late
from moe.config.schema import Config, ResolvedConfig
from moe.data.corpus import Corpus
from moe.data.tokenizer import are_alike
from moe.errors import UsageError, warn
from moe.evaluation.leaks import leak_of_run
from moe.layers.finding import moe_layers
from moe.model import weights
from moe.routing.capacity import Capacity
from moe.sources.warm_start import WarmStart, check_tokenizer
from moe.study import identity
from moe.study.folder import Job, SweepFolder, Trunk
from moe.study.sweep_file import Sweep
from moe.training import branch, epochs, preflight
from moe.training.hooks import named_callbacks
from moe.training.objective import find_objective
from moe.training.optimizer import check_optimizer
from moe.training.schedule import jump_in_rate, warm_up_warning


def _check(config: Config, cards: Sequence[str]) -> None:
    """What the trainer would refuse, on the devices that the run will get."""
    platform = "gpu" if cards else "cpu"
    devices = min(len(cards), config.mesh.fewest_devices) if cards else jax.device_count()
    shape = building.mesh_shape(config.mesh, devices, platform)
    preflight.check_keys(config)
    find_objective(config.train)
    named_callbacks(config)
    with jax.sharding.use_abstract_mesh(AbstractMesh(tuple(shape.values()), tuple(shape))):
        model = abstract_model(config.model)
        chosen_kernels(config, model, platform)
        with importing_late(config):
            preflight.check_model(config, model)
    check_optimizer(config, weights.split(model)[0])
    leak_of_run(config, model)  # Calls the user's own parts.


def _checked_corpus(config: Config, cards: Sequence[str]) -> Corpus:
    _check(config, cards)
    corpus = building.build_corpus(config)
    preflight.check_data(corpus, config)
    if corpus.held_out.text_bytes is None:
        raise UsageError("The report compares bits per byte, so token files need their data.tokenizer.")
    return corpus


def _starting_weights(config: Config, corpus: Corpus, seeds: Sequence[int]) -> object:
    if config.branch_from:
        trunk = branch.checked_trunk(config)
        check_tokenizer("branch_from", trunk, corpus.tokenizer_file)
        if list(seeds) != [config.seed]:
            raise UsageError(
                f"branch_from goes on with one seed, so set seeds=[{config.seed}]. For a trunk per seed, use branch_at."
            )
        return identity.of_start(trunk, None)
    if config.init_from:
        model = abstract_model(config.model)
        return identity.of_start(None, WarmStart(config, model, corpus.tokenizer_file))
    return None


def _capacities(config: Config, sweep: Sweep) -> list[Capacity]:
    layers = moe_layers(abstract_model(config.model))
    if not layers:
        return [None]
    capacities: list[Capacity] = [*sweep.eval_capacity_factors, final_capacity(config)]
    if not layers[0].router_traits.experts_choose:
        capacities.append(None)
    return list(dict.fromkeys(capacities))


def _at_seed(config: ResolvedConfig, folder: Path, seed: int) -> ResolvedConfig:
    return config.model_copy(update={"seed": seed, "run_dir": str(folder / f"seed-{seed}")})


class _SharedTrunk:
    def __init__(self, sweep: Sweep, config: ResolvedConfig, step: int, cards: Sequence[str]) -> None:
        self._config = config
        self._step = step
        try:
            if step > config.train.steps:
                raise UsageError(f"branch_at={step} is past its train.steps={config.train.steps}.")
            if config.branch_from and step <= (first := branch.find_trunk(config).step):
                raise UsageError(f"branch_at={step} is not past step {first}, where its branch_from begins.")
            self._corpus = _checked_corpus(config, cards)
            start = _starting_weights(config, self._corpus, sweep.seeds)
        except UsageError as error:
            raise UsageError(f"The trunk: {error}") from error
        self._inputs = identity.inputs_of(config, self._corpus, start)
        self.fingerprint = identity.fingerprint(config, self._inputs, step)

    def check_branch(self, name: str, config: Config, corpus: Corpus) -> None:
        branch.check_changes(self._config, config, self._step)
        if config.branch_from != self._config.branch_from:
            raise UsageError("It has a branch_from of its own, and branch_at gives all settings one trunk.")
        if jump := jump_in_rate(self._config, config, self._step):
            warn(f"Setting {name!r}: {jump}")
        if not are_alike(self._corpus.tokenizer_file, corpus.tokenizer_file):
            raise UsageError("Its tokenizer is not the trunk's. Name one tokenizer.json for both in data.tokenizer.")

    def at_seed(self, folder: SweepFolder, seed: int) -> Trunk:
        return Trunk(_at_seed(self._config, folder.trunk_folder(self.fingerprint), seed), self._step, self._inputs)


def plan_jobs(sweep: Sweep, folder: SweepFolder, cards: Sequence[str]) -> list[Job]:
    """Seed by seed, so that a machine that slows down, or a sweep cut short, treats all settings alike."""
    trunk = _SharedTrunk(sweep, sweep.trunk, sweep.branch_at, cards) if sweep.trunk and sweep.branch_at else None
    repeats: dict[str, str] = {}
    by_fingerprint: dict[str, Path] = {}
    folders, capacities, inputs = {}, {}, {}
    for name, config in sweep.settings.items():
        try:
            corpus = _checked_corpus(config, cards)
            if trunk is not None:
                trunk.check_branch(name, config, corpus)
            start = None if trunk else _starting_weights(config, corpus, sweep.seeds)
            inputs[name] = identity.inputs_of(config, corpus, start)
        except UsageError as error:
            raise UsageError(f"Setting {name!r}: {error}") from error
        for warning in filter(
            None, [*epochs.warnings_about(config, corpus), warm_up_warning(config), *warnings_about(config.model)]
        ):
            repeats.setdefault(warning, name)
        fingerprint = identity.fingerprint(config, inputs[name], trunk.fingerprint if trunk else None)
        folders[name] = by_fingerprint.setdefault(fingerprint, folder.setting_folder(name, fingerprint))
        capacities[name] = _capacities(config, sweep)
    for warning, name in repeats.items():
        warn(f"From the setting {name!r} on: {warning}")
    return [
        Job(
            name,
            _at_seed(config, folders[name], seed),
            capacities[name],
            inputs[name],
            trunk.at_seed(folder, seed) if trunk else None,
        )
        for seed in sweep.seeds
        for name, config in sweep.settings.items()
    ]
