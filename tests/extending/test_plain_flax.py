"""What ordinary Flax and Optax offer works in a run."""

import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import moe
from moe.config.models import model_factory
from moe.errors import UsageError
from moe.model import weights
from moe.optimizers import by_name
from moe.training.optimizer import build_optimizer, build_transformation
from moe.training.resolving import resolve
from tests.training.small import FIXTURES, small_config, stored, train_small

CONSTANT = "optimizer.schedule=constant", "optimizer.warmup_steps=0", "optimizer.clip_norm=null"


class Ordinary(nnx.Module):
    def __init__(self, vocab_size, d_model, *, moe, rngs):
        self.embed = nnx.Embed(vocab_size, d_model, rngs=rngs)
        self.low_rank = nnx.LoRA(d_model, 2, d_model, rngs=rngs)
        self.mask = nnx.Variable(jnp.where(jnp.tri(16, dtype=bool), 0, -jnp.inf))
        split = nnx.with_partitioning(nnx.initializers.normal(), (None, "model"))
        self.head = nnx.Linear(d_model, vocab_size, kernel_init=split, rngs=rngs)
        self.updates = nnx.Variable(jnp.zeros((), jnp.int32))

    def __call__(self, tokens, mask=None, *, segment_ids=None):
        x, seq = self.embed(tokens), tokens.shape[1]
        return self.head(x + self.low_rank(x) + jax.nn.softmax(self.mask[:seq, :seq]) @ x)

    def update_balance(self, stats):
        self.updates[...] += 1


class Ends(moe.Callback):
    def on_start(self, event):
        self.before = jax.device_get(weights.named(event.model))

    def on_evaluation(self, event):
        self.after = jax.device_get(weights.named(event.model))


def test_adapters_masks_partitioning_and_a_hook_of_a_users_model(tmp_path):
    run = train_small(tmp_path, f"model.architecture={__name__}:Ordinary", "model.moe=null", callbacks=[ends := Ends()])
    assert {name for name in ends.before if (ends.before[name] == ends.after[name]).all()} == {"mask"}
    assert ends.after["updates"] == 6
    assert run.summary["trained_parameters"] == run.summary["parameters"]
    chex.assert_trees_all_equal(jax.device_get(weights.named(moe.load(run.path, allow_import=True))), ends.after)


def sum_of_gains(model, batch):
    return model.norm.scale[...].sum(), model(batch.tokens)[1], {}


def test_a_schedule_free_run_is_evaluated_loaded_and_exported_at_its_average(tmp_path):
    keys = "optimizer.name=optax.contrib:schedule_free_sgd", "optimizer.learning_rate=0.1", "model.moe=null", *CONSTANT
    run = train_small(tmp_path, *keys, f"train.objective={__name__}:sum_of_gains", callbacks=[ends := Ends()])
    moe.hf.save(loaded := moe.load(run.path), tmp_path / "export")
    # With a gradient of one, z falls by 0.1 a step from 1.
    for gains in (ends.after["norm.scale"], loaded.norm.scale[...], moe.hf.load(tmp_path / "export").norm.scale[...]):
        np.testing.assert_allclose(gains, 1 - 0.1 * np.arange(1, 7).mean(), atol=1e-5)
    whole = stored(tmp_path, 6)
    (tmp_path / "checkpoints/6").rename(tmp_path / "6")
    train_small(tmp_path, *keys, f"train.objective={__name__}:sum_of_gains")
    assert stored(tmp_path, 6) == whole


class Parts(nnx.Module):
    def __init__(self, vocab_size, *, moe, rngs):
        self.attention = nnx.MultiHeadAttention(2, 8, 12, decode=False, rngs=rngs)
        self.conv = nnx.Conv(8, 6, (3,), rngs=rngs)
        self.einsum = nnx.Einsum("btd,ndh->btnh", (2, 8, 3), rngs=rngs)
        self.stack = nnx.vmap(lambda key: nnx.LinearGeneral(8, 6, rngs=nnx.Rngs(key)))(jax.random.split(rngs(), 2))
        self.layer = moe(d_model=8, rngs=rngs)

    def __call__(self, tokens, mask=None, *, segment_ids=None):
        raise NotImplementedError


def config_of(*keys):
    return resolve(small_config("unused", f"model.architecture={__name__}:Parts", *CONSTANT, *keys))


@pytest.fixture(scope="module")
def params():
    return nnx.state(model_factory(config_of().model, allow_import=True)(nnx.Rngs(0)), nnx.Param)


