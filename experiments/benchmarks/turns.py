"""A callback with which two runs, of any version, take turns on one machine."""

import sys

import moe

STEPS = 20  # In a turn.


class Turns(moe.Callback):
    """Each line of input lets the run take a turn. It stops with its input."""

    def on_step(self, event: moe.Event) -> None:
        if event.step % STEPS == 1:
            if event.step > 1:
                print("\nwaiting", flush=True)
            if not sys.stdin.readline():
                event.stop()
