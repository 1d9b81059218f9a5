"""The form of an op's table of back ends: what each one takes, and where it is the default."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterator
from types import ModuleType

import jax

from moe.errors import UsageError, check_choice, warn
from moe.ops import cards, native

HALF_PRECISION = ("bfloat16", "float16")
_HARDWARE = {"cuda": "an NVIDIA GPU", "cpu": "a CPU"}


@dataclasses.dataclass(frozen=True)
class Problem:
    """What decides between an op's back ends."""

    platform: str
    dtype: str
    is_exported: bool = False  # For `jax.export`, whose programs may run in another process.
    # Of attention:
    seq: int = 1
    head_dim: int = 64
    is_plain: bool = True  # Without padding, segments and sinks.


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackEnd:
    """A row of a table. Its code is the module of its name's first word, in the op's package.

    Attributes:
      platform: The only one that it runs on.
      capabilities: The compute capabilities of the NVIDIA cards that it runs on, from the first to below the second.
      takes: Whether it can solve a problem, which `needs` puts in words.
      is_default: Whether it wants a problem that it takes, and that no row above it wanted.
      why_missing: Why this machine lacks it, with the remedy, if it does.
      instead: What to use where it fails.
    """

    name: str
    platform: str | None = None
    capabilities: tuple[float, float] = (8, float("inf"))
    takes: Callable[[Problem], bool] = lambda _: True
    needs: str = ""
    is_default: Callable[[Problem], bool] = lambda _: False
    why_missing: Callable[[], str | None] = lambda: None
    instead: str

    @property
    def is_interpreted(self) -> bool:
        return self.name.endswith("_interpret")

    def interpreted(self) -> "BackEnd":
        """The same GPU kernels in Pallas's interpreter, which runs anywhere."""
        return dataclasses.replace(self, name=f"{self.name}_interpret", platform=None, is_default=lambda _: False)

    def runs_on(self, platform: str) -> bool:
        if self.platform != "cuda" or platform != "cuda":
            return self.platform in (None, platform)
        first, end = self.capabilities
        capability = cards.live_compute_capability()
        return capability is None or first <= capability < end  # A card that is only compiled for is a recent one.


def native_back_end(instead: str) -> BackEnd:
    return BackEnd(
        name="native",
        platform="cpu",
        takes=lambda problem: problem.dtype in native.DTYPES,
        needs="float32, bfloat16 or float16",
        is_default=lambda problem: not problem.is_exported,
        why_missing=lambda: native.why_missing(),
        instead=instead,
    )


@functools.cache
def _say_once(cause: str) -> None:
    warn(f"Using slower kernels in plain JAX, such as tiled, since the native ones cannot be built: {cause}.")


@dataclasses.dataclass(frozen=True)
class Table:
    """`argument` is what users call the choice, and `package` holds a module for each row."""

    argument: str
    package: str
    rows: tuple[BackEnd, ...]

    @property
    def names(self) -> list[str]:
        return [row.name for row in self.rows]

    def __getitem__(self, name: str) -> BackEnd:
        check_choice(self.argument, name, self.names)
        return self.rows[self.names.index(name)]

    def check_name(self, name: str | None) -> None:
        if name is not None:
            check_choice(self.argument, name, self.names)

    def without(self, name: str) -> "Table":
        return dataclasses.replace(self, rows=tuple(row for row in self.rows if row.name != name))

    def suited(self, problem: Problem) -> Iterator[BackEnd]:
        return (row for row in self.rows if row.runs_on(problem.platform) and row.takes(problem))

    def choose(self, name: str | None, problem: Problem) -> BackEnd:
        """The default for `problem`, or else the named back end, which runs or raises."""
        if name is None:
            return self._default(problem)
        row = self[name]
        if not row.takes(problem):
            self._refuse(row, f"needs {row.needs}")
        if row.platform not in (None, problem.platform):
            self._refuse(row, f"needs {_HARDWARE[row.platform]}, and JAX is on {problem.platform}")
        if cause := row.why_missing():
            self._refuse(row, f"cannot be built: {cause}")
        return row

    def _default(self, problem: Problem) -> BackEnd:
        for row in self.suited(problem):
            if row.is_default(problem):
                if not (cause := row.why_missing()):
                    return row
                _say_once(cause)
        raise AssertionError(f"The table of {self.package} has no default for {problem}.")

    def _refuse(self, row: BackEnd, reason: str) -> None:
        raise UsageError(f"{self.argument}={row.name!r} {reason}. Leave it unset, or use {row.instead!r}.")

    def function(self, row: BackEnd, name: str) -> Callable:
        function = getattr(self._module(row), name)
        return functools.partial(function, interpret=True) if row.is_interpreted else function

    def _module(self, row: BackEnd) -> ModuleType:
        """Imported late: Pallas takes a second, and a JAX may lack its GPU parts."""
        try:
            return importlib.import_module(f"{self.package}.{row.name.partition('_')[0]}")
        except ImportError as error:
            raise UsageError(
                f"{self.argument}={row.name!r} is not available in JAX {jax.__version__}: {error}. Use {row.instead!r}."
            ) from error