def descended(optimizer, params, steps):
    """The weights and the state, with gradients that depend on the weights."""

    def step(pair, _):
        params, state = pair
        updates, state = optimizer.update(jax.tree.map(lambda x: jnp.cos(7 * x + 1), params), state, params)
        return (optax.apply_updates(params, updates), state), None

    return jax.jit(lambda params: jax.lax.scan(step, (params, optimizer.init(params)), length=steps)[0])(params)


def matrices(params):
    return jax.tree.map_with_path(lambda path, x: "kernel" in by_name.dotted(path), params)


def test_decay_and_multipliers_act_within_a_schedule_free_optimizer(params):
    keys = "optimizer.name=optax.contrib:schedule_free_adamw", "optimizer.weight_decay=2"
    ours, _ = descended(build_transformation(config_of(*keys, "optimizer.lr_multipliers={'conv.*': 0.5}")), params, 5)

    def halved(updates, _):
        return jax.tree.map_with_path(lambda path, x: x / (1 + by_name.dotted(path).startswith("conv")), updates)

    rms = optax.scale_by_rms(0.999, eps_in_sqrt=False, bias_correction=True)
    base = optax.chain(rms, optax.add_decayed_weights(2, matrices), optax.stateless(halved), optax.scale(-0.02))
    chex.assert_trees_all_close(ours, descended(optax.contrib.schedule_free(base, 0.02), params, 5)[0], atol=1e-5)


@pytest.mark.parametrize("name", ["prodigy", "dadapt_adamw"])
def test_decay_follows_the_rate_that_an_optimizer_estimates(params, name):
    """Without momentum there is no bias to correct, and the decay is then Optax's own."""
    options = {"betas": [0, 0], "estim_lr0": 0.01} | ({"beta3": 0.9} if name == "prodigy" else {})
    keys = f"optimizer.name=optax.contrib:{name}", "optimizer.learning_rate=1", f"optimizer.options={options}"
    build_optimizer(config := config_of(*keys), params)
    theirs = getattr(optax.contrib, name)(1.0, weight_decay=0.1, weight_decay_mask=matrices, **options)
    ours, want = (descended(own, params, 3)[0] for own in (build_transformation(config), theirs))
    chex.assert_trees_all_close(ours, want, atol=1e-5)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["optimizer.name=optax.contrib:dog", "optimizer.learning_rate=1"], "must work out its own step"),
        (["optimizer.name=optax:optimistic_adam"], "optimistic_adam_v2"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*optimistic_adam")
def test_an_optimizer_without_a_right_result_is_refused(params, keys, cause):
    with pytest.raises(UsageError, match=cause):
        build_optimizer(config_of(*keys), params)


AS_MATRICES = {
    "attention.query.kernel": lambda x: x.reshape(1, 8, 12),
    "attention.out.kernel": lambda x: x.reshape(1, 12, 8),
    "conv.kernel": lambda x: x.reshape(1, 24, 6),
    "einsum.kernel": lambda x: x.swapaxes(0, 1).reshape(1, 8, 6),
    "stack.kernel": lambda x: x,
    "layer.experts.up.kernel": lambda x: x,
}


@pytest.mark.parametrize(
    "keys", [["optimizer.name=muon"], ["optimizer.name=optax.contrib:muon", "optimizer.options.consistent_rms=0.2"]]
)
def test_muon_takes_each_kernel_as_the_matrix_that_it_applies(params, keys):
    after, _ = descended(build_transformation(config_of(*keys, "optimizer.weight_decay=0")), params, 1)
    before, after = (weights.named(state) for state in (params, after))
    plain = {name: list(as_matrices(before[name])) for name, as_matrices in AS_MATRICES.items()}
    want, _ = descended(optax.contrib.muon(0.02, consistent_rms=0.2), plain, 1)
    for name, as_matrices in AS_MATRICES.items():
        np.testing.assert_allclose(as_matrices(after[name]), np.stack(want[name]), atol=1e-5)


def test_a_run_under_way_keeps_the_layout_that_its_muon_began_with(tmp_path):
    key = "optimizer.name=optax.contrib:muon"
    old = shutil.copytree(FIXTURES / "run_v1", tmp_path / "old")
    assert resolve(small_config(tmp_path / "new", key)).optimizer.options == {"muon_weight_dimension_numbers": "auto"}
    assert resolve(small_config(old, key)).optimizer.options == {}
