"""Objectives and optimizers."""

import re
import shutil

import chex
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import moe
from moe.config.loading import load_config
from moe.config.yaml_text import to_yaml
from moe.model import weights
from moe.training.optimizer import build_transformation
from moe.training.resolving import resolve
from moe.training.schedule import build_schedule
from tests.extending import mine
from tests.training.small import FIXTURES, batch_of, column, small_config, small_step, train_small

WINDOWS = np.random.default_rng(0).integers(0, 256, (1, 8, 17), np.int32)
QUIET = "model.moe.router_options.noise=0", "model.moe.balance_weight=0"


def test_an_objective_is_the_mean_over_microbatches_and_the_held_out_loss_stays(tmp_path):
    plain = train_small(
        tmp_path / "plain",
        *QUIET,
        "optimizer.name=sgd",
        "model.moe.z_weight=0",
        "optimizer.clip_norm=null",
        "optimizer.weight_decay=0",
    )
    keys = "train.objective=tests.extending.mine:scaled", "train.objective_options.factor=4", "train.microbatches=2"
    run = moe.train(plain.path / "config.yaml", [*keys, "optimizer.learning_rate=0.005", f"run_dir={tmp_path / 'own'}"])
    assert column(run.path, "plain") == pytest.approx(column(plain.path, "loss"), abs=1e-5)
    assert column(run.path, "loss") == pytest.approx(4 * np.array(column(run.path, "plain")))
    assert run.summary["val_loss"] == pytest.approx(plain.summary["val_loss"], abs=1e-5)
    assert moe.load(run.path).vocab_size == 256  # It needs none of the user's code.
    with pytest.raises(moe.UsageError, match=r"set train\.objective=tests\.extending\.mine:scaled yourself"):
        moe.train({"branch_from": run, "run_dir": tmp_path / "branch"})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tests.extending.mine:taught", "experiments.ideas.distillation:Distil"])
def test_a_teachers_weights_are_arguments_of_the_step(name):
    teacher = FIXTURES / "run_v1"
    with small_step(f"train.objective={name}", f"train.objective_options.teacher={teacher}", "mesh.expert=2") as step:
        (traced,) = step.traced.values()
        held = jax.tree.leaves(traced.args_info[0][-1])
        assert sum(np.prod(x.shape) for x in held) >= sum(x.size for x in weights.named(moe.load(teacher)).values()) - 8
        assert not re.search(r'dense<"0x\w{8192}', traced.lower().as_text())  # No constant as large as its embedding.
        state, first = step(step.initialize(0), batch := batch_of(step, WINDOWS), 1.0)
        for _ in range(3):
            state, last = jax.block_until_ready(step(state, batch, 1.0))
    assert last.outcome.loss < first.outcome.loss


def updates_of(keys, model, steps=1):
    config, params = resolve(small_config("unused", *keys)), nnx.state(model, nnx.Param)
    optimizer, grads = build_transformation(config), jax.tree.map(lambda x: np.cos(7 * np.asarray(x)), params)
    state = optimizer.init(params)
    for _ in range(steps):
        updates, state = jax.jit(optimizer.update)(grads, state, params)
    return {".".join(map(str, path)): x[...] for path, x in nnx.to_flat_state(updates)}


@pytest.fixture(scope="module")
def model():
    return moe.Transformer(16, 8, 1, 2, moe=lambda **k: mine.LAYER(experts=mine.Gained, **k), rngs=nnx.Rngs(0))


def test_an_optax_optimizer_gets_clipping_the_schedule_and_the_configs_decay(model):
    options = "optimizer.name=optax:adamw", "optimizer.options={b1: 0.9, b2: 0.95}"
    chex.assert_trees_all_close(updates_of(options, model, 4), updates_of([], model, 4), atol=1e-7)
    got = updates_of(["optimizer.name=optax:sgd", "optimizer.weight_decay=0", "optimizer.clip_norm=0.5"], model)
    assert optax.tree.norm(got) == pytest.approx(0.5 * build_schedule(small_config("unused"))(0))


