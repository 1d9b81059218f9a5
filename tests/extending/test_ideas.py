from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import moe
from experiments.ideas.hyper_connections import Connection, HyperBlock
from experiments.ideas.shared_experts import SharedExperts
from moe.config.building import build_corpus
from moe.config.keys import flatten
from moe.config.loading import load_config
from moe.config.overrides import as_changes, dotted
from moe.config.yaml_text import read_mapping
from moe.study import identity
from moe.training.resolving import resolve
from tests.extending import mine
from tests.training.small import FIXTURES, SMALL, column, small_config

IDEAS = Path(__file__).parents[2] / "experiments/ideas"
CONFIGS = sorted(path for path in IDEAS.glob("*.yaml") if path.stem != "sweep")
TOKENS = np.random.default_rng(0).integers(0, 32, (4, 8))


def test_each_setting_of_the_sweep_is_the_baseline_or_an_ideas_config():
    settings = read_mapping(IDEAS / "sweep.yaml")["settings"].values()
    swept, single = (
        {str(flatten(load_config(dict(dotted(keys))))) for keys in each}
        for each in (settings, [{}, *map(read_mapping, CONFIGS)])
    )
    assert swept <= single


def small(**settings):
    return moe.Transformer(32, 8, 2, 2, moe=mine.LAYER, **settings, rngs=nnx.Rngs(0))


def test_hyper_connections_start_as_the_plain_model_and_keep_its_cache():
    plain, hyper = small(residual_scale=0.5), small(residual_scale=0.5, block=HyperBlock)
    np.testing.assert_allclose(hyper(TOKENS)[0], plain(TOKENS)[0], atol=1e-5)
    assert hyper.empty_cache(1, 8) is not None


def test_a_hyper_connection_follows_the_papers_equations():
    rng, connection = np.random.default_rng(0), Connection(8, 3, 0, rngs=nnx.Rngs(0))
    connection = jax.tree.map(lambda x: rng.normal(size=x.shape).astype("f"), connection)
    streams = rng.normal(size=(3, 8)).astype("f")
    normed = streams / np.sqrt((streams**2).mean(1, keepdims=True)) * connection.norm.scale[...]
    weights = connection.static[...].reshape(3, 5) + connection.gain * np.tanh(normed @ connection.dynamic.kernel[...])
    a_m, b, a_r = weights[:, :1], weights[:, 1:2].T, weights[:, 2:]
    want = b.T @ np.sin(a_m.T @ streams) + a_r.T @ streams
    np.testing.assert_allclose(connection(streams[None, None], jnp.sin)[0, 0], want, atol=1e-4)


def test_shared_experts_get_the_sum_of_the_gradients_that_copies_would_and_are_exported_as_copies(tmp_path):
    def gradient(model):
        return nnx.jit(nnx.grad(lambda model: model.token_losses(TOKENS, TOKENS)[0].mean()))(model)["blocks"]

    shared = SharedExperts(vocab_size=32, d_model=8, num_layers=2, num_heads=2, moe=mine.LAYER, rngs=nnx.Rngs(0))
    copied = small()
    copied.moe_layers[1].experts = nnx.clone(copied.moe_layers[0].experts)
    got, want = ([own["feed_forward"] for own in gradient(model).values()] for model in (shared, copied))
    assert "experts" not in got[1]
    chex.assert_trees_all_close(got[0]["experts"], optax.tree.add(want[0]["experts"], want[1]["experts"]), atol=1e-6)
    chex.assert_trees_all_close(got[1]["router"], want[1]["router"], atol=1e-6)
    moe.hf.save(shared, tmp_path / "out")
    np.testing.assert_allclose(moe.hf.load(tmp_path / "out")(TOKENS)[0], copied(TOKENS)[0], atol=1e-5)


def learned(name, run_dir, *keys):
    run = moe.train(IDEAS / f"{name}.yaml", [*SMALL, *keys, "train.eval_every=3", f"run_dir={run_dir}"])
    assert run.summary["causal"]
    assert run.summary["val_loss"] < run.metrics[2]["val_loss"] - 0.05
    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("distillation", [f"train.objective_options.teacher={FIXTURES / 'run_v1'}"]),
        ("multi_token", []),
        ("short_convolution", ["model.num_layers=2"]),
    ],
)
def test_an_idea_learns(name, keys, tmp_path):
    learned(name, tmp_path, *keys)


@pytest.mark.exhaustive
def test_hyper_connections_with_shared_experts_learn_resume_load_and_are_inspected(tmp_path):
    architecture = read_mapping(IDEAS / "shared_experts.yaml")["model"]["architecture"]
    keys = f"model.architecture={architecture}", "model.block_options.streams=2", "model.num_layers=2", "mesh.fsdp=2"
    run = learned("hyper_connections", tmp_path, *keys)
    ends, experts, connection = 2 * 256 * 8 + 8, 4 * 3 * 8 * 8, 2 * 4 + 8 + 8 * 4 + 4
    block = 4 * 8 * 8 + 2 * 8 + 8 * 4 + 2 * connection
    assert run.summary["parameters"] == ends + 2 * block + experts

    losses = column(tmp_path, "loss")
    (tmp_path / "checkpoints/6").rename(tmp_path / "6")
    learned("hyper_connections", tmp_path, *keys)
    assert column(tmp_path, "loss") == losses
    first, second = moe.load(tmp_path, allow_import=True).moe_layers
    assert first.experts is second.experts
    moe.inspect(run).save(tmp_path / "routing.html")


@pytest.mark.exhaustive
def test_lomo_descends_through_a_widened_stream_as_sgd_does(tmp_path):
    for folder, name in (("lomo", "lomo"), ("sgd", "optax:sgd")):
        keys = "model.num_layers=2", "train.steps=3", f"optimizer.name={name}", f"run_dir={tmp_path / folder}"
        moe.train(IDEAS / "hyper_connections.yaml", [*SMALL, *keys])
    assert column(tmp_path / "lomo", "loss") == pytest.approx(column(tmp_path / "sgd", "loss"), abs=1e-5)


def test_a_sweep_notices_an_edit_in_any_file_that_a_run_imports_or_names(tmp_path, monkeypatch):
    files = {
        "own_loss.py": "import numpy\nfrom own_kit import first\ndef loss(model, batch, table):\n    import own_late\n",
        "own_kit/first.py": "from . import second\n",
        "own_kit/second.py": "a = 1\n",
        "own_late.py": "import own_loss\n",
        "table.txt": "1\n",
        "own_kit/unused.py": "a = 1\n",
    }
    (tmp_path / "own_kit").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    config = resolve(small_config("unused", "train.objective=own_loss:loss", "train.objective_options.table=table.txt"))
    corpus, noticed = build_corpus(config), []
    for name, text in files.items():
        before = identity.inputs_of(config, corpus, None)
        (tmp_path / name).write_text(f"{text}b = 2\n")
        noticed.append(identity.inputs_of(config, corpus, None) != before)
    assert noticed == [True] * 5 + [False]


@pytest.mark.exhaustive
def test_a_sweep_marks_an_architecture_that_peeks(tmp_path):
    overrides = dict(as_changes(SMALL))
    overrides["model.architecture"] = "tests.extending.mine:Net"
    settings = {"fair": {"optimizer.name": "optax:lion"}, "peeks": {"model.architecture_options.peeks": True}}
    rows = moe.sweep({"overrides": overrides, "settings": settings, "seeds": [0], "run_dir": tmp_path})
    assert [(row["status"], row["causal"]) for row in rows] == [("finished", True), ("finished", False)]
    assert "peeks †" in (tmp_path / "report.md").read_text()
