"""The learning rate of each step."""

import math

import optax

from moe.config.schema import Config


def build_schedule(config: Config) -> optax.Schedule:
    """The rate of the update that follows `count` earlier ones. The first is above zero, and the last is the floor."""
    settings, steps = config.optimizer, config.train.steps
    peak, warmup = settings.learning_rate, settings.warmup_steps
    first = peak / (warmup + 1)
    floor = peak * settings.final_fraction
    last = max(steps - 1, warmup + 1)
    if settings.schedule == "cosine":
        return optax.warmup_cosine_decay_schedule(first, peak, warmup, last, end_value=floor)

    # Its end value holds ever after. So until wsd decays, it equals the constant schedule bit for bit.
    warming_up = optax.linear_schedule(first, peak, warmup)
    if settings.schedule == "constant":
        return warming_up
    last_at_peak = warmup
    if settings.schedule == "wsd":
        decaying_steps = max(1, round(settings.decay_fraction * steps))
        last_at_peak = max(warmup, last - decaying_steps)
    decaying = optax.linear_schedule(peak, floor, last - last_at_peak)
    return optax.join_schedules([warming_up, lambda count: decaying(count + 1)], [last_at_peak + 1])


def warm_up_warning(config: Config) -> str | None:
    settings, steps = config.optimizer, config.train.steps
    needed = settings.warmup_steps + 1 + (settings.schedule != "constant")
    if not settings.warmup_steps or steps >= needed:
        return None
    fault = "never reaches its peak" if steps <= settings.warmup_steps else "never decays"
    return f"optimizer.warmup_steps={settings.warmup_steps} fills all of train.steps={steps}, so the rate {fault}."


def jump_in_rate(before: Config, now: Config, step: int) -> str | None:
    """A warning, if the schedule of `now` does not pass through the rate that `step` had."""
    theirs, ours = (float(build_schedule(config)(step - 1)) for config in (before, now))
    if math.isclose(theirs, ours, rel_tol=0.01):
        return None
    warning = f"The learning rate jumps after step {step}, where it was {theirs:.3g} and this schedule has {ours:.3g}."
    share_left = 1 - step / now.train.steps
    if now.optimizer.schedule == "wsd" and now.optimizer.decay_fraction > share_left:
        warning += f" For the decay to begin there, set optimizer.decay_fraction={share_left:.6g}."
    return warning
