"""A run's callbacks together: making those that a config names, calling them in order, and keeping their states."""

import collections
import contextlib
import copy
import inspect
import json
from collections.abc import Iterable, Sequence

from moe.config import parts
from moe.config.schema import Config
from moe.errors import UsageError
from moe.runs.record import Progress
from moe.training.callbacks import Callback, Event, Reporter, as_json
from moe.training.trackers import TRACKERS, Tracker


def named_callbacks(config: Config) -> list[Callback]:
    callbacks = []
    for name, options in config.callbacks.items():
        kind = parts.find_part("callbacks", name, TRACKERS, allow_import=True)
        if not (inspect.isclass(kind) and issubclass(kind, Callback)):
            raise UsageError(f"callbacks: {name} is no subclass of moe.Callback.")
        try:
            inspect.signature(kind).bind(**options)
        except TypeError as error:
            raise UsageError(f"callbacks: {name} cannot be made from {options}: {error}.") from error
        callbacks.append(kind(**options))
    return callbacks


def checked_callbacks(given: Iterable[Callback]) -> list[Callback]:
    callbacks = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise UsageError(f"callbacks must hold instances of moe.Callback, such as [Mine()]; got {callback!r:.60}.")
    return callbacks


class Hooks:
    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._first = [callback for callback in callbacks if not callback.runs_last]
        self._last = [callback for callback in callbacks if callback.runs_last]
        self._started: list[Callback] = []
        self._of_absent_callbacks: dict[str, object] = {}
        # A state belongs to a class, by name, so that a callback may move between a notebook and a file.
        self._by_name: dict[str, Callback] = {}
        seen: collections.Counter[str] = collections.Counter()
        for callback in callbacks:
            name = type(callback).__name__
            seen[name] += 1
            self._by_name[f"{name} {seen[name]}"] = callback

    def start(self, event: Event) -> None:
        for callback in self._first + self._last:
            event.is_complete = callback.runs_last
            event.hand_to(callback.on_start)
            self._started.append(callback)
        event.close()

    def on_step(self, event: Event) -> None:
        for callback in self._first:
            event.hand_to(callback.on_step)

    def on_evaluation(self, event: Event) -> None:
        for callback in self._first:
            event.hand_to(callback.on_evaluation)

    def complete_step(self, event: Event) -> None:
        """Calls the callbacks that run last, before any checkpoint, which holds their states too."""
        self._hand_over(event, [callback for callback in self._last if not isinstance(callback, Reporter)])

    def report(self, event: Event) -> None:
        self._hand_over(event, [callback for callback in self._last if isinstance(callback, Reporter)])
        event.close()

    def _hand_over(self, event: Event, callbacks: Sequence[Callback]) -> None:
        event.is_complete = True
        for callback in callbacks:
            event.hand_to(callback.on_step)
            if "val_loss" in event.added:
                event.hand_to(callback.on_evaluation)

    def end(self, event: Event) -> None:
        """Ends each callback that has started, even if one before it fails."""

        def end_one(callback: Callback) -> None:
            event.is_complete = callback.runs_last
            event.hand_to(callback.on_end)

        with contextlib.ExitStack() as turns:
            turns.callback(event.close)
            for callback in reversed(self._started):
                turns.callback(end_one, callback)

    def progress(self) -> Progress:
        """Returns the callbacks' states as text, since one may hold infinities and a checkpoint's record cannot."""
        states = {
            name: as_json(callback.state, f"{type(callback).__name__}.state")
            for name, callback in self._by_name.items()
            if callback.state
        }
        states |= self._of_absent_callbacks
        return {"callbacks": json.dumps(states)} if states else {}

    def restore(self, progress: Progress, *, resumed: bool) -> None:
        """Restores the callbacks' states, from the run's own checkpoint if it `resumed`, or else from its trunk's."""
        saved = json.loads(progress.get("callbacks", "{}"))
        for name, callback in self._by_name.items():
            # One object may serve several runs, and each must find the state that it was made with.
            initial = vars(callback).setdefault("_initial_state", callback.state)
            is_ours = resumed or not isinstance(callback, Tracker)
            callback.state = saved[name] if name in saved and is_ours else copy.deepcopy(initial)
        if resumed:  # A callback that this call lacks may be back in the next.
            self._of_absent_callbacks = {name: state for name, state in saved.items() if name not in self._by_name}
