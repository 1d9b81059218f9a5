"""The steps of a run, with their callbacks, evaluations and checkpoints."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Generator, Iterator

import jax
import jax.numpy as jnp

from moe.buckets.mirror import address
from moe.config.capacity import as_written, capacity_in
from moe.config.schema import ResolvedConfig
from moe.data import sampler
from moe.data.batch import Batch
from moe.errors import Diverged, RunError, Stopped, warn
from moe.evaluation.scoring import for_evaluation, held_out_row, rows_of_sets, score_held_out
from moe.layers.finding import guest_experts
from moe.layers.loans import DeviceLoad
from moe.model import interface
from moe.model.cost import Cost
from moe.model.interface import Model
from moe.model.measuring import Figures
from moe.ops import cards
from moe.routing.capacity import capacity_name
from moe.runs.folder import Row
from moe.runs.record import Progress
from moe.runtime import processes
from moe.runtime.stopping import BY_CALLBACK, StopRequests
from moe.training.callbacks import Event
from moe.training.health import Health
from moe.training.hooks import Hooks
from moe.training.metrics import figures_by_block, routing_row
from moe.training.norms import Metrics
from moe.training.probe import Probe
from moe.training.reporters import BOARD
from moe.training.start import Origin, Start
from moe.training.step import Step
from moe.training.timing import Profiler, Stopwatch, peak_flops
from moe.training.totals import Totals

LAST_ROWS = 32  # The steps before a failure that get a row, whatever `train.log_every` says.


@jax.jit
def _copied(model: Model) -> Model:
    """Copies weights whose memory the next step would reuse."""
    return jax.tree.map(jnp.copy, model)


class Loop:
    """Takes a run's steps, under its mesh.

    Attributes:
      step: How many steps are done.
      held_out: The evaluation of that step, if it has one.
    """

    def __init__(
        self,
        config: ResolvedConfig,
        train_step: Step,
        origin: Origin,
        start: Start,
        cost: Cost,
        hooks: Hooks,
        *,
        resumed: bool,
    ) -> None:
        self.step, self.state, progress = start
        self._config, train = config, config.train
        self.train_step = train_step
        self._origin = origin
        self.cost = cost
        self.hooks = hooks
        self._resumed = resumed
        self._checkpoints = origin.folder.checkpoints
        self._step_tokens = train.batch_size * train.seq_len
        self._guests = guest_experts(train_step.spec.abstract)
        self.stops = StopRequests(train_step.mesh)
        self._stopwatch = Stopwatch()
        self._profiler = Profiler(origin.path / BOARD, train.profile_steps, self.step)
        self._runs_ahead = cards.runs_ahead()
        self._lowest_loss: float | None = None
        self._last_saved = self.step
        self.health = Health(progress, max_in_a_row=train.max_skips_in_a_row, skips_spikes=train.skip_spikes)
        measures = train.log_blocks and interface.can_measure_blocks(train_step.spec.abstract)
        self.probe = Probe(train_step, train.log_every) if measures else None
        self._last_steps: collections.deque[tuple[int, Metrics, list[Figures]]] = collections.deque(maxlen=LAST_ROWS)
        self.totals = Totals(progress, cost, self._step_tokens, config.mesh.expert, self._guests)
        self.held_out: Row = {}

    def run(self) -> None:
        """Trains to the last step, or to that at which a callback stops it."""
        opening = self.event()
        self.hooks.start(opening)
        self.hooks.progress()  # Refuses a state that could not be saved.
        if self.step and any(processes.gather(opening.wants_stop)):
            return
        steps = range(self.step + 1, self._config.train.steps + 1)
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(self.stops.taking_signals())
            cleanup.callback(self._checkpoints.wait)
            cleanup.enter_context(self._keeping_a_failure())
            cleanup.enter_context(self._profiler)
            for batch in cleanup.enter_context(contextlib.closing(self._batches(steps))):
                event = self._advance(batch)
                if self.step == steps.start:
                    event.added |= opening.added
                    event.wants_stop = opening.wants_stop
                request = self._attend_to(event)
                if request == BY_CALLBACK:
                    return
                if request and self.step < self._config.train.steps:
                    raise Stopped(request, self.step)

    def event(self, measure: Callable[[], Row] | None = None, error: BaseException | None = None) -> Event:
        """Returns the event of the present step. By default, its metrics are the step alone."""
        measure = measure or functools.partial(dict, step=self.step)
        copy_model = None if error else self._copy_model
        return Event(self.step, self._origin.path, self._resumed, self._config, measure, copy_model, error)

    def model(self) -> Model:
        """Returns the model with the weights to evaluate. It may share its arrays with the state."""
        state = self.state._replace(params=self.state.evaluated)
        model = self.train_step.model(state, capacity_in(self._config, self.step))
        interface.set_lengths(model, self._origin.context, self._config.train.seq_len)
        return model

    def _copy_model(self) -> Model:
        self._wait()
        model = self.model()
        model.eval()
        return _copied(model)

    def evaluate(self, *, is_last: bool) -> Row:
        data, model = self._origin.data, for_evaluation(self.model())
        (result,) = score_held_out([model], data.held_out, self._config.train)
        if math.isfinite(result.loss):
            row = held_out_row(result, data.held_out)
            if data.val_sets:
                row["val_sets"] = rows_of_sets(model, data.val_sets, self._config.train)
            return row
        if is_last:
            raise Diverged(f"Training diverged by step {self.step}: the held-out loss is {result.loss}.")
        warn(f"The held-out loss at step {self.step} is {result.loss}.")
        return {}

    def _batches(self, steps: range) -> Generator[Batch, None, None]:
        read = functools.partial(self._origin.data.batch, seed=self._config.seed, shapes=self.train_step.batch)
        try:
            yield from sampler.prefetch(read, steps)
        except Exception:
            # A faulty example must not cost the steps before it. Among several processes, only one would be here.
            if jax.process_count() == 1 and self._last_saved != self.step:
                self.save()
            raise

    def _advance(self, batch: Batch) -> Event:
        step, train = self.step + 1, self._config.train
        has_a_row = self._is_due(train.log_every, step) or self._is_due(train.eval_every, step)
        with self._profiler.around(step):
            self._stopwatch.launch()
            figures = self._measure_blocks(batch, step) if has_a_row else []
            capacity, limits = capacity_in(self._config, step), self.health.limits(step)
            self.state, metrics = self.train_step(self.state, batch, capacity, limits)
            self.step, self.held_out, self._last_batch = step, {}, batch
            if not self._runs_ahead:
                jax.block_until_ready(self.state)  # Two programs' collectives must not overlap on CPU.
            self._last_steps.append((step, metrics, figures))
            self.totals.add(metrics.outcome)
            self.health.add(step, metrics)
            self.health.check(leave=int(self._runs_ahead))
            self.health.raise_if_diverged_by(step - self._runs_ahead)
            if self._is_a_stop():
                self._wait_together()
        self._profiler.after(step)
        self._checkpoints.check()
        event = self.event(functools.partial(self._row, step, metrics, figures, self._stopwatch.seconds_per_step()))
        event.is_due = self._is_due(train.log_every)
        return event

    def _measure_blocks(self, batch: Batch, step: int) -> list[Figures]:
        if self.probe is None:
            return []
        figures = self.probe(self.state, batch, capacity_in(self._config, step))
        return figures if self._runs_ahead else jax.block_until_ready(figures)

    @contextlib.contextmanager
    def _keeping_a_failure(self) -> Iterator[None]:
        """If the run diverges, writes down its last steps, what happened, and its state if that is finite."""
        try:
            yield
        except Diverged as error:
            folder = self._origin.folder
            if self.health.in_a_row:  # The step changed nothing, so it can be repeated to see which block fails first.
                step, metrics, _ = self._last_steps.pop()
                self._last_steps.append((step, metrics, self._measure_blocks(self._last_batch, step)))
            seconds = self._stopwatch.seconds_per_step()
            folder.add_missing_rows([self._row(*taken, seconds) for taken in self._last_steps])
            folder.write_failure({"step": self.step, "error": str(error), **self.health.figures()})
            self._checkpoints.wait()
            raise Diverged(f"{error} The last steps are in metrics.jsonl. {self._keep_last_states()}") from None

    def _keep_last_states(self) -> str:
        """Saves a diverged run's state if it is finite, and returns what there is to go on from."""
        steps = processes.gather(self._checkpoints.steps())[0]
        good = max((step for step in steps if step <= self.health.last_sound_step()), default=None)
        words = "No checkpoint is from before the trouble." if good is None else f"The last good checkpoint is {good}."
        progress = self._progress() | {"skipped_in_a_row": 0}  # A branch from here gets its own tries.
        try:
            kept = self._origin.folder.keep_last_finite(self.step, self.state.as_trees(), progress)
        except RunError as error:
            return words if isinstance(error, Diverged) else f"{words} {error}"
        return f"{words} The weights that it ended with are in {address(kept)}."

    def _attend_to(self, event: Event) -> int:
        """Does all that follows a step, and returns any request to stop."""
        self.hooks.on_step(event)
        request = self.stops.poll(event.wants_stop, wait=self._is_a_stop() or not self._runs_ahead)
        if self._is_due(self._config.train.eval_every) or request == BY_CALLBACK:
            self._wait_together()
            self.held_out = self.evaluate(is_last=request == BY_CALLBACK or self._is_due(None))
            event.is_due = True
            event.added |= self.held_out
            if self.held_out:
                self.hooks.on_evaluation(event)
            request = self.stops.poll(event.wants_stop, wait=True)
        if event.is_logged and processes.is_leader():
            self._origin.folder.append_row(event.metrics)
        try:
            self.hooks.complete_step(event)
        except Exception:
            self._save_if_due(request)
            raise
        if event.is_logged:
            self._wait()
            self._stopwatch.reset()
            self.hooks.progress()
        self._save_if_due(request)
        self.hooks.report(event)
        return request

    def _save_if_due(self, request: int) -> None:
        # Weights that keep failing must not push the good checkpoints out.
        is_routine = self._is_due(self._config.checkpoint.every) and not self.health.in_a_row
        if self._is_best() or is_routine or request or self._is_due(None):
            self.save()

    def save(self) -> None:
        self._wait_together()
        self._origin.folder.sync_rows()
        self._checkpoints.save(self.step, self.state.as_trees(), self._progress())
        self._last_saved = self.step

    def _progress(self) -> Progress:
        return self.health.progress() | self.totals.progress() | self.hooks.progress() | self._evaluation_progress()

    def _evaluation_progress(self) -> Progress:
        if not self.held_out:
            return {}
        moe = self._config.model.moe
        overall = {name: value for name, value in self.held_out.items() if name != "val_sets"}
        return overall | {"eval_capacity": capacity_name(moe.eval_capacity_factor if moe else None)}

    def _is_best(self) -> bool:
        if not self.held_out or not self._config.checkpoint.keep_best:
            return False
        if self._lowest_loss is None:
            best = self._checkpoints.best(like=self._evaluation_progress())
            self._lowest_loss = processes.gather(math.inf if best is None else best.loss)[0]
        is_best = self.held_out["val_loss"] < self._lowest_loss
        self._lowest_loss = min(self._lowest_loss, self.held_out["val_loss"])
        return is_best

    def _is_due(self, every: int | None, step: int | None = None) -> bool:
        step = step or self.step
        return step == self._config.train.steps or (every is not None and step % every == 0)

    def _is_a_stop(self) -> bool:
        """Returns whether every process waits for this step, whatever its callbacks do."""
        train = self._config.train
        intervals = train.log_every, train.eval_every, self._config.checkpoint.every
        return any(map(self._is_due, intervals)) or self.step == self._profiler.last

    def _wait(self) -> None:
        self.health.check()
        self._stopwatch.pause()
        self.totals.settle()

    def _wait_together(self) -> None:
        """Waits where every process does, and so may end a run that has diverged."""
        self._wait()
        self.health.raise_if_diverged_by(self.step)

    def _row(self, step: int, metrics: Metrics, figures: list[Figures], seconds_at_launch: float) -> Row:
        """Returns a step's metrics. Only its speed is a mean, since the last logged row."""
        seconds, schedule = seconds_at_launch, self.train_step.optimizer.schedule
        if step == self.step and self._stopwatch.has_steps:
            self._wait()
            seconds = self._stopwatch.seconds_per_step()
        (outcome, grad_norm, is_taken, norms), figures = jax.device_get((metrics, figures))
        loss, stats, values, _ = outcome
        skipped = self.health.skipped_up_to(step)
        flops = self.cost.flops(self._step_tokens, stats.kept.sum(-1)) / seconds
        row: Row = {"step": step, "loss": float(loss), "grad_norm": float(grad_norm)}
        if schedule is not None:
            with jax.set_mesh(None):  # One process may ask for a row that the others do not.
                row["learning_rate"] = float(schedule(step - skipped - int(is_taken)))
        if self._config.train.capacity_schedule:
            row["capacity_factor"] = as_written(capacity_in(self._config, step))
        row |= {"skipped_steps": skipped, "tokens_per_second": self._step_tokens / seconds, "tflops": flops / 1e12}
        if peak := peak_flops(self.train_step.mesh, self._config.model.dtype):
            row["mfu"] = flops / peak
        row |= {name: float(value) for name, value in values.items()}
        load = DeviceLoad.of(
            stats.requested, outcome.kept_by_call, self._config.mesh.expert, self._guests, stats.num_experts
        )
        row |= routing_row(stats, load)
        if norms is not None:
            row["blocks"] = {name: own.tolist() for name, own in norms._asdict().items() if len(own)}
            row["blocks"] |= figures_by_block(figures)
        return row
