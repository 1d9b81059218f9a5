"""The form of an op's table of back ends: what each one takes, and where it is the default."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterator

import jax

from moe.errors import RunError, UsageError, check_choice, warn
from moe.ops import cards, native
from moe.ops.tuning import read_tuning, tuning_key

HALF_PRECISION = ("bfloat16", "float16")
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
    """A row of a table. Its code is the module of its name's first word, in the op's package.

    Attributes:
      platform: The only one that it runs on.
      capabilities: The compute capabilities of the NVIDIA cards that it runs on, from the first to below the second.
      takes: Whether it can solve a problem, which `needs` puts in words.
      is_default: Whether it wants a problem that it takes, and that no row above it wanted.
      why_missing: Why this machine lacks it, with the remedy, if it does.
      is_persistent: Its kernels loop over tiles and wait on barriers, so a fault in them may never return.
      instead: What to use where it fails.
    """

    name: str
    platform: str | None = None
    capabilities: tuple[float, float] = (8, float("inf"))
    takes: Callable[[Problem], bool] = lambda _: True
    needs: str = ""
    is_default: Callable[[Problem], bool] = lambda _: False
    why_missing: Callable[[], str | None] = lambda: None
    is_persistent: bool = False
    instead: str

    @property
    def module(self) -> str:
        return self.name.partition("_")[0]

    @property
    def is_interpreted(self) -> bool:
        return self.name.endswith("_interpret")

    def interpreted(self) -> "BackEnd":
        """The same GPU kernels in Pallas's interpreter, which runs anywhere."""
        return dataclasses.replace(self, name=f"{self.name}_interpret", platform=None, is_default=lambda _: False)

    def why_not_on(self, platform: str) -> str | None:
        if self.platform not in (None, platform):
            return f"needs {_HARDWARE[self.platform]}, and JAX is on {platform}"
        first, end = self.capabilities
        capability = cards.compute_capability() if self.platform == "cuda" else None
        if capability is not None and not first <= capability < end:
            return f"does not run on {cards.device_kind()}, whose compute capability is {capability}"
        return None

    def why_not(self, problem: Problem) -> str | None:
        """The rest of a sentence that begins with its name."""
        if not self.takes(problem):
            return f"needs {self.needs}"
        if reason := self.why_not_on(problem.platform):
            return reason
        cause = self.why_missing()
        return cause and f"is not available: {cause}"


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


def _lacks(module: str, name: str) -> str | None:
    """Asked late, since Pallas takes a second to import."""
    try:
        importlib.import_module(f"jax.experimental.pallas.{module}")
    except ImportError:
        return f"JAX {jax.__version__} has no {name}"
    return None


TRITON = BackEnd(
    name="triton",
    platform="cuda",
    is_default=lambda _: True,
    why_missing=functools.partial(_lacks, "triton", "Pallas Triton"),
    instead="tiled",
)
MOSAIC = BackEnd(
    name="mosaic",
    platform="cuda",
    capabilities=(9, 10),
    takes=lambda problem: problem.dtype in HALF_PRECISION,
    needs="bfloat16 or float16",
    is_default=lambda problem: cards.compute_capability() is not None and not problem.is_exported,
    why_missing=functools.partial(_lacks, "mosaic_gpu", "Mosaic GPU"),
    is_persistent=True,
    instead="triton",
)
MOSAIC_INTERPRETED = dataclasses.replace(
    MOSAIC.interpreted(),
    why_missing=lambda: MOSAIC.why_missing() if jax.__version_info__ >= (0, 11, 2) else "it needs JAX 0.11.2 or later",
)


@functools.cache
def _say_once(name: str, cause: str) -> None:
    warn(f"Going without the {name} kernels, on the best that are left, since {cause}.")


# By op and name. For the rest of the process, none of these is a default.
_failed: set[tuple[str, str]] = set()


@dataclasses.dataclass(frozen=True)
class Table:
    """`argument` is what users call the choice, and `package` holds a module for each row."""

    op: str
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
        return (row for row in self.rows if not row.why_not_on(problem.platform) and row.takes(problem))

    def tuning_key(self, problem: Problem) -> str:
        return tuning_key(self.op, problem.dtype, *problem.widths, problem.activation)

    def choose(self, name: str | None, problem: Problem) -> BackEnd:
        """The default for `problem`, or else the named back end, which runs or raises."""
        if name is None:
            return self._default(problem)
        row = self[name]
        if reason := row.why_not(problem):
            raise UsageError(f"{self.argument}={name!r} {reason}. Leave it unset, or use {row.instead!r}.")
        return row

    def _default(self, problem: Problem) -> BackEnd:
        """The one that `moe tune` found fastest on this card, or else the first."""
        fastest = read_tuning().fastest.get(self.tuning_key(problem)) if problem.platform == "cuda" else None
        for row in sorted(self.suited(problem), key=lambda row: row.name != fastest):
            if row.is_default(problem) and (self.op, row.name) not in _failed:
                if not (cause := row.why_missing()):
                    return row
                _say_once(row.name, cause)
        raise RunError(f"Every back end of {self.op} has failed its check here. `moe doctor` shows how.")

    def give_up(self, name: str) -> None:
        """From now on, the next default takes the place of this one."""
        _failed.add((self.op, name))
        jax.clear_caches()  # Programs hold the choice that they were made with.

    def function(self, row: BackEnd, name: str) -> Callable:
        function = getattr(importlib.import_module(f"{self.package}.{row.module}"), name)
        return functools.partial(function, interpret=True) if row.is_interpreted else function
