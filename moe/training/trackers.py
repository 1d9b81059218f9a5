"""Callbacks that send a run's config and metrics to Weights & Biases or MLflow. Only the first process does."""

import abc
import itertools
import os
import re
import time
from collections.abc import Callable
from typing import Any

from moe.config.overrides import dotted
from moe.errors import first_line, import_extra, warn
from moe.runtime import processes, versions
from moe.training import metrics
from moe.training.callbacks import Callback, Event, Reporter

_DEFAULT_NAME = "ragged-moe"
# A library may retry for minutes. After a failure that took over a second, it gets a rest of so many times as long.
_REST = 10


class Tracker(Reporter, abc.ABC):
    """A failure costs rows, and never the run. Its state names the run's entry, so a branch does not take that over."""

    _is_open = _is_failing = False
    _rests_until = 0.0

    @abc.abstractmethod
    def _open(self, event: Event) -> None:
        """Finds or makes the entry. It is called again after any failure."""

    @abc.abstractmethod
    def _send(self, event: Event) -> None: ...

    @abc.abstractmethod
    def _close(self, event: Event) -> None: ...

    def on_start(self, event: Event) -> None:
        self._is_open, self._is_failing, self._rests_until = False, False, 0
        self._attempt(lambda _: None, event)

    def on_step(self, event: Event) -> None:
        if event.is_logged and time.monotonic() >= self._rests_until:
            self._attempt(self._send, event)

    def on_end(self, event: Event) -> None:
        self._attempt(self._close, event)

    def _attempt(self, action: Callable[[Event], None], event: Event) -> None:
        if not processes.is_leader():
            return
        start = time.monotonic()
        try:
            if not self._is_open:
                self._open(event)
            action(event)
            self._is_open, self._is_failing = True, False
        except Exception as error:  # Each service has errors of its own.
            if not self._is_failing:
                cause = _without_password(f"{type(error).__name__}, {first_line(error)}")
                loss = "The run goes on, and metrics.jsonl has the rows that it misses."
                warn(f"{type(self).__name__} failed at step {event.step}: {cause}\n{loss}")
            self._is_open, self._is_failing = False, True
            seconds = time.monotonic() - start
            self._rests_until = time.monotonic() + _REST * seconds if seconds > 1 else 0


class WandbCallback(Tracker):
    """Sends a run's config, metrics and summary to Weights & Biases. Needs the `wandb` extra.

    A resumed run goes on in the same W&B run.

    Args:
      project: By default `WANDB_PROJECT`, or else "ragged-moe".
      options: For `wandb.init`, such as `entity`, `name`, `group`, `tags` or `mode="offline"`.

    Example:
      callbacks = [moe.WandbCallback("capacity", mode="offline")]  # For moe.train.
    """

    def __init__(self, project: str | None = None, **options: Any) -> None:
        self._wandb = import_extra("wandb", "The wandb callback", "wandb")
        self._options = options if project is None else {"project": project, **options}
        self._run: Any = None

    def _open(self, event: Event) -> None:
        if self._run is not None:
            return
        defaults = {"project": _DEFAULT_NAME, "name": _title(event), "dir": event.path}
        options = {name: os.environ.get(f"WANDB_{name.upper()}") or value for name, value in defaults.items()}
        options |= {"reinit": "create_new", **self._options}
        options["config"] = versions.shareable("config", event.config) | dict(self._options.get("config", {}))
        if "id" in self.state:
            options |= {"id": self.state["id"], "resume": "allow"}
        self._run = self._wandb.init(**options)
        self.state["id"] = self._run.id
        # W&B's own step cannot go back, as ours does after a crash.
        self._run.define_metric("*", step_metric="step")

    def _send(self, event: Event) -> None:
        self._run.log({"step": event.step, **dict(metrics.scalars(event.metrics))})

    def _close(self, event: Event) -> None:
        run, self._run = self._run, None
        run.summary.update(metrics.numbers_in(event.metrics))
        run.finish(exit_code=0 if event.error is None else 1)


