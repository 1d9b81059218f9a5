"""Requests to stop a run, which all of its processes must heed at the same step."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TextIO

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

BY_CALLBACK = 1  # Below the signals' numbers, so that a signal prevails.


class _Output:
    """A stream that tells `on_closing` when its reader has left, and does not raise."""

    def __init__(self, stream: TextIO, on_closing: Callable[[], None]) -> None:
        self._stream = stream
        self._on_closing = on_closing

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except BrokenPipeError:
            self._on_closing()
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except BrokenPipeError:
            self._on_closing()


class StopRequests:
    def __init__(self, mesh: jax.sharding.Mesh) -> None:
        self._mesh = mesh
        self._own = 0
        self._agreed = 0
        self._under_way: Int[Array, ""] | None = None

    @contextlib.contextmanager
    def taking_signals(self) -> Iterator[None]:
        """Holds SIGTERM and Ctrl-C back, unless Ctrl-C comes twice."""

        def note(number: int, _: FrameType | None) -> None:
            if number == self._own == signal.SIGINT:
                raise KeyboardInterrupt
            self._own = number

        with contextlib.ExitStack() as cleanup:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGTERM, signal.SIGINT):
                    cleanup.callback(signal.signal, number, signal.signal(number, note))
            yield

    @contextlib.contextmanager
    def watching_output(self) -> Iterator[None]:
        """Has a closed pipe stop the run as a signal does, whoever prints to it."""

        def note() -> None:
            if self._own <= BY_CALLBACK:  # Ctrl-C also ends the reader, and is the cause.
                self._own = signal.SIGPIPE

        out, err = (_Output(stream, note) for stream in (sys.stdout, sys.stderr))
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):  # type: ignore[type-var]
            yield

    def poll(self, by_callback: bool, *, wait: bool) -> int:
        """Returns the number of a signal that any process got, `BY_CALLBACK`, or 0. All processes must poll alike.

        Args:
          wait: If not, the answer is that to the poll before, so that asking does not leave the devices idle.
        """
        if by_callback and not self._own:
            self._own = BY_CALLBACK
        if jax.process_count() == 1:
            return self._own
        spread = jax.NamedSharding(self._mesh, jax.P(self._mesh.axis_names))
        requests = jax.make_array_from_callback((self._mesh.size,), spread, lambda _: np.array([self._own], np.int32))
        earlier, self._under_way = self._under_way, jnp.max(requests)
        answer = self._under_way if wait else earlier
        if answer is not None:
            self._agreed = max(self._agreed, int(answer))
        return self._agreed
