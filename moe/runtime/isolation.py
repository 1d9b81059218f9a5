"""Making a call in a process of its own. A kernel that never returns can be stopped in no other way."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import jax

from moe.errors import RunError, first_line
from moe.runtime import setup

T = TypeVar("T")

SECONDS = 300  # Starting, compiling and NumPy's share included.


def _environment() -> dict[str, str]:
    """Returns the environment for a child that runs this code, while this process may hold most of the card."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return environment | {"JAX_PLATFORMS": "cpu"} if jax.local_devices()[0].platform == "cpu" else environment


def isolated(call: Callable[[], T]) -> T:
    """Runs `call` in a process of its own, through pickle. An error, a crash or a timeout there is a `RunError`."""
    with tempfile.TemporaryDirectory(prefix="moe-") as folder:
        file = Path(folder, "call")
        file.write_bytes(pickle.dumps(call))
        card = jax.local_devices()[0].local_hardware_id
        command = [sys.executable, "-P", "-m", __name__, str(file), str(SECONDS), str(card)]
        done = subprocess.run(command, env=_environment(), capture_output=True, text=True, errors="replace")
        if done.returncode == -signal.SIGALRM:
            raise RunError(f"It had not ended after {SECONDS} seconds, and may have deadlocked.")
        if done.returncode:
            last_words = done.stderr.strip().rpartition("\n")[2]
            raise RunError(f"Its process ended with code {done.returncode}. {last_words}")
        result, failure = pickle.loads(file.read_bytes())
    if failure:
        raise RunError(failure)
    return result


def _serve(file: Path, seconds: int, card: str) -> None:
    # The alarm is this process's own, so it frees the card even if the caller was killed.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(seconds)
    setup.quiet_logs()
    jax.config.update("jax_cuda_visible_devices", card)  # JAX reads no variable of this name.
    outcome: tuple[object, str | None]
    try:
        outcome = pickle.loads(file.read_bytes())(), None
    except Exception as error:  # As text, since XLA's errors do not pickle.
        outcome = None, f"{type(error).__name__}: {first_line(error)}"
    file.write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
