"""What a model can come from: a run of ours, or a Hugging Face model. Both answer the same questions."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from moe.data.cache import content_hash
from moe.errors import UsageError
from moe.hf import hub, settings
from moe.hf.reading import Pretrained
from moe.training import checkpoint
from moe.training.config import Config
from moe.training.config_file import to_config
from moe.training.run_folder import RunFolder


class RunOrigin:
    """A run folder, or one step in its `checkpoints`."""

    def __init__(self, path: Path) -> None:
        is_step = path.name.isdecimal() and path.parent.name == "checkpoints"
        self.run, self.step = RunFolder(path.parents[1] if is_step else path), int(path.name) if is_step else None
        self.config, self.folder = self.run.config(), self.run.path
        steps = self.run.checkpoints.progress()
        if not steps or self.step not in (None, *steps):
            raise UsageError(f"{path} has no checkpoint to start from. The run's steps are {list(steps)}.")
        self.location = str(self.run.checkpoints.path(self.step or max(steps)))
        self.identity = checkpoint.read_record(Path(self.location))["arrays"]["model"]
        weights = checkpoint.without_random_streams(self.identity)
        self.shapes = {name: checkpoint.shape_of(about) for name, about in weights.items()}

    def read(self, targets: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
        return self.run.read_model(dict(targets), self.step)


class ImportedOrigin:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self._model = model = Pretrained(name, revision)
        self.config: Config = to_config({"model": settings.nested(model.settings)}, lambda key: name)
        self.folder, self.shapes, self.read = model.folder, model.shapes, model.read
        self.location = f"{name}@{model.folder.name}" if hub.is_hub_id(name) else str(model.folder.resolve())

    @functools.cached_property
    def identity(self) -> Any:
        return [content_hash(file) for file in self._model.files]


Origin = RunOrigin | ImportedOrigin


def find_origin(name: str) -> Origin:
    """A hub id may end in `@` and a revision."""
    path, (hub_id, _, revision) = Path(name).expanduser(), name.partition("@")
    if hub.is_hub_id(hub_id):
        return ImportedOrigin(hub_id, revision or None)
    if (path / "config.json").exists() and not (path / "run.json").exists():
        return ImportedOrigin(name)
    if not (path / "run.json").exists() and path.parent.name != "checkpoints":
        raise UsageError(f"{path} is no run folder, no folder with a config.json, and no hub id such as owner/model.")
    return RunOrigin(path)


def tokenizer_of(origin: Origin) -> Path | None:
    return file if (file := origin.folder / "tokenizer.json").exists() else None
