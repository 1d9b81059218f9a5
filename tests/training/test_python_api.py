"""`moe.train`, its callbacks and its optimizers, as a notebook uses them."""

import functools
import json
import math
import shutil
import signal
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import moe
from moe.config.loading import load_config
from moe.model import weights
from moe.ops import cards
from tests import my_parts
from tests.helpers import ON_GPU, exhaustive_if
from tests.training.small import FIXTURES, SMALL, column, stored, train_small, without_speed

pytestmark = pytest.mark.xdist_group("python")
exact = pytest.mark.skipif(ON_GPU, reason="compares bit for bit")


class Diary(moe.Callback):
    def __init__(self):
        self.calls, self.events = [], []

    def on_start(self, event):
        self.calls.append(("start", event.step, event.resumed))
        self.first = event.model

    def on_step(self, event):
        self.calls.append(("step", event.step))
        self.events.append(event)
        self.state["steps"] = [*self.state.get("steps", []), event.step]
        self.state["lowest"] = math.inf
        if event.step == 1:
            event.log(moved=jnp.abs(event.model.head.kernel[...] - self.first.head.kernel[...]).max(), note="early")

    def on_evaluation(self, event):
        self.calls.append(("evaluation", event.step))
        event.log(val_perplexity=math.exp(event.metrics["val_loss"]))

    def on_end(self, event):
        self.calls.append(("end", event.step, type(event.error).__name__))
        event.log(seen=len(self.state["steps"]))


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    diary = Diary()
    return train_small(tmp_path_factory.mktemp("run"), "train.log_every=4", callbacks=[diary]), diary


def test_the_hooks_come_in_order_and_what_they_log_is_kept(watched):
    run, diary = watched
    steps = [("step", step) for step in range(1, 7)]
    assert diary.calls == [("start", 0, False), *steps, ("evaluation", 6), ("end", 6, "NoneType")]
    first, fourth, last = run.metrics
    assert (first["step"], first["note"], fourth["step"], "moved" in fourth) == (1, "early", 4, False)
    # Adam's first step is the rate, which is a third of its peak, plus a little decay.
    assert first["moved"] == pytest.approx(0.02 / 3, rel=0.1)
    assert (last["val_perplexity"], run.summary["seen"]) == (math.exp(run.summary["val_loss"]), 6)
    assert b"val/val_perplexity" in next((run.path / "tensorboard").iterdir()).read_bytes()


@exact
def test_callbacks_change_nothing_and_a_kept_event_has_its_own_steps_row(watched, tmp_path):
    run, diary = watched
    plain = train_small(tmp_path)
    assert stored(plain, 6) == stored(run, 6)
    assert without_speed(event.metrics for event in diary.events[1:5]) == without_speed(plain.metrics[1:5])
    with pytest.raises(moe.UsageError, match="only while its hook runs"):
        _ = diary.events[2].model
    with pytest.raises(moe.UsageError, match="too late"):
        diary.events[2].log(late=1)


@exact
def test_running_a_step_ahead_as_on_a_gpu_changes_nothing(watched, tmp_path, monkeypatch):
    monkeypatch.setattr(cards, "runs_ahead", lambda: True)
    train_small(tmp_path, "train.log_every=4", callbacks=[Diary(), my_parts.Patience(3)])
    run = train_small(tmp_path, "train.log_every=4", callbacks=[Diary()])
    assert stored(run, 6) == stored(watched[0], 6)
    assert without_speed(row for row in run.metrics if row["step"] != 3) == without_speed(watched[0].metrics)


def test_a_run_is_opened_by_its_path(watched):
    run, _ = watched
    again = moe.Run(str(run.path))
    assert (again.summary, again.metrics, again.config["train"]["steps"]) == (run.summary, run.metrics, 6)
    chex.assert_trees_all_equal(weights.named(again.model(4)), weights.named(moe.load(run, step=4)))
    with pytest.raises(moe.UsageError, match="no run folder"):
        moe.Run(run.path / "checkpoints")


