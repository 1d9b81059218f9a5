"""The callbacks that every run has in its first process: the progress bar, and the log for TensorBoard."""

import contextlib
import sys
import time
from collections.abc import Iterator

from tqdm import tqdm

from moe.files import progress_pace
from moe.training import messages, metrics
from moe.training.callbacks import Event, Reporter


@contextlib.contextmanager
def _as_if_not_installed(name: str) -> Iterator[None]:
    sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[name] is None:
            del sys.modules[name]


with _as_if_not_installed("torch"):  # tensorboardX would spend over a second importing it, for one type annotation.
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto import event_pb2
    from tensorboardX.proto.summary_pb2 import Summary

BOARD = "tensorboard"


class TensorBoard(Reporter):
    def on_start(self, event: Event) -> None:
        (event.path / BOARD).mkdir(exist_ok=True)
        # Not SummaryWriter, whose thread dies on a full disk and leaves its callers waiting.
        suffix = f".{time.time_ns()}"  # Its own names change only once a second.
        self._writer = EventsWriter(str(event.path / BOARD / "events"), suffix)
        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)  # Hides the steps that run again.
        self._write(event.step + 1, session_log=restart)

    def on_step(self, event: Event) -> None:
        if event.is_logged:
            scalars = [*metrics.scalars(event.metrics), *metrics.scalars_by_expert(event.metrics)]
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars]
            self._write(event.step, summary=Summary(value=values))

    def on_end(self, event: Event) -> None:
        self._writer.close()

    def _write(self, step: int, **content: object) -> None:
        self._writer.write_event(event_pb2.Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()


class ProgressBar(Reporter):
    def __init__(self, steps: int) -> None:
        self._steps = steps

    def on_start(self, event: Event) -> None:
        layout = "{percentage:3.0f}%|{bar}| {n}/{total}, {remaining} left{postfix}"
        self._bar = tqdm(initial=event.step, total=self._steps, bar_format=layout, mininterval=progress_pace())

    def on_step(self, event: Event) -> None:
        if event.is_logged:
            row = event.metrics
            status = f"loss {row['loss']:.3f}, dropped {row['drop_rate']:.1%}"
            status += f", {row['tokens_per_second']:,.0f} tokens/s, {row['tflops']:.3g} TFLOP/s"
            if "mfu" in row:
                status += f", MFU {row['mfu']:.0%}"
            self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()

    def on_evaluation(self, event: Event) -> None:
        self._bar.write(f"Step {event.step}: {messages.about_held_out(event.metrics)}")

    def on_end(self, event: Event) -> None:
        self._bar.close()
