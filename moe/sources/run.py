"""A run folder, as Python sees it."""

import os
from pathlib import Path

from moe.config.keys import Tree
from moe.model.interface import Model
from moe.runs.folder import Row, RunFolder
from moe.sources.opening import load
from moe.sources.source import Step


class Run:
    """What `moe.train` returns. Each use reads the folder anew, so it also follows a run that is still training.

    It serves as a path, in `moe.load`, `moe.evaluate`, `init_from` and `branch_from`.

    Args:
      allow_import: Lets `model` import the code that the run names. That runs code.

    Example:
      run = moe.Run("runs/tiny")
      losses = [row["loss"] for row in run.metrics]
    """

    def __init__(self, path: str | os.PathLike[str], *, allow_import: bool = False) -> None:
        self.path = Path(path).expanduser().absolute()
        self.allow_import = allow_import
        self._folder = RunFolder(self.path)
        self._folder.manifest()

    @property
    def config(self) -> Tree:
        """Every key, nested as in YAML."""
        return self._folder.config().model_dump(mode="json")

    @property
    def metrics(self) -> list[Row]:
        """The rows of `metrics.jsonl`."""
        return self._folder.rows()

    @property
    def summary(self) -> Row | None:
        """What `summary.json` holds, or None until the run has come to an end."""
        return self._folder.summary()

    def model(self, step: Step = None) -> Model:
        """Loads the model as `moe.load` does. `step` is a number or "best"; by default the newest."""
        return load(self.path, step=step, allow_import=self.allow_import)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"moe.Run({str(self.path)!r})"