class MLflowCallback(Tracker):
    """Sends a run's config, metrics and summary to MLflow. Needs the `mlflow` extra.

    A resumed run goes on in the same MLflow run, or in a new one if that was deleted.

    Args:
      experiment: By default `MLFLOW_EXPERIMENT_NAME`, or else "ragged-moe".
      tracking_uri: By default MLflow's own, which `MLFLOW_TRACKING_URI` sets.
      name: By default that of the run folder.

    Example:
      callbacks = [moe.MLflowCallback("capacity")]  # For moe.train.
    """

    def __init__(
        self,
        experiment: str | None = None,
        *,
        tracking_uri: str | None = None,
        name: str | None = None,
        tags: dict[str, str] | None = None,
    ) -> None:
        self._mlflow = import_extra("mlflow", "The mlflow callback", "mlflow")
        self._experiment = experiment
        self._tracking_uri = tracking_uri
        self._name = name
        self._tags = tags
        self._client: Any = None

    def _open(self, event: Event) -> None:
        self._client = self._mlflow.MlflowClient(self._tracking_uri)
        store = _without_password(self._client.tracking_uri)  # Checkpoints keep it.
        # A run that has moved to another store begins anew there.
        if self.state.get("store") == store and self._is_alive(self.state["id"]):
            self._client.update_run(self.state["id"], status="RUNNING")
            return
        run = self._client.create_run(self._experiment_id(), run_name=self._name or _title(event), tags=self._tags)
        self.state = {"id": run.info.run_id, "store": store}
        # MLflow's parameters cannot change, so they are those that the run began with.
        keys = [
            self._mlflow.entities.Param(key, str(value))
            for key, value in dotted(versions.shareable("config", event.config))
        ]
        self._client.log_batch(self.state["id"], params=keys)

    def _send(self, event: Event) -> None:
        self._log(dict(metrics.scalars(event.metrics)), event.step)

    def _close(self, event: Event) -> None:
        self._log({f"summary/{name}": value for name, value in metrics.numbers_in(event.metrics).items()}, event.step)
        failed = "KILLED" if isinstance(event.error, KeyboardInterrupt) else "FAILED"
        self._client.set_terminated(self.state["id"], "FINISHED" if event.error is None else failed)

    def _is_alive(self, run_id: str) -> bool:
        try:
            return self._client.get_run(run_id).info.lifecycle_stage == "active"
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def _experiment_id(self) -> str:
        """Finds or makes an experiment. A deleted one keeps its name, so the one in its place gets a number."""
        wanted = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or _DEFAULT_NAME
        names = itertools.chain([wanted], (f"{wanted} ({number})" for number in itertools.count(2)))
        found = next(each for each in map(self._experiment_called, names) if each.lifecycle_stage == "active")
        if found.name != wanted:
            warn(f"The MLflow experiment {wanted!r} was deleted, so this run is in {found.name!r}.")
        return found.experiment_id

    def _experiment_called(self, name: str) -> Any:
        if found := self._client.get_experiment_by_name(name):
            return found
        try:
            self._client.create_experiment(name)
        except self._mlflow.MlflowException as error:  # A run beside this one may have made it a moment ago.
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        return self._client.get_experiment_by_name(name)

    def _log(self, values: dict[str, float], step: int) -> None:
        now = round(time.time() * 1000)
        values = {re.sub(r"[^\w\-. /]", "_", name): value for name, value in values.items()}  # It takes no others.
        entries = [self._mlflow.entities.Metric(name, float(value), now, step) for name, value in values.items()]
        self._client.log_batch(self.state["id"], metrics=entries)


def _without_password(text: str) -> str:
    return re.sub(r"//[^/]*@", "//", text)


def _title(event: Event) -> str:
    """Returns a run's name in a tracker. A sweep's run folders are all called after their seed."""
    if event.path.name.startswith("seed-"):
        return f"{event.path.parent.name}/{event.path.name}"
    return event.path.name


TRACKERS: dict[str, type[Callback]] = {"wandb": WandbCallback, "mlflow": MLflowCallback}
