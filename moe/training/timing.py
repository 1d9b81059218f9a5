"""How long the steps take: a stopwatch for their speed, and the profiler."""

import contextlib
import math
import time
from collections.abc import Iterator
from pathlib import Path

import jax

from moe.ops import cards
from moe.runtime.chips import CHIPS


class Stopwatch:
    """Runs from the launch of a step until the devices are known to be idle. So it leaves evaluating and saving out."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._steps = 0
        self._since: float | None = None
        self._before = math.nan

    def launch(self) -> None:
        self._steps += 1
        if self._since is None:
            self._since = time.perf_counter()

    def pause(self) -> None:
        self._seconds = self._elapsed()
        self._since = None

    @property
    def has_steps(self) -> bool:
        return self._steps > 0

    def seconds_per_step(self) -> float:
        """Returns the mean since the last reset, or until then that before it."""
        return self._elapsed() / self._steps if self._steps else self._before

    def reset(self) -> None:
        """Starts the count anew, while the watch is paused."""
        self._before = self.seconds_per_step()
        self._seconds = 0.0
        self._steps = 0

    def _elapsed(self) -> float:
        return self._seconds if self._since is None else self._seconds + time.perf_counter() - self._since


class Profiler(contextlib.ExitStack):
    """Traces the steps from `first` to `last`, as far as they are still to come."""

    def __init__(self, folder: Path, window: tuple[int, int] | None, done: int) -> None:
        super().__init__()
        first, self.last = window or (0, 0)
        self._first = max(first, done + 1)
        # JAX raises where it finds another host's trace beside its own.
        self._folder = folder / f"process_{jax.process_index()}" if jax.process_count() > 1 else folder

    @contextlib.contextmanager
    def around(self, step: int) -> Iterator[None]:
        if self._first == step <= self.last:
            self.enter_context(jax.profiler.trace(self._folder, create_perfetto_trace=True))
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            yield

    def after(self, step: int) -> None:
        if step == self.last:
            self.close()


def peak_flops(mesh: jax.sharding.Mesh, dtype: str) -> float | None:
    """Returns the peak FLOP/s of all the mesh's cards together, where it is known."""
    kind = mesh.devices.flat[0].device_kind
    by_name = {chip.name: chip for chip in CHIPS.values()}
    chip = CHIPS["a100"] if cards.is_card("A100", kind) else by_name.get(kind)
    if chip is None or dtype != "bfloat16":
        return None
    return chip.bf16_tflops * 1e12 * mesh.size
