"""The errors that users see, and the checks that raise them."""

import contextlib
import difflib
import importlib
import inspect
import itertools
import math
import numbers
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any


class UsageError(ValueError):
    """Raised for a mistake in arguments, a config or a file. Commands print it without a traceback."""

    exit_code = 2


class RunError(RuntimeError):
    """Raised when a run cannot go on, though its input was right. Commands print it without a traceback."""

    exit_code = 1


class Stopped(KeyboardInterrupt):
    """A signal stopped the run, which has saved. It is no `Exception`, so that a loop over runs ends too."""

    def __init__(self, number: int, step: int) -> None:
        name = signal.Signals(number).name
        super().__init__(f"Stopped by {name}, and saved step {step}. The same command or call resumes.")
        self.exit_code = 128 + number


class Diverged(RunError):
    """The loss is no longer finite. Running again would end the same way."""


class UsageWarning(UserWarning):
    """Warns that a setting will not do what it seems to. Python's filters apply, and commands print it as one line.

    Example:
      import warnings

      warnings.filterwarnings("ignore", "The run reads .* times over", moe.UsageWarning)
    """


def note(message: str) -> None:
    """Prints to stderr, beside a command's output, which may be JSON."""
    print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    """Issues a `UsageWarning` from the nearest line outside this package."""
    home, stack = Path(__file__).parent, traceback.walk_stack(inspect.currentframe())
    ours = itertools.takewhile(lambda entry: Path(entry[0].f_code.co_filename).is_relative_to(home), stack)
    warnings.warn(message, UsageWarning, stacklevel=len(list(ours)) + 1)


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Prints every `UsageWarning` that no filter hides as one line, without a file's name and code."""
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: Any, **options: Any) -> None:
        if issubclass(category, UsageWarning):
            note(f"Warning: {message}")
        else:
            show_others(message, category, *where, **options)

    with warnings.catch_warnings():
        warnings.simplefilter("always", UsageWarning, append=True)
        warnings.showwarning = show
        yield


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError | ValueError) and "out of memory" in text)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300]


def collective_advice(error: BaseException) -> str | None:
    """Returns the setting that avoids an error of XLA's collectives on GPUs, if it is one."""
    text = str(error).lower().replace("_", " ")
    if not isinstance(error, RuntimeError | ValueError) or isinstance(error, UsageError | RunError):
        return None
    if "fallback to nccl is not allowed" in text or "peer access" in text:
        return (
            "These GPUs cannot reach each other's memory, as the ragged exchange needs. Set model.moe.transport=padded."
        )
    if "nccl" in text:
        return (
            "NCCL failed between the GPUs. model.moe.transport=padded avoids the ragged exchange, and "
            "NCCL_P2P_DISABLE=1 their direct links. NCCL_DEBUG=WARN shows the cause."
        )
    return None


def import_extra(module: str, purpose: str, extra: str = "hf") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"{purpose} needs {module}. In the clone, run: pip install '.[{extra}]'") from error


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def first_of(things: Sequence[object]) -> str:
    return f"{things[0]} and {len(things) - 1:,} more" if len(things) > 1 else str(things[0])


def suggest(word: object, choices: Iterable[str]) -> str:
    """Returns a sentence that names the closest choice, or else all of them."""
    choices = list(choices)
    if close := difflib.get_close_matches(str(word), choices, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(choices)}."


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise UsageError(f"{name}={value!r} is unknown. {suggest(value, choices)}")


def check_format(found: object, known: int, where: object) -> None:
    if found not in range(1, known + 1):
        raise UsageError(
            f"{where} has format version {found!r}, and this release reads up to version {known}. "
            "Upgrade ragged-moe to open it."
        )


def check_counts(minimum: int = 1, /, **counts: object) -> None:
    for name, value in counts.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
            raise UsageError(f"{name} must be a whole number of at least {minimum}, got {value!r}.")


def check_non_negative(**values: object) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
            raise UsageError(f"{name} must be a finite number of at least 0, got {value!r}.")


def check_positive(**values: object) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
            raise UsageError(f"{name} must be a finite number above 0, got {value!r}.")


def check_options(name: str, options: Iterable[str], function: Callable[..., Any]) -> None:
    """Refuses options that are no keyword-only arguments of `function`."""
    accepted = [p.name for p in inspect.signature(function).parameters.values() if p.kind == p.KEYWORD_ONLY]
    for option in options:
        if option not in accepted:
            raise UsageError(
                f"{name}.{option} is unknown. {suggest(option, accepted) if accepted else 'It takes none.'}"
            )


def check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise UsageError(f"{name} must be true or false, got {value!r}.")