@exact
def test_an_interrupted_call_saves_and_a_stopped_one_goes_on_with_its_callbacks_states(watched, tmp_path):
    class Interrupt(moe.Callback):
        def on_step(self, event):
            signal.raise_signal(signal.SIGINT)

    handler, diary = signal.getsignal(signal.SIGINT), Diary()
    with pytest.raises(KeyboardInterrupt, match="saved step 1"):
        train_small(tmp_path, callbacks=[diary, Interrupt()])
    assert (diary.calls[-1], moe.Run(tmp_path).summary) == (("end", 1, "Stopped"), None)
    assert signal.getsignal(signal.SIGINT) is handler

    # This call has no diary, and must not lose its state.
    stopped = train_small(tmp_path, "callbacks={tests.my_parts:Patience: {steps: 2}}")
    assert (stopped.summary["step"], stopped.summary["tokens"]) == (3, 3 * 128)
    assert stopped.summary["val_loss"] == stopped.metrics[-1]["val_loss"]

    run = train_small(tmp_path, callbacks=[diary := Diary()])
    assert (diary.calls[0], diary.state) == (("start", 3, True), {"steps": [1, 4, 5, 6], "lowest": math.inf})
    assert (stored(run, 6), column(tmp_path, "step")) == (stored(watched[0], 6), [1, 2, 3, 4, 5, 6])


def test_a_callback_serves_a_second_run_afresh_and_a_summary_keeps_what_it_added(watched, tmp_path):
    patience = my_parts.Patience(2)
    assert [train_small(tmp_path / name, callbacks=[patience]).summary["step"] for name in "ab"] == [2, 2]
    assert train_small(shutil.copytree(watched[0], tmp_path / "again")).summary["seen"] == 6


