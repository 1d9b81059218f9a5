"""The learning rate of each step."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int

from moe.config.schema import Config
from moe.training.compiling import as_argument


@jax.jit
def _rate(rates: Float[Array, " 2"], steps: Int[Array, " 4"], count: Int[ArrayLike, "*n"]) -> Float[Array, "*n"]:
    """One program for every schedule, so that a sweep over them compiles one step."""
    (peak, floor), (warmup, last_at_peak, last, is_cosine) = rates, steps
    rising = peak * ((jnp.minimum(count, warmup) + 1.0) / (warmup + 1.0))
    left = jnp.clip((last - count) / (last - last_at_peak), 0, 1)
    left = jnp.where(is_cosine, jnp.sin(jnp.pi / 2 * left) ** 2, left)
    return jnp.where(count <= last_at_peak, rising, floor + (peak - floor) * left)


def build_schedule(config: Config) -> optax.Schedule:
    """The rate of the update that follows `count` earlier ones. The first is above zero, and the last is the floor."""
    settings, steps = config.optimizer, config.train.steps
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


def warm_up_warning(config: Config) -> str | None:
    settings, steps = config.optimizer, config.train.steps
    needed = settings.warmup_steps + 1 + (settings.schedule != "constant")
    if not settings.warmup_steps or steps >= needed:
        return None
    fault = "never reaches its peak" if steps <= settings.warmup_steps else "never decays"
    return f"optimizer.warmup_steps={settings.warmup_steps} fills all of train.steps={steps}, so the rate {fault}."


def jump_in_rate(before: Config, now: Config, step: int) -> str | None:
    """A warning, if the schedule of `now` does not pass through the rate that `step` had."""
    with jax.set_mesh(None):
        theirs, ours = (float(build_schedule(config)(step - 1)) for config in (before, now))
    if math.isclose(theirs, ours, rel_tol=0.01):
        return None
    warning = f"The learning rate jumps after step {step}, where it was {theirs:.3g} and this schedule has {ours:.3g}."
    share_left = 1 - step / now.train.steps
    if now.optimizer.schedule == "wsd" and now.optimizer.decay_fraction > share_left:
        warning += f" For the decay to begin there, set optimizer.decay_fraction={share_left:.6g}."
    return warning
