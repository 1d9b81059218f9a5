"""Learning rates, capacities and budgets over the steps of a run."""

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moe
from moe.config.loading import load_config
from moe.training.optimizer import build_transformation
from moe.training.resolving import resolve
from moe.training.schedule import build_schedule
from tests.training.small import small_config, small_step


def rates(steps, **keys):
    schedule = build_schedule(load_config({"optimizer": {"learning_rate": 1, **keys}, "train.steps": steps}))
    return np.broadcast_to(schedule(np.arange(steps)), steps).tolist()


@pytest.mark.parametrize(
    ("schedule", "after_the_warm_up"),
    [
        ("cosine", [1, 0.2 + 0.4 * (1 + 0.5**0.5), 0.6, 0.2 + 0.4 * (1 - 0.5**0.5), 0.2]),
        ("linear", [1, 0.8, 0.6, 0.4, 0.2]),
        ("wsd", [1, 1, 1, 0.6, 0.2]),
        ("constant", [1, 1, 1, 1, 1]),
    ],
)
def test_each_schedule_as_worked_by_hand(schedule, after_the_warm_up):
    found = rates(8, schedule=schedule, warmup_steps=3, final_fraction=0.2, decay_fraction=0.25)
    assert found == pytest.approx([0.25, 0.5, 0.75, *after_the_warm_up])


@given(steps=st.sampled_from([1, 2, 5, 40]), warmup=st.integers(0, 45), share=st.floats(0.001, 1))
def test_wsd_is_the_constant_schedule_until_it_falls_to_its_floor(steps, warmup, share):
    keys = {"warmup_steps": warmup, "decay_fraction": share, "final_fraction": 0.0}
    wsd, constant = (rates(steps, schedule=name, **keys) for name in ("wsd", "constant"))
    falling = max(0, min(max(1, round(share * steps)), steps - warmup - 1))
    assert wsd[: steps - falling] == constant[: steps - falling]
    assert wsd[steps - falling :] == pytest.approx([(falling - 1 - n) / falling for n in range(falling)], abs=1e-6)
    assert constant[warmup:] == [1] * len(constant[warmup:])


@pytest.mark.parametrize("name", ["adamw", "optax:lion"])
def test_runs_that_differ_in_rate_length_or_seed_have_one_program(name):
    def program(*keys):
        with small_step(f"optimizer.name={name}", *keys) as step:
            (traced,) = step.traced.values()
            return traced.lower().as_text()

    keys = "learning_rate=0.3", "schedule=wsd", "warmup_steps=0", "final_fraction=0", "weight_decay=0", "clip_norm=2"
    assert program() == program("seed=5", "train.steps=99", *(f"optimizer.{key}" for key in keys))


def test_eps_is_adams():
    keys = {"eps": 0.5, "clip_norm": None, "weight_decay": 0, "schedule": "constant", "warmup_steps": 0}
    ours, theirs = build_transformation(load_config({"optimizer": keys})), optax.adam(0.006, b2=0.95, eps=0.5)
    x = {"x": np.array([0.1, -2.0], np.float32)}
    got, want = (jax.jit(lambda x, o=o: o.update(x, o.init(x), x)[0])(x) for o in (ours, theirs))
    np.testing.assert_allclose(got["x"], want["x"], rtol=1e-6)


# A step has 8 x 16 tokens. See test_worked_parameter_and_flop_counts for the rest.
DENSE, PER_ASSIGNMENT = 128 * (6 * 2360 + 6 * 16 * 8), 6 * 192
DROPLESS, HALF = DENSE + 256 * PER_ASSIGNMENT, DENSE + 128 * PER_ASSIGNMENT


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        ({"train.tokens": 1280}, 10),
        ({"train.tokens": 1279}, 9),
        ({"train.flops": 100 * DROPLESS, "model.moe.capacity_factor": None}, 100),
        ({"train.flops": 100 * DROPLESS - 1, "model.moe.capacity_factor": 2}, 99),
        ({"train.flops": 100 * HALF, "model.moe.capacity_factor": 0.5, "train.microbatches": 2}, 100),
        ({"train.flops": 100 * DROPLESS + 50 * HALF, "train.capacity_schedule": {0: None, 100: 0.5, 999: 1}}, 150),
    ],
)
def test_a_budget_replaces_the_steps_of_the_config_under_it(keys, steps):
    base = small_config("unused").model_dump(exclude_unset=True)
    config = resolve(load_config(base, keys))
    assert config.train.steps == steps
    assert resolve(config) == config
    assert resolve(load_config({"train.tokens": 1e9}, {"train.steps": 7})).train.steps == 7


def test_too_many_capacities_are_refused():
    with pytest.raises(moe.UsageError, match="65 capacities"):
        moe.train({"train.capacity_schedule": dict(enumerate(np.linspace(1, 2, 65)))})