def test_rates_and_decay_go_by_name_and_a_gain_is_no_matrix(model):
    plain = updates_of(["optimizer.weight_decay=0"], model)
    decayed = {name for name, x in updates_of([], model).items() if not np.array_equal(x, plain[name])}
    assert decayed == {name for name in plain if name.endswith(".kernel")}
    keys = "optimizer.lr_multipliers={'blocks.*': 0.5, '*.router.kernel': 0}", "optimizer.weight_decays={'*.gain': 2}"
    got, values = updates_of([*keys, "optimizer.weight_decay=0"], model), weights.named(model)
    for name, change in plain.items():
        multiplier = 0 if "router" in name else 0.5 if name.startswith("blocks") else 1
        decay = 2 * build_schedule(small_config("unused"))(0) * values[name] * name.endswith("gain")
        np.testing.assert_allclose(got[name], multiplier * (change - decay), atol=1e-7)


def test_a_branchs_patterns_replace_its_trunks(tmp_path):
    trunk = shutil.copytree(FIXTURES / "run_v1", tmp_path / "trunk")
    config = load_config(trunk / "config.yaml", ["optimizer.lr_multipliers={'head.*': 2}"])
    (trunk / "config.yaml").write_text(to_yaml(config))
    keys = {"branch_from": trunk, "run_dir": tmp_path / "branch"}
    assert resolve(load_config(keys)).optimizer.lr_multipliers == {"head.*": 2}
    assert resolve(load_config(keys | {"optimizer.lr_multipliers": {}})).optimizer.lr_multipliers == {}


def test_lomo_knows_the_whole_names():
    with small_step("optimizer.name=lomo", "optimizer.lr_multipliers={'blocks.0.attention.*': 0}") as step:
        state = step.initialize(0)
        before = jax.device_get(weights.named(step.model(state, 1.0)))
        after = weights.named(step.model(step(state, batch_of(step, WINDOWS), 1.0)[0], 1.0))
    still = {name for name in before if np.array_equal(before[name], after[name])}
    assert still == {name for name in before if name.startswith("blocks.0.attention.")}


@pytest.mark.slow
def test_the_config_of_a_given_optimizer_says_what_it_did(tmp_path):
    given = train_small(tmp_path / "given", "train.steps=2", optimizer=optax.lion)
    keys = given.config["optimizer"]
    assert [keys[name] for name in ("name", "options", "weight_decay", "clip_norm")] == [
        "optax:lion",
        {"weight_decay": 1e-3},
        0,
        None,
    ]
    again = moe.train(given.path / "config.yaml", {"run_dir": tmp_path / "again"})
    assert again.summary["val_loss"] == pytest.approx(given.summary["val_loss"], abs=1e-6)
    # As an earlier release wrote it.
    (given.path / "config.yaml").write_text((given.path / "config.yaml").read_text().replace("optax:lion", "adamw"))
    assert train_small(given.path, "train.steps=2", optimizer=optax.lion).config["optimizer"]["name"] == "optax:lion"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["train.objective=tests.extending.mine:loss_alone"], "must return the loss, the stats, and a dictionary"),
        (["train.objective=tests.extending.mine:takes_a_name"], "cannot call a number 'val_loss'"),
        (["train.objective=tests.extending.mine:per_token"], "its loss as a single number"),
        (["train.objective=tests.extending.mine:taught"], "missing a required argument: 'teacher'"),
        (["train.objective_options.a=1"], r"train\.objective_options is set, but"),
        (["train.objective=tests.extending.mine:scaled", "optimizer.name=lomo"], r"cannot honour train\.objective"),
        (["optimizer.name=lion"], "is unknown"),
        (
            ["optimizer.name=optax:lion", "optimizer.b2=0.5"],
            r"cannot honour optimizer\.b2: give it in optimizer\.options",
        ),
        (["optimizer.name=optax:lion", "optimizer.options.b7=1"], r"optimizer\.options\.b7 is no option"),
        (["optimizer.options.b1=0.5"], r"adamw cannot honour optimizer\.options"),
        (
            ["optimizer.name=optax:lion", "optimizer.options.weight_decay=1", "optimizer.weight_decay=2"],
            "would both apply",
        ),
        (["optimizer.name=optax:clip"], "learning rate"),
        (["optimizer.lr_multipliers={router: 2}"], r"matches no trained parameter\. Did you mean '\*router\*'"),
        (["optimizer.weight_decays={'head.*': 0, '*ernel': 1}"], "equally long"),
        (
            ["model.mixer=tests.extending.mine:Shift", "model.mixer_options.bye=1"],
            r"mixer_options\.bye is no option.*by",
        ),
    ],
)
def test_mistakes(keys, message, tmp_path):
    with pytest.raises(moe.UsageError, match=message):
        train_small(tmp_path / "run", *keys)
    assert not (tmp_path / "run").exists()
