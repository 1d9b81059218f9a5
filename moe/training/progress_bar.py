"""The progress bar that every run has, in its first process."""

from tqdm import tqdm

from moe.files import progress_pace
from moe.training import messages
from moe.training.callbacks import Event, Reporter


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
