"""The learning rate of each step."""

import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int

from moe.config import parts
from moe.config.keys import Tree
from moe.config.schema import Config, OptimizerConfig
from moe.errors import UsageError, check_choice, first_line
from moe.training.compiling import as_argument

_BUILT_IN = ("cosine", "wsd", "linear", "constant")
_KEYS = ("learning_rate", "warmup_steps", "decay_fraction", "final_fraction")  # A user's schedule gets those it names.


@jax.jit
def _rate(rates: Float[Array, " 2"], steps: Int[Array, " 4"], count: Int[ArrayLike, "*n"]) -> Float[Array, "*n"]:
    """Computes every built-in schedule, so that a sweep over them compiles one step."""
    (peak, floor), (warmup, last_at_peak, last, is_cosine) = rates, steps
    rising = peak * ((jnp.minimum(count, warmup) + 1.0) / (warmup + 1.0))
    left = jnp.clip((last - count) / (last - last_at_peak), 0, 1)
    left = jnp.where(is_cosine, jnp.sin(jnp.pi / 2 * left) ** 2, left)
    return jnp.where(count <= last_at_peak, rising, floor + (peak - floor) * left)


def _with_whole_keys(options: Tree) -> Tree:
    """Gives mappings such as Optax's `{step: scale}` their numbers back. A config holds all keys as text."""

    def numbered(value: object) -> object:
        if isinstance(value, dict) and all(map(str.isdecimal, value)):
            return {int(step): own for step, own in value.items()}
        return value

    return {name: numbered(value) for name, value in options.items()}


def _imported(settings: OptimizerConfig, steps: int) -> optax.Schedule:
    key, name = "optimizer.schedule", settings.schedule
    make = parts.import_part(key, name)
    known = {"steps": steps} | {own: getattr(settings, own) for own in _KEYS}
    given = {own: value for own, value in known.items() if own in parts.parameters_of(make)}
    make = parts.with_options(key, name, make, _with_whole_keys(settings.schedule_options), given=given)
    parts.check_arguments(key, name, make, **given)
    try:
        schedule = make(**given)
        rate = jax.eval_shape(schedule, jnp.int32(0)) if callable(schedule) else None
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise UsageError(f"{key}={name} is compiled, so write it with jax.numpy: {first_line(error)}") from error
    except (TypeError, ValueError) as error:
        raise UsageError(f"{key}={name} failed with its options: {first_line(error)}") from error
    if getattr(rate, "shape", None) != ():
        raise UsageError(f"{key}={name} must return a function from a count of steps to one learning rate.")
    return schedule


def build_schedule(config: Config) -> optax.Schedule:
    """Returns the rate of the update that follows `count` earlier ones. Ours begin above zero and end at the floor."""
    settings, steps = config.optimizer, config.train.steps
    if parts.is_import(settings.schedule):
        return _imported(settings, steps)
    check_choice("optimizer.schedule", settings.schedule, [*_BUILT_IN, "module:name"])
    if settings.schedule_options:
        raise UsageError(f"optimizer.schedule_options is for a module:name, and the schedule is {settings.schedule}.")
    peak, warmup = settings.learning_rate, settings.warmup_steps
    floor = peak if settings.schedule == "constant" else peak * settings.final_fraction
    last = max(steps - 1, warmup + 1)
    last_at_peak = warmup
    if settings.schedule == "wsd":
        decaying_steps = max(1, round(settings.decay_fraction * steps))
        last_at_peak = max(warmup, last - decaying_steps)
    rates = np.array([peak, floor], np.float32)
    turns = np.array([warmup, last_at_peak, min(last, 2**31 - 1), settings.schedule == "cosine"], np.int32)
    return functools.partial(_rate, as_argument(rates), as_argument(turns))


def check_rates(config: Config) -> None:
    """Refuses a user's schedule with a rate that is negative or not finite, at any of a thousand steps."""
    if not parts.is_import(name := config.optimizer.schedule):
        return
    counts = np.linspace(0, config.train.steps - 1, 1000).round().astype(np.int32)
    with jax.set_mesh(None), parts.importing_late(config):
        rates = np.asarray(jax.vmap(build_schedule(config))(counts))
    if (wrong := np.flatnonzero(~np.isfinite(rates) | (rates < 0))).size:
        raise UsageError(f"optimizer.schedule={name} gives the rate {rates[wrong[0]]:g} at count {counts[wrong[0]]}.")


def warnings_about(config: Config) -> Iterator[str]:
    settings, steps = config.optimizer, config.train.steps
    changed = [key for key in _KEYS if getattr(settings, key) != getattr(OptimizerConfig(), key)]
    if parts.is_import(settings.schedule):
        named = parts.parameters_of(parts.import_part("optimizer.schedule", settings.schedule))
        if ignored := [f"optimizer.{key}" for key in changed if key not in named]:
            yield f"{settings.schedule} has no argument for {', '.join(ignored)}, and so takes no notice."
        return
    if settings.schedule != "wsd" and "decay_fraction" in changed:
        yield f"optimizer.decay_fraction is for optimizer.schedule=wsd, and the schedule is {settings.schedule}."
    if settings.warmup_steps and steps < settings.warmup_steps + 1 + (settings.schedule != "constant"):
        fault = "never reaches its peak" if steps <= settings.warmup_steps else "never decays"
        yield f"optimizer.warmup_steps={settings.warmup_steps} fills all of train.steps={steps}, so the rate {fault}."


def jump_in_rate(before: Config, now: Config, step: int) -> str | None:
    """Returns a warning if the schedule of `now` does not pass through the rate that `step` had."""
    if parts.is_import(name := before.optimizer.schedule) and name != now.optimizer.schedule:
        return None  # Another run's code is not imported unasked.
    with jax.set_mesh(None):
        theirs, ours = (float(build_schedule(config)(step - 1)) for config in (before, now))
    if math.isclose(theirs, ours, rel_tol=0.01):
        return None
    warning = f"The learning rate jumps after step {step}, where it was {theirs:.3g} and this schedule has {ours:.3g}."
    share_left = 1 - step / now.train.steps
    if now.optimizer.schedule == "wsd" and now.optimizer.decay_fraction > share_left:
        warning += f" For the decay to begin there, set optimizer.decay_fraction={share_left:.6g}."
    return warning
