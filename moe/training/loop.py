"""The steps of a run, with its logging, evaluating, saving and stopping."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from moe.data import sampler
from moe.data.corpus import Corpus
from moe.errors import Diverged, Stopped, warn
from moe.training import accounting, machine, processes
from moe.training.config import Config
from moe.training.evaluation import evaluate
from moe.training.metrics import Logger, Row, routing_row
from moe.training.optimizer import build_schedule
from moe.training.run_folder import RunFolder
from moe.training.step import Metrics, Program, State


@dataclasses.dataclass
class Skips:
    """Counts the steps that changed nothing, because their loss or gradient was not finite."""

    limit: int
    total: int = 0
    in_a_row: int = 0

    def note(self, step: int, metrics: Metrics) -> None:
        if jax.device_get(metrics.finite):
            self.in_a_row = 0
            return
        self.total, self.in_a_row = self.total + 1, self.in_a_row + 1
        cause = f"the loss is {float(metrics.loss):.4g} and the gradient norm {float(metrics.grad_norm):.4g}"
        if self.in_a_row > self.limit:
            raise Diverged(
                f"Training diverged at step {step - self.in_a_row + 1}: no step was finite from there to {step}, where "
                f"{cause}. None of them changed the weights. Try a lower optimizer.learning_rate in a new run_dir."
            )
        warn(f"Step {step} is skipped: {cause}.")

    def progress(self) -> dict[str, int]:
        return {"skipped_steps": self.total, "skipped_in_a_row": self.in_a_row}

    def resume(self, progress: Mapping[str, int]) -> None:
        self.total, self.in_a_row = progress["skipped_steps"], progress["skipped_in_a_row"]


def _profiled(folder: Path) -> contextlib.AbstractContextManager[None]:
    if jax.process_count() > 1:  # JAX raises where it finds another host's trace beside its own.
        folder /= f"process_{jax.process_index()}"
    return jax.profiler.trace(folder, create_perfetto_trace=True)


class Loop:
    def __init__(self, config: Config, program: Program, corpus: Corpus, folder: RunFolder) -> None:
        self._config, self._program, self._corpus, self._folder = config, program, corpus, folder
        self._schedule = build_schedule(config)
        self.cost = accounting.cost(program.abstract_model, config.train.seq_len)
        self.step_tokens = config.train.batch_size * config.train.seq_len
        self.skips = Skips(config.train.max_skips_in_a_row)

    def run(self, state: State, start: int) -> tuple[State, Row]:
        """The state after the last step, and its evaluation."""
        train, checkpoints = self._config.train, self._folder.checkpoints
        print("Compiling the training step", flush=True)
        advance = self._program.compiled_step
        # Virtual CPU devices deadlock when steps queue up. A GPU gets one step ahead, so that it never idles.
        ahead = 0 if jax.default_backend() == "cpu" else 1
        steps, (first_traced, last_traced) = range(start + 1, train.steps + 1), train.profile_steps or (0, 0)
        unchecked: list[tuple[int, Metrics, Any]] = []
        best, signal = processes.gather((checkpoints.best() or (0, math.inf))[1])[0], 0

        with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as trace:
            poll = cleanup.enter_context(processes.stop_requests(jax.sharding.get_mesh()))
            cleanup.callback(checkpoints.wait)
            logger = cleanup.enter_context(contextlib.closing(Logger(self._folder, start, train.steps)))
            logged, since = start, time.perf_counter()
            for step, batch in zip(steps, sampler.prefetch(self._batch, steps), strict=True):
                evaluates = self._is_due(step, train.eval_every)
                logs = evaluates or self._is_due(step, train.log_every)
                saves = self._is_due(step, self._config.checkpoint.every)
                if max(first_traced, start + 1) == step <= last_traced:
                    trace.enter_context(_profiled(logger.board_folder))
                with jax.profiler.StepTraceAnnotation("train", step_num=step):
                    state, metrics = advance(state, batch)
                    if not ahead:
                        jax.block_until_ready(state)  # Two programs' collectives must not overlap on CPU.
                    unchecked.append((step, metrics, poll()))
                    while len(unchecked) > (0 if logs or saves or signal or step == last_traced else ahead):
                        done, its_metrics, request = unchecked.pop(0)
                        self.skips.note(done, its_metrics)
                        signal = signal or int(request)
                logger.bar.update()

                paused = time.perf_counter()  # What follows is no part of the speed.
                checkpoints.check()
                if step == last_traced:
                    trace.close()
                held_out = self.evaluate(state, step) if evaluates else {}
                if logs:
                    logger.write(self._row(step, metrics, (paused - since) / (step - logged)) | held_out)
                    logged, since = step, paused
                if is_best := self._config.checkpoint.keep_best and held_out.get("val_loss", math.inf) < best:
                    best = held_out["val_loss"]
                # Weights that keep failing must not push the good checkpoints out.
                if (saves and not self.skips.in_a_row) or is_best or signal or step == train.steps:
                    logger.flush()
                    checkpoints.save(step, state.as_trees(), self.skips.progress() | held_out)
                if signal and step < train.steps:
                    raise Stopped(signal, step)
                since += time.perf_counter() - paused
        return state, held_out

    def evaluate(self, state: State, step: int) -> Row:
        row = evaluate(self._program.model(state), self._corpus, self._config.train).row()
        if math.isfinite(row["val_loss"]):
            return row
        if step == self._config.train.steps:
            raise Diverged(
                f"Training diverged by step {step}: the held-out loss is {row['val_loss']}. It was not saved."
            )
        warn(f"The held-out loss at step {step} is {row['val_loss']}.")
        return {}

    def _is_due(self, step: int, every: int | None) -> bool:
        return step == self._config.train.steps or (every is not None and step % every == 0)

    def _batch(self, step: int) -> jax.Array:
        train, tokens, shape = self._config.train, self._corpus.train, self._program.abstract_batch.shape[:2]
        windows = sampler.count_windows(tokens, train.seq_len)
        index = sampler.training_index(windows, step, seed=self._config.seed, batch_size=train.batch_size)
        return sampler.read_windows(tokens, index.reshape(shape), train.seq_len, self._program.batch_sharding)

    def _row(self, step: int, metrics: Metrics, seconds: float) -> Row:
        """Speed is the mean since the last row. All else belongs to this one step."""
        loss, grad_norm, finite, stats = jax.device_get(metrics)
        flops = self.cost.flops(self.step_tokens, int(stats.kept.sum())) / seconds
        row = {
            "step": step,
            "loss": float(loss),
            "grad_norm": float(grad_norm),
            "learning_rate": float(self._schedule(step - self.skips.total - int(finite))),
            "skipped_steps": self.skips.total,
            "tokens_per_second": self.step_tokens / seconds,
            "tflops": flops / 1e12,
        }
        if peak := machine.peak_flops(jax.sharding.get_mesh(), self._config.model.dtype):
            row["mfu"] = flops / peak
        return row | routing_row(stats)
