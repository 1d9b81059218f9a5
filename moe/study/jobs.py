"""The runs of a sweep, each checked before any starts."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import jax
from jax.sharding import AbstractMesh

from moe.data.corpus import Corpus
from moe.errors import UsageError
from moe.study.folder import Job, SweepFolder
from moe.study.sweep_file import Sweep
from moe.training import build, preflight
from moe.training.config import Config
from moe.training.kernels import chosen_kernels
from moe.training.warm_start import Source


def _check(config: Config, cards: Sequence[str]) -> None:
    """What the trainer would refuse, on the devices that the run will get."""
    platform = "gpu" if cards else "cpu"
    devices = min(len(cards), config.mesh.fewest_devices) if cards else jax.device_count()
    shape = build.mesh_shape(config.mesh, devices, platform)
    preflight.check_plan(config)
    with jax.sharding.use_abstract_mesh(AbstractMesh(tuple(shape.values()), tuple(shape))):
        chosen_kernels(config, build.abstract_model(config.model), platform)
        build.check_batch(config)
    preflight.leak(config)  # Calls the user's own parts.


def _fingerprint(config: Config, corpus: Corpus) -> str:
    # Defaults are left out, so that a release which adds a key finds the same runs. Files count by their content.
    keys = config.model_dump(mode="json", exclude_defaults=True, exclude={"run_dir", "seed", "data", "init_from"})
    code = [hashlib.sha256(file.read_bytes()).hexdigest() for file in build.imported_files(config.model)]
    weights = None
    if config.init_from:
        model = build.abstract_model(config.model)
        weights = Source(config, model, corpus.tokenizer_file).origin.identity
    return hashlib.sha256(json.dumps([keys, corpus.hashes, code, weights], sort_keys=True).encode()).hexdigest()[:12]


def _capacities(config: Config, sweep: Sweep) -> list[float | None]:
    if config.model.moe is None:
        return [None]
    # Expert choice fills a capacity, so it has no dropless form.
    return [*sweep.eval_capacity_factors, *[None] * (config.model.moe.router != "expert_choice")]


def plan_jobs(sweep: Sweep, folder: SweepFolder, cards: Sequence[str]) -> list[Job]:
    """Seed by seed, so that a machine that slows down, or a sweep cut short, treats all settings alike."""
    by_fingerprint: dict[str, Path] = {}
    folders = {}
    for name, config in sweep.settings.items():
        try:
            _check(config := build.with_vocabulary(config), cards)
            preflight.check_data(corpus := build.build_corpus(config), config)
            if corpus.held_out_bytes is None:
                raise UsageError("The report compares bits per byte, so token files need their data.tokenizer.")
            fingerprint = _fingerprint(config, corpus)
        except UsageError as error:
            raise UsageError(f"Setting {name!r}: {error}") from error
        folders[name] = by_fingerprint.setdefault(fingerprint, folder.setting_folder(name, fingerprint))
    return [
        Job(
            name,
            config.model_copy(update={"seed": seed, "run_dir": str(folders[name] / f"seed-{seed}")}),
            _capacities(config, sweep),
        )
        for seed in sweep.seeds
        for name, config in sweep.settings.items()
    ]
