"""All that changes the whole process. Only commands call it, so that a notebook stays as its owner set it up."""

import atexit
import ctypes
import gc
import logging
import platform
import re
import sys
import traceback
import warnings
from pathlib import Path

from moe.runtime.hardware import has_nvidia_gpu

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def for_a_command() -> None:
    quiet_logs()
    gc.set_threshold(100_000)  # Importing and tracing make millions of objects, and few cycles.
    atexit.register(gc.freeze)  # Or Python looks through them all for most of a second as it exits.
    # A user's part may import the files beside it at any time. Last, so that they shadow no installed package.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def _configure_jax(name: str, value: object) -> None:
    import jax  # Not before a command has checked its arguments.

    jax.config.update(name, value)


def keep_freed_memory() -> None:
    """Has glibc keep freed memory, which XLA on CPU allocates anew at each step, and would fault in again.

    Call it before JAX starts.
    """
    if platform.libc_ver()[0] == "glibc" and not has_nvidia_gpu():
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        # Only the main thread's heap can hold on to blocks this large.
        _configure_jax("jax_cpu_enable_async_dispatch", False)


def keep_off_the_gpus() -> None:
    _configure_jax("jax_platforms", "cpu")


def quiet_logs() -> None:
    """Keeps tracebacks that say nothing new from the user."""
    # Each of Orbax's threads logs the error that the save then raises.
    logging.getLogger("absl").addFilter(lambda record: not record.exc_info)
    # With the `plan` extra and no GPU, JAX complains about CUDA at start-up. Nothing is wrong.
    if not has_nvidia_gpu():
        logging.getLogger("jax._src.xla_bridge").addFilter(lambda record: "xla_cuda" not in record.getMessage())
    _hush_abandoned_work()


def _hush_abandoned_work() -> None:
    """Hides the tracebacks of the reads and writes that Orbax abandons when another has failed."""
    warnings.filterwarnings("ignore", r"coroutine '(Store\.|_?read_|.*serialize).* was never awaited")
    earlier_hook = sys.unraisablehook
    if getattr(earlier_hook, "__module__", None) == __name__:
        return

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        is_in_orbax = any("orbax" in frame.filename for frame in traceback.extract_tb(unraisable.exc_traceback))
        if not is_in_orbax and str(unraisable.exc_value) != "Event loop is closed":
            earlier_hook(unraisable)

    sys.unraisablehook = hook
    storage = re.compile("orbax|tensorstore|OCDBT")
    logging.getLogger("asyncio").addFilter(lambda record: not storage.search(record.getMessage()))
