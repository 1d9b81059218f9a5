"""The steps that changed nothing, because their loss or gradient was not finite."""

import collections

import jax

from moe.errors import Diverged, warn
from moe.runs.record import Progress
from moe.training.step import Metrics


class Skips:
    """Looking at a step waits for it, so that may happen a little later."""

    def __init__(self, limit: int, progress: Progress) -> None:
        self._limit = limit
        self._before = progress.get("skipped_steps", 0)
        self._skipped: list[int] = []
        self._unchecked: collections.deque[tuple[int, Metrics]] = collections.deque()
        self.in_a_row = progress.get("skipped_in_a_row", 0)

    def add(self, step: int, metrics: Metrics) -> None:
        self._unchecked.append((step, metrics))

    def check(self, *, leave: int = 0) -> None:
        """All but the newest `leave` steps."""
        while len(self._unchecked) > leave:
            self._note(*self._unchecked.popleft())

    def up_to(self, step: int) -> int:
        return self._before + sum(skipped <= step for skipped in self._skipped)

    def progress(self) -> Progress:
        return {"skipped_steps": self._before + len(self._skipped), "skipped_in_a_row": self.in_a_row}

    def _note(self, step: int, metrics: Metrics) -> None:
        if jax.device_get(metrics.finite):
            self.in_a_row = 0
            return
        self._skipped.append(step)
        self.in_a_row += 1
        cause = f"the loss is {float(metrics.outcome.loss):.4g} and the gradient norm {float(metrics.grad_norm):.4g}"
        if self.in_a_row > self._limit:
            raise Diverged(
                f"Training diverged at step {step - self.in_a_row + 1}: no step was finite from there to {step}, where "
                f"{cause}. None of them changed the weights. Try a lower optimizer.learning_rate in a new run_dir."
            )
        warn(f"Step {step} is skipped: {cause}.")
