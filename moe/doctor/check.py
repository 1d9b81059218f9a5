"""A check, its result, and what the checks of all ops share."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from moe.errors import RunError, collective_advice, first_line
from moe.runtime.isolation import isolated

Pairs = dict[str, tuple[jax.Array, np.ndarray]]  # What was computed and what is true, by name.


class Check(NamedTuple):
    name: str
    dtype: str
    compute: Callable[[], Pairs]
    remedy: str  # The setting that avoids this kernel.
    can_hang: bool = False  # It then runs in a process with a time limit, so `compute` must pickle.


class Result(NamedTuple):
    check: Check
    passed: bool
    detail: str
    fault: str = "gives wrong results"
    advice: str | None = None  # In place of the check's remedy.

    def __str__(self) -> str:
        line = f"{'ok    ' if self.passed else 'FAILED'}  {self.check.name}, {self.check.dtype}: {self.detail}"
        if self.passed:
            return line
        return f"{line}\n        {self.advice or f'To avoid it, set {self.check.remedy}'}"


def _errors(check: Check) -> dict[str, float]:
    return {name: _error(got, want) for name, (got, want) in check.compute().items()}


def run_check(check: Check) -> Result:
    try:
        errors = isolated(functools.partial(_errors, check)) if check.can_hang else _errors(check)
    except Exception as error:  # A kernel that cannot compile or launch is a finding like any other.
        detail = first_line(error) if isinstance(error, RunError) else f"{type(error).__name__}: {first_line(error)}"
        return Result(check, False, detail, "cannot run", collective_advice(error))
    # GPUs multiply float32 as TF32 by default, which has the precision of float16.
    limit = {"bfloat16": 3e-2, "float16": 5e-3}.get(check.dtype, 5e-3 if jax.default_backend() != "cpu" else 1e-4)
    if wrong := [f"{name} is off by {error:.1e}" for name, error in errors.items() if not error <= limit]:
        return Result(check, False, f"{', '.join(wrong)} (limit {limit:.0e})")
    return Result(check, True, f"largest error {max(errors.values()):.1e}")


def _error(got: jax.Array, want: np.ndarray) -> float:
    whole = got if got.is_fully_addressable else multihost_utils.process_allgather(got, tiled=True)
    return float(np.abs(np.asarray(whole).astype(np.float64) - want).max() / np.abs(want).max())


def draw(dtype: str, *shapes: tuple[int, ...]) -> list[np.ndarray]:
    """Values that `dtype` holds exactly."""
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(jnp.dtype(dtype)).astype(np.float64) for shape in shapes]


def with_gradients(f: Callable[..., jax.Array], dtype: str, grad: np.ndarray, *inputs: np.ndarray) -> list[jax.Array]:
    def run(grad: jax.Array, *inputs: jax.Array) -> list[jax.Array]:
        out, pull_back = jax.vjp(f, *inputs)
        return [out, *pull_back(grad)]

    return jax.jit(run)(*(x.astype(jnp.dtype(dtype)) for x in (grad, *inputs)))


def pairs(names: Sequence[str], got: Sequence[jax.Array], want: Sequence[np.ndarray]) -> Pairs:
    """The output comes first, then the gradients that `names` lists."""
    labels = ["the output", *(f"the {name} gradient" for name in names)]
    return dict(zip(labels, zip(got, want, strict=True), strict=True))
