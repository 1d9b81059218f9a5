"""What a model can come from: a run of ours, or a Hugging Face model. Both answer the same questions."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import jax
from jaxtyping import PyTree

from moe.config.capacity import as_of
from moe.config.loading import to_config
from moe.config.schema import ModelConfig
from moe.data.cache import content_hash
from moe.errors import UsageError
from moe.hf import hub, settings
from moe.hf.reading import Pretrained
from moe.hf.tokenizer_files import stands_for_bytes
from moe.model.rotary import longest_context
from moe.runs import record
from moe.runs.folder import RunFolder

Step = int | Literal["best"] | None


class RunSource:
    """A run folder, or one step in its `checkpoints`. Unless a step is named, reading falls back past damage.

    Attributes:
      config: The run's, with the capacity that was in force at `step`.
    """

    def __init__(self, path: str | os.PathLike[str], step: Step = None) -> None:
        path = Path(path).expanduser()
        if path.name.isdecimal() and path.parent.name == "checkpoints":
            if step is not None:
                raise UsageError(f"{path} is one step, which contradicts step={step!r}.")
            path, step = path.parents[1], int(path.name)
        self.run = RunFolder(path)
        self.folder = self.run.path
        config = self.run.config()
        checkpoints = self.run.checkpoints
        self._named_step = self._checked(step)
        self.step = self._named_step or max(checkpoints.progress() or checkpoints.steps())
        self.location = str(checkpoints.path(self.step))
        self.config = as_of(config, self.step)

    def _checked(self, step: Step) -> int | None:
        if step == "best" and (best := self.run.checkpoints.best()):
            return best.step
        steps = self.run.checkpoints.steps()
        if not steps or step not in (None, *steps):
            wanted = "" if step is None else f" of step {step!r}"
            raise UsageError(f"{self.folder} has no checkpoint{wanted}. Its steps are {steps}.")
        return None if step is None else int(step)

    @functools.cached_property
    def identity(self) -> dict[str, record.StoredArray]:
        return record.read_record(Path(self.location))["arrays"]["model"]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        weights = record.without_random_streams(self.identity)
        return {name: record.shape_of(array) for name, array in weights.items()}

    def read(self, targets: PyTree[jax.ShapeDtypeStruct]) -> PyTree[jax.Array]:
        return self.run.checkpoints.read({"model": targets}, self._named_step)["model"]


class PretrainedSource:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self._model = Pretrained(name, revision)
        self.config = to_config({"model": settings.nested(self._model.settings)}, lambda key: name)
        self.folder = self._model.folder
        self.shapes = self._model.shapes
        self.location = f"{name}@{self.folder.name}" if hub.is_hub_id(name) else str(self.folder.resolve())

    @functools.cached_property
    def identity(self) -> list[str]:
        return [content_hash(file) for file in self._model.files]

    def read(self, targets: Mapping[str, jax.ShapeDtypeStruct], dtype: str = "float32") -> dict[str, jax.Array]:
        return self._model.read(targets, dtype)


Source = RunSource | PretrainedSource


def find_source(name: str) -> Source:
    """A hub id may end in `@` and a revision."""
    hub_id, _, revision = name.partition("@")
    if hub.is_hub_id(hub_id):
        return PretrainedSource(hub_id, revision or None)
    path = Path(name).expanduser()
    if (path / "run.json").exists():
        return RunSource(path)
    if (path / "config.json").exists():
        return PretrainedSource(name)
    if path.parent.name == "checkpoints":
        return RunSource(path)
    raise UsageError(f"{path} is no run folder, no folder with a config.json, and no hub id such as owner/model.")


def declared_context(folder: Path) -> int | None:
    """That of a published model, or of the model that a run started from."""
    return RunFolder(folder).lineage().get("context") or hub.declared_context(folder)


def trained_length(source: Source) -> int | None:
    return source.config.train.seq_len if isinstance(source, RunSource) else None


def context_of(source: Source, model: ModelConfig) -> int | None:
    return longest_context(model.rope_scaling, declared_context(source.folder), trained_length(source))


def tokenizer_file(source: Source) -> Path | None:
    file = source.folder / "tokenizer.json"
    return file if file.exists() and not stands_for_bytes(file) else None


def reads_bytes(source: Source) -> bool:
    """Whether it is the export of a byte-level run."""
    file = source.folder / "tokenizer.json"
    return file.exists() and stands_for_bytes(file)
