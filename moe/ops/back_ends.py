"""What a back end says of itself, and how one is chosen. `table.py` lists them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType

import jax

from moe.errors import RunError, UsageError, check_choice, warn
from moe.ops import cards
from moe.ops.tuning import read_tuning, tuning_key

_HARDWARE = {"cuda": "an NVIDIA GPU", "cpu": "a CPU"}


@dataclasses.dataclass(frozen=True)
class Problem:
    """What decides between an op's back ends."""

    platform: str
    dtype: str
    is_exported: bool = False  # For `jax.export`, whose programs may run in another process.
    # Of the experts' products:
    widths: tuple[int, int] = (0, 0)
    activation: str | None = None
    # Of attention:
    seq: int = 1
    head_dim: int = 64
    is_plain: bool = True  # Without padding, segments and sinks.


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackEnd:
    """One way to compute an op, and where it can.

    Attributes:
      code: Its module for each op.
      platform: The only one that it runs on.
      capabilities: The compute capabilities of the NVIDIA cards that it runs on, from the first to below the second.
      takes: Whether it can solve a problem, which `needs` puts in words.
      is_default: Whether it wants a problem that it takes, and that no back end before it wanted.
      why_missing: Why this machine lacks it, with the remedy, if it does.
      is_persistent: Its kernels loop over tiles and wait on barriers, so a fault in them may never return.
      instead: What to use where it fails.
    """

    name: str
    code: Callable[[], Mapping[str, ModuleType]] = dict
    is_interpreted: bool = False
    platform: str | None = None
    capabilities: tuple[float, float] = (8, float("inf"))
    takes: Callable[[Problem], bool] = lambda _: True
    needs: str = ""
    is_default: Callable[[Problem], bool] = lambda _: False
    why_missing: Callable[[], str | None] = lambda: None
    is_persistent: bool = False
    instead: str

    def interpreted(self) -> "BackEnd":
        """Returns the same GPU kernels in Pallas's interpreter, which runs anywhere."""
        name = f"{self.name}_interpret"
        return dataclasses.replace(self, name=name, is_interpreted=True, platform=None, is_default=lambda _: False)

    def why_not_on(self, platform: str) -> str | None:
        if self.platform not in (None, platform):
            return f"needs {_HARDWARE[self.platform]}, and JAX is on {platform}"
        first, end = self.capabilities
        capability = cards.compute_capability() if self.platform == "cuda" else None
        if capability is not None and not first <= capability < end:
            return f"does not run on {cards.device_kind()}, whose compute capability is {capability}"
        return None

    def why_not(self, problem: Problem) -> str | None:
        """Returns why it cannot solve `problem`, as the rest of a sentence that begins with its name."""
        if not self.takes(problem):
            return f"needs {self.needs}"
        if reason := self.why_not_on(problem.platform):
            return reason
        cause = self.why_missing()
        return cause and f"is not available: {cause}"


@functools.cache
def _say_once(name: str, cause: str) -> None:
    warn(f"Going without the {name} kernels, on the best that are left, since {cause}.")


# By op and name. For the rest of the process, none of these is a default.
_failed: set[tuple[str, str]] = set()


@dataclasses.dataclass(frozen=True)
class Op:
    """An operation and its back ends, in the order in which they are the default. Users choose one by `argument`."""

    name: str
    argument: str
    back_ends: tuple[BackEnd, ...]

    @property
    def names(self) -> list[str]:
        return [back_end.name for back_end in self.back_ends]

    def __getitem__(self, name: str) -> BackEnd:
        check_choice(self.argument, name, self.names)
        return self.back_ends[self.names.index(name)]

    def check_name(self, name: str | None) -> None:
        if name is not None:
            check_choice(self.argument, name, self.names)

    def without(self, name: str) -> "Op":
        return dataclasses.replace(
            self, back_ends=tuple(back_end for back_end in self.back_ends if back_end.name != name)
        )

    def suited(self, problem: Problem) -> Iterator[BackEnd]:
        return (
            back_end
            for back_end in self.back_ends
            if not back_end.why_not_on(problem.platform) and back_end.takes(problem)
        )

    def tuning_key(self, problem: Problem) -> str:
        return tuning_key(self.name, problem.dtype, *problem.widths, problem.activation)

    def choose(self, name: str | None, problem: Problem) -> BackEnd:
        """Returns the named back end, or without a name the default for `problem`. Raises if a named one cannot run."""
        if name is None:
            return self._default(problem)
        back_end = self[name]
        if reason := back_end.why_not(problem):
            raise UsageError(f"{self.argument}={name!r} {reason}. Leave it unset, or use {back_end.instead!r}.")
        return back_end

    def _default(self, problem: Problem) -> BackEnd:
        """Returns the back end that `moe tune` found fastest on this card, or else the first that wants `problem`."""
        fastest = read_tuning().fastest.get(self.tuning_key(problem)) if problem.platform == "cuda" else None
        for back_end in sorted(self.suited(problem), key=lambda back_end: back_end.name != fastest):
            if back_end.is_default(problem) and (self.name, back_end.name) not in _failed:
                if not (cause := back_end.why_missing()):
                    return back_end
                _say_once(back_end.name, cause)
        raise RunError(f"Every back end of {self.name} has failed its check here. `moe doctor` shows how.")

    def give_up(self, name: str) -> None:
        """Stops using this back end as a default, for the rest of the process."""
        _failed.add((self.name, name))
        jax.clear_caches()  # Programs hold the choice that they were made with.

    def function(self, back_end: BackEnd, name: str) -> Callable:
        function = getattr(back_end.code()[self.name], name)
        return functools.partial(function, interpret=True) if back_end.is_interpreted else function