class Faulty(moe.Callback):
    def __init__(self, fault):
        self.fault = fault

    def on_start(self, event):
        self.fault(self, event)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda self, event: event.log(loss=1), "itself reports loss"),
        (lambda self, event: (event.path / "absent").read_text(), "Faulty.on_start failed: .*absent"),
        (lambda self, event: self.state.update(by_step={1: 2}), r"Faulty.state must fit JSON.*the key 1"),
    ],
)
def test_a_faulty_callback_is_named_before_the_first_step(tmp_path, fault, message):
    with pytest.raises((moe.UsageError, moe.RunError), match=message):
        train_small(tmp_path, callbacks=[Faulty(fault)])
    assert moe.Run(tmp_path).metrics == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"callbacks": [Diary]}, "instances of moe.Callback"),
        ({"optimizer": "adamw"}, "must be an Optax transformation"),
        ({"optimizer": optax.scale_by_adam}, "must take the learning rate first"),
        ({"optimizer": optax.lookahead(optax.sgd(1), 2, 0.5)}, "must take plain parameters"),
        ({"config": 3}, "path of a YAML file or a mapping"),
        ({"overrides": "seed=1"}, "overrides must be a mapping"),
        ({"overrides": {"train.stpes": 1}}, "Did you mean train.steps"),
        ({"overrides": {"model.moe.drop": lambda routing, context: routing}}, "model.moe.drop is <function"),
        ({"overrides": {"model.moe.router": functools.partial(moe.TopKRouter, noise=1)}}, "keys of their own"),
    ],
)
def test_mistakes_in_the_call_are_named(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(moe.UsageError, match=message):
        moe.train(**arguments)
    assert not list(tmp_path.iterdir())


def test_python_values_mean_what_their_yaml_does(tmp_path):
    layer = {"drop": my_parts.latest_first, "router": moe.SinkhornRouter, "capacity_factor": np.array([0.5, 2])}
    config = {"model": {"moe": layer, "dtype": jnp.bfloat16}, "train.steps": np.int64(3), "callbacks": ["wandb"]}
    overrides = {"model": {"moe.top_k": 1}, "run_dir": tmp_path, "callbacks.mlflow.name": "a"}
    (tmp_path / "a.yaml").write_text(
        "model:\n  dtype: bfloat16\n  moe: {drop: tests.my_parts:latest_first, router: sinkhorn, top_k: 1, "
        "capacity_factor: [0.5, 2]}\ntrain: {steps: 3}\ncallbacks:\n- wandb\n- mlflow: {name: a}\n"
    )
    assert load_config(config, overrides) == load_config(tmp_path / "a.yaml", [f"run_dir={tmp_path}"])


def test_an_optimizer_made_from_the_schedule_equals_the_built_in_one(tmp_path, capsys):
    plain = "optimizer.name=sgd", "optimizer.clip_norm=null", "optimizer.weight_decay=0"
    ours = train_small(tmp_path / "ours", *plain)
    theirs = train_small(tmp_path / "theirs", "optimizer.b1=0.5", optimizer=optax.sgd)
    assert "optimizer= takes the place of optimizer.b1." in capsys.readouterr().err
    for name in ("loss", "learning_rate"):
        assert column(theirs.path, name) == pytest.approx(column(ours.path, name), rel=1e-5)
    with pytest.raises(moe.UsageError, match="Pass that optimizer again"):
        train_small(theirs.path, "optimizer.b1=0.5")
    with pytest.raises(moe.UsageError, match="cannot go on with optimizer="):
        train_small(ours.path, *plain, optimizer=optax.sgd)


OPTIMIZERS = {
    "without state": lambda: optax.sgd(0.5),
    "with a copy of the weights, the loss and an infinity": lambda: optax.chain(
        optax.contrib.schedule_free_adamw(0.02), optax.contrib.reduce_on_plateau(accumulation_size=99)
    ),
    "that is no tuple": lambda: optax.MultiSteps(optax.inject_hyperparams(optax.lion)(0.02), 2),
    "with masks": lambda: optax.partition(
        {True: optax.sgd(0.1), False: optax.adam(0.02)},
        lambda params: jax.tree.map_with_path(lambda path, _: "router" in jax.tree_util.keystr(path), params),
    ),
    "with a line search": optax.lbfgs,
}


@exact
@pytest.mark.parametrize("name", [exhaustive_if(name != "without state", name) for name in OPTIMIZERS])
def test_any_optimizer_learns_and_resumes_exactly(name, tmp_path, capsys):
    run = train_small(tmp_path, optimizer=OPTIMIZERS[name]())
    whole, rows = stored(run, 6), run.metrics
    assert rows[-1]["loss"] < rows[0]["loss"] - 0.1
    assert "learning_rate" not in rows[0]
    (run.path / "checkpoints/6").rename(run.path / "6")
    assert stored(train_small(tmp_path, optimizer=OPTIMIZERS[name]()), 6) == whole
    assert "is not the one" not in capsys.readouterr().err
    if name == "without state":
        train_small(tmp_path, optimizer=optax.sgd(0.25))
        assert "optimizer= is not the one that took the first 6 steps" in capsys.readouterr().err


CALLS = """
import gc, json, logging, signal, sys
import jax, moe, orbax.checkpoint

def process():
    filters = [logging.getLogger(name).filters[:] for name in ("absl", "asyncio")]
    hooks = sys.unraisablehook, signal.getsignal(signal.SIGTERM)
    return dict(jax.config.values), hooks, sys.path[:], filters, gc.get_threshold()

before = process()
small, corpus = json.loads(sys.argv[1])
open("rules.py", "w").write("def keep(routing, context): return routing")
run = moe.train(None, [*small, "model.moe.drop=rules:keep", "train.steps=1"])
moe.evaluate(run, corpus, capacity_factors=[1.0], overrides={"mesh.data": 1})
assert process() == before
assert "torch" not in sys.modules
"""


@pytest.mark.slow
def test_python_calls_leave_the_process_as_it_was(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    arguments = json.dumps([SMALL, str(FIXTURES / "corpus.txt")])
    done = subprocess.run([sys.executable, "-P", "-c", CALLS, arguments], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
