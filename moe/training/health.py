"""How a run's loss behaves from step to step: what is skipped, what counts as a spike, and when it has diverged."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from moe.errors import Diverged, counted, warn
from moe.runs.folder import Row
from moe.runs.record import Progress
from moe.training.norms import NO_LIMITS, Limits, Metrics

WINDOW = 128  # Steps. This and the next two are as in MaxText and OLMo-core.
DEVIATIONS = 6
_FEWEST_TO_SKIP = WINDOW // 2
_FEWEST_TO_REPORT = 16
_LEAST_SPIKE = 0.1  # Near a loss of zero, many deviations can still be nothing.
_LAST_STEPS = 16
_KEY = "health"


class _Point(NamedTuple):
    step: int
    loss: float
    grad_norm: float


class _Spike(NamedTuple):
    """Steps that follow each other closely, each with a loss far above those before it."""

    step: int  # That of the highest loss.
    loss: float
    first_step: int
    last_step: int


class Health:
    """Follows every step's loss and gradient norm. Reading them waits for the step, so that is left to `check`.

    Attributes:
      in_a_row: How many of the latest steps were not finite.
    """

    def __init__(self, progress: Progress, *, max_in_a_row: int, skips_spikes: bool) -> None:
        self._max_in_a_row = max_in_a_row
        self._skips_spikes = skips_spikes
        self._unchecked: collections.deque[tuple[int, Metrics]] = collections.deque()
        self._skipped_before = progress.get("skipped_steps", 0)
        self._skipped: list[int] = []
        self._fatal: _Point | None = None  # The first step that was one too many in a row.
        self._failing_since = 0
        self.in_a_row = progress.get("skipped_in_a_row", 0)
        stored = progress.get(_KEY, {})
        self._first = _Point(*stored["first"]) if stored.get("first") else None
        self._recent = collections.deque(map(_Point._make, stored.get("recent", ())), maxlen=WINDOW + 1)
        self._spikes = list(map(_Spike._make, stored.get("spikes", ())))

    def progress(self) -> Progress:
        return {
            "skipped_steps": self._skipped_before + len(self._skipped),
            "skipped_in_a_row": self.in_a_row,
            _KEY: {"first": self._first, "recent": list(self._recent), "spikes": list(self._spikes)},
        }

    def limits(self, step: int) -> Limits:
        """Returns the loss and the norm above which `step` is skipped. All but the step before it must be checked."""
        if not self._skips_spikes or len(window := self._window(step)) < _FEWEST_TO_SKIP:
            return NO_LIMITS
        return Limits(*np.minimum(_far_above(window), np.finfo(np.float32).max).astype(np.float32))

    def _window(self, step: int) -> Float[np.ndarray, "steps 2"]:
        """Leaves out the step before, which may still be running when `step` is launched."""
        return np.array([point[1:] for point in self._recent if point.step < step - 1][-WINDOW:])

    def add(self, step: int, metrics: Metrics) -> None:
        self._unchecked.append((step, metrics))

    def check(self, *, leave: int = 0) -> None:
        """Looks at all but the newest `leave` steps, and so waits for them."""
        while len(self._unchecked) > leave:
            point = self._note(*self._unchecked.popleft())
            if self.in_a_row > self._max_in_a_row and self._fatal is None:
                self._fatal, self._failing_since = point, point.step - self.in_a_row + 1

    def raise_if_diverged_by(self, step: int) -> None:
        """All processes must call it alike, since they then save together. One may have checked further than others."""
        if self._fatal is not None and self._fatal.step <= step:
            self.check()  # So that the counts are those of the state.
            raise Diverged(
                f"Training diverged at step {self._failing_since}: no step was finite from there to "
                f"{self._fatal.step}, where {_in_words(self._fatal)}. None of them changed the weights. Try a lower "
                "optimizer.learning_rate in a new run_dir."
            )

    def skipped_up_to(self, step: int) -> int:
        return self._skipped_before + sum(skipped <= step for skipped in self._skipped)

    def _note(self, step: int, metrics: Metrics) -> _Point:
        figures = metrics.outcome.loss, metrics.outcome.stats.aux_loss, metrics.grad_norm, metrics.is_taken
        loss, aux_loss, grad_norm, is_taken = map(float, jax.device_get(figures))
        point, is_finite = _Point(step, loss, grad_norm), math.isfinite(loss + aux_loss + grad_norm)
        self.in_a_row = 0 if is_finite else self.in_a_row + 1
        if not is_taken:
            self._skipped.append(step)
            if self.in_a_row <= self._max_in_a_row:
                warn(f"Step {step} is skipped{' as a spike' if is_finite else ''}: {_in_words(point)}.")
        if is_finite:
            self._first = self._first or point
            if loss > self._usual_loss(step, self._first.loss):
                self._add_spike(point)
            self._recent.append(point)  # Skipped or not, so that a lasting change is soon taken for usual.
        return point

    def _usual_loss(self, step: int, first: float) -> float:
        """Returns the highest loss that is no spike. The first loss bounds it, since a slow climb widens the window."""
        doubled = first + max(abs(first), 1)
        if len(window := self._window(step)) < _FEWEST_TO_REPORT:
            return doubled
        return min(doubled, max(_far_above(window)[0], window[:, 0].mean() + _LEAST_SPIKE))

    def _add_spike(self, point: _Point) -> None:
        spike = _Spike(point.step, point.loss, point.step, point.step)
        if self._spikes and point.step - self._spikes[-1].last_step <= _LAST_STEPS:
            before = self._spikes.pop()
            highest = max(before, spike, key=lambda own: own.loss)
            spike = highest._replace(first_step=before.first_step, last_step=point.step)
        self._spikes.append(spike)

    def last_sound_step(self) -> int:
        """Returns the last step whose weights went on to give a usual loss, before any spike that led to the end."""
        last = self._recent[-1].step if self._recent else 0
        is_spiking = self._spikes and last - self._spikes[-1].last_step <= _LAST_STEPS
        return (self._spikes[-1].first_step - 1 if is_spiking else last) - 1

    def figures(self) -> Row:
        """Returns what a summary says of the loss over all steps so far."""
        problems = [_about_spikes(self._spikes)] if self._spikes else []
        if self._first and (last := self._last_losses(self._first)) and min(last) > self._first.loss:
            problems.append(
                f"The loss ended at {np.mean(last):.4g}, above the {self._first.loss:.4g} of step {self._first.step}."
            )
        spikes = [spike._asdict() for spike in self._spikes]
        return {"first_loss": self._first and self._first.loss, "spikes": spikes, "problems": problems}

    def _last_losses(self, first: _Point) -> list[float]:
        """Returns several, since one batch may be harder than the first by chance."""
        count = min(_LAST_STEPS, math.ceil((self._recent[-1].step - first.step) / 4))
        return [point.loss for point in self._recent][-count:] if count else []


def without_losses(progress: Progress) -> Progress:
    """Returns a trunk's progress for a branch whose losses mean something else."""
    return {key: value for key, value in progress.items() if key != _KEY}


def _far_above(window: Float[np.ndarray, "steps 2"]) -> Float[np.ndarray, " 2"]:
    return window.mean(0) + DEVIATIONS * window.std(0)


def _in_words(point: _Point) -> str:
    return f"the loss is {point.loss:.4g} and the gradient norm {point.grad_norm:.4g}"


def _about_spikes(spikes: Sequence[_Spike]) -> str:
    worst = max(spikes, key=lambda spike: spike.loss)
    how_often = f" {counted(len(spikes), 'time')}, at worst" if len(spikes) > 1 else ""
    return f"The loss spiked{how_often} to {worst.loss:.4g} at step {worst.step}."
