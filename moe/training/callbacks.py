"""The hooks through which code of your own joins a run."""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from moe.config.keys import Tree
from moe.config.schema import Config
from moe.errors import RunError, UsageError
from moe.model.interface import Model
from moe.runs.folder import Row
from moe.training.metrics import OUR_NAMES


class Callback:
    """The base class for code that runs during training. Override any of the four hooks.

    With several processes, the hooks run in each.

    Attributes:
      runs_last: If true, the hooks run once a step's row is complete, with the evaluation and what others have
        logged. That suits a callback which sends rows somewhere. It is then too late to log or to stop.

    Example:
      class StopWhenGood(moe.Callback):
          def on_evaluation(self, event):
              if event.metrics["val_loss"] < 1.5:
                  event.stop()
    """

    runs_last = False

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        """A dictionary that each checkpoint saves as JSON, so arrays become lists. It is restored before `on_start`."""
        return {}

    def on_start(self, event: "Event") -> None:
        """Runs before the first step, also when the run resumes."""

    def on_step(self, event: "Event") -> None:
        """Runs after every step."""

    def on_evaluation(self, event: "Event") -> None:
        """Runs after `on_step`, if the step has an evaluation. The metrics then have `val_loss` too."""

    def on_end(self, event: "Event") -> None:
        """Runs however training ends. If `event.error` is None, the metrics are the run's summary."""


class Reporter(Callback):
    """One of ours that only reports. It may hang or fail, so its turn comes after a step's checkpoint has begun."""

    runs_last = True


@dataclasses.dataclass(eq=False, repr=False)
class Event:
    """The argument of a callback's hooks. Only reading `metrics` or `model` makes the run wait for its devices.

    Attributes:
      step: How many steps are done.
      path: The run folder.
      resumed: Whether this call went on from a checkpoint in that folder.
      error: In `on_end`, what cut the run short, if anything.

    Example:
      class Perplexity(moe.Callback):
          def on_evaluation(self, event):
              event.log(perplexity=jnp.exp(event.metrics["val_loss"]))
    """

    step: int
    path: Path
    resumed: bool
    _config: Config
    _measure: Callable[[], Row]  # Waits for the step, and gives its row.
    _copy_model: Callable[[], Model] | None  # None once the weights have moved on.
    error: BaseException | None = None
    # For the loop:
    is_due: bool = False  # By `train.log_every`.
    added: Row = dataclasses.field(default_factory=dict)  # The evaluation, and what callbacks have logged.
    wants_stop: bool = False
    is_complete: bool = False  # Nothing more can be added.

    def hand_to(self, hook: Callable[["Event"], None]) -> None:
        vars(self).pop("model", None)  # No callback sees another's changes to it.
        try:
            hook(self)
        except OSError as error:  # Or it would be put down to the run folder.
            raise RunError(f"{hook.__qualname__} failed: {error}. The run's checkpoints are untouched.") from error

    def close(self) -> None:
        self.is_complete, self._copy_model = True, None

    @functools.cached_property
    def _measured(self) -> Row:
        return self._measure()

    @property
    def config(self) -> Tree:
        """Every key of the run, nested as in YAML."""
        return self._config.model_dump(mode="json")

    @property
    def metrics(self) -> Row:
        """This step's row, as `metrics.jsonl` would hold it."""
        return self._measured | self.added

    @property
    def is_logged(self) -> bool:
        """Whether this step's row goes into `metrics.jsonl`."""
        return self.is_due or bool(self.added)

    @functools.cached_property
    def model(self) -> Model:
        """A copy in evaluation mode, on the run's mesh. It may be changed or kept."""
        if self._copy_model is None:
            raise UsageError("event.model is there only while its hook runs, and not after an error.")
        return self._copy_model()

    def log(self, **values: object) -> None:
        """Adds numbers, text or lists to this step's row, which is then written whatever `train.log_every` says.

        From `on_start` they join the next step's row, and from `on_end` the summary.
        """
        self._check_in_time("log")
        if taken := sorted(values.keys() & OUR_NAMES):
            raise UsageError(f"event.log: the trainer itself reports {taken[0]}. Choose another name.")
        self.added |= {name: as_json(value, f"event.log({name}=...)") for name, value in values.items()}

    def stop(self) -> None:
        """Ends the run after this step, with an evaluation, a checkpoint and a summary. Training again resumes it."""
        self._check_in_time("stop")
        self.wants_stop = True

    def _check_in_time(self, action: str) -> None:
        if self.is_complete:
            raise UsageError(f"event.{action} comes too late: after its hook, or in a callback that runs last.")


def as_json(value: object, owner: str) -> Any:
    """Returns a copy that comes back from JSON as it is."""

    def convert(part: object) -> object:
        if isinstance(part, np.generic | np.ndarray | jax.Array):
            return part.tolist()
        raise TypeError(f"it holds a {type(part).__name__}")

    def check_keys(part: object) -> None:
        if isinstance(part, dict):
            if others := [key for key in part if not isinstance(key, str)]:
                raise TypeError(f"it has the key {others[0]!r}, which would come back as text")
            part = list(part.values())
        for inner in part if isinstance(part, list | tuple) else ():
            check_keys(inner)

    try:
        text = json.dumps(value, default=convert)
        check_keys(value)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{owner} must fit JSON, and {error}.") from error
    return json.loads(text)
