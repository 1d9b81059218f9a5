"""Spikes, the steps that are skipped for them, and what a run leaves behind when it diverges."""

import json

import chex
import jax
import numpy as np
import pytest
from flax import nnx

import moe
from moe.data.sampler import shuffled_index
from moe.ops import cards
from tests.training.small import stored, train_small, without_speed

STEPS = 160
NOISE = np.random.default_rng(0).uniform(-0.05, 0.05, (2, STEPS))
FALLING, LEVEL = np.array([3, *(2 + NOISE[0, 1:])]), 1 + NOISE[1]


def script(split, seq_len, losses, norms):
    """Each step's example holds the loss and the gradient norm that the step is to have."""
    steps = np.argsort([shuffled_index(drawn, len(losses), 0) for drawn in range(len(losses))])
    tokens = np.arange(seq_len + 1) + (split != "train")
    return [{"tokens": tokens, "loss": float(losses[step]), "norm": float(norms[step])} for step in steps]


def as_scripted(model, batch):
    weight = model.norm.scale[0]
    return batch.extras["loss"][0] + batch.extras["norm"][0] * (weight - jax.lax.stop_gradient(weight)), None, {}


def train(run_dir, *keys, losses=(), norms=(), **options):
    """`losses` and `norms` are by step, where they differ from the usual."""
    given = {"losses": (FALLING, dict(losses)), "norms": (LEVEL, dict(norms))}
    lists = {name: [str(own.get(i + 1, x)) for i, x in enumerate(usual)] for name, (usual, own) in given.items()}
    return train_small(
        run_dir,
        *("data.path=null", f"data.source={__name__}:script", f"data.source_options={json.dumps(lists)}"),
        *(f"train.objective={__name__}:as_scripted", "model.moe=null", "train.batch_size=1", f"train.steps={STEPS}"),
        *("optimizer.schedule=constant", "checkpoint.every=null", "train.eval_tokens=16", *keys),
        **options,
    )


def skipped_steps(run):
    return list(np.flatnonzero(np.diff([0, *(row["skipped_steps"] for row in run.metrics)])) + 1)


class StopAt(moe.Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, event):
        if event.step == self.step:
            event.stop()


def weights(run, **options):
    return nnx.state(moe.load(run, **options), nnx.Param)


# Too early to judge, a spike in each figure, two that are small or downwards, and a lasting change.
SPIKES = {
    "losses": {30: 2.9, 80: 4.0, 81: 3.5, 100: 2.1},
    "norms": {110: 1.5, 115: 1.1, 120: 0.5} | dict.fromkeys(range(140, STEPS + 1), 20),
}


@pytest.fixture(scope="module")
def skipping(tmp_path_factory):
    return train(tmp_path_factory.mktemp("skipping"), "train.skip_spikes=true", **SPIKES)


@pytest.mark.xdist_group("spikes")
def test_a_step_is_skipped_six_deviations_above_the_last_128(skipping):
    seen = np.array([[row["loss"], row["grad_norm"]] for row in skipping.metrics])
    windows = {step: seen[: step - 2][-128:] for step in range(66, STEPS + 1)}
    want = [step for step, own in windows.items() if (seen[step - 1] > own.mean(0) + 6 * own.std(0)).any()]
    assert skipped_steps(skipping) == want == [80, 81, 110, 140, 141, 142, 143, 144]
    assert skipping.summary["skipped_steps"] == 8
    assert skipping.summary["problems"] == ["The loss spiked to 4 at step 80."]
    assert skipping.summary["spikes"] == [{"step": 80, "loss": 4, "first_step": 80, "last_step": 81}]


@pytest.mark.xdist_group("spikes")
def test_skipping_resumes_exactly_also_where_the_host_runs_ahead(skipping, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cards, "runs_ahead", lambda: True)
    keys = "train.skip_spikes=true", "train.log_every=1000", "checkpoint.keep=null"
    for step in (79, 81, None):
        run = train(tmp_path, *keys, **SPIKES, callbacks=[StopAt(step)])
    assert "Step 80 is skipped as a spike: the loss is 4 and" in capsys.readouterr().err
    assert stored(tmp_path, 79) == stored(tmp_path, 81) != stored(tmp_path, STEPS) == stored(skipping, STEPS)
    assert without_speed(run.metrics)[-1] == without_speed(skipping.metrics)[-1]
    assert run.summary["spikes"] == skipping.summary["spikes"]


@pytest.mark.parametrize(
    ("losses", "problems"),
    [
        ({STEPS: 2.05}, []),
        ({5: 30, 6: 12}, ["The loss spiked to 30 at step 5."]),
        ({70: 3.5, 150: 5}, ["The loss spiked 2 times, at worst to 5 at step 150."]),
        (
            {step: 3 + 27 * step / STEPS for step in range(2, STEPS + 1)},
            ["The loss spiked to 30 at step 160.", "The loss ended at 28.73, above the 3 of step 1."],
        ),
    ],
    ids=["healthy", "early", "twice", "slow climb"],
)
def test_the_summary_tells_of_spikes_between_rows_and_of_a_loss_that_ends_higher(losses, problems, tmp_path, capsys):
    run = train(tmp_path, "train.log_every=1000", losses=losses)
    assert (run.summary["problems"], run.summary["first_loss"], run.summary["skipped_steps"]) == (problems, 3, 0)
    said = capsys.readouterr().out
    assert ("Done, with problems:" if problems else "Done:") in said
    assert all(problem in said for problem in problems)


@pytest.mark.xdist_group("spikes")
def test_a_branch_on_other_data_is_not_judged_by_its_trunks_losses(skipping, tmp_path):
    higher = {step: 9 - step / 100 for step in range(1, STEPS + 1)}
    run = train(tmp_path, f"branch_from={skipping.path}", f"train.steps={STEPS + 1}", losses=higher)
    assert (run.summary["first_loss"], run.summary["problems"]) == (run.metrics[-1]["loss"], [])
    assert run.summary["skipped_steps"] == skipping.summary["skipped_steps"]


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_diverged_run_keeps_its_last_rows_and_state_and_its_checkpoints(runs_ahead, tmp_path, monkeypatch):
    monkeypatch.setattr(cards, "runs_ahead", lambda: runs_ahead)
    keys = "train.log_every=10", "checkpoint.every=20", "checkpoint.keep=1", "train.log_blocks=true"
    broken = {"losses": dict.fromkeys(range(43, 60), "nan")}
    with pytest.raises(
        moe.RunError, match=r"at step 43: .* to 47,.* good checkpoint is 40\. .* are in .*last_finite\.$"
    ):
        train(tmp_path / "run", *keys, **broken)
    run, last = moe.Run(tmp_path / "run"), 47 + runs_ahead
    assert [row["step"] for row in run.metrics] == [10, *range(last - 31, last + 1)]
    assert [row["loss"] for row in run.metrics[1:]] == pytest.approx([*FALLING[last - 32 : 42], *[None] * (last - 42)])
    assert run.metrics[-1]["blocks"]["activation_rms"][0] > 0
    assert (json.loads((run.path / "failure.json").read_text())["step"], run.summary) == (last, None)
    assert [path.name for path in (run.path / "checkpoints").iterdir()] == ["40"]

    unbroken = train(tmp_path / "unbroken", *keys, "train.steps=42")
    chex.assert_trees_all_equal(weights(run.path / "last_finite"), weights(unbroken))
    train(tmp_path / "run", *keys, **broken, callbacks=[StopAt(42)])
    assert not (run.path / "failure.json").exists()


class Reads(moe.Callback):
    def on_step(self, event):
        assert event.metrics["step"] == event.step


def test_a_process_that_reads_every_row_stops_at_the_step_at_which_the_others_do(tmp_path, monkeypatch):
    """Or it would save its state with them while they wait for it in the next step."""
    monkeypatch.setattr(cards, "runs_ahead", lambda: True)
    with pytest.raises(moe.RunError, match=r"at step 3: .* to 7,"):
        train(tmp_path, "train.log_every=20", losses=dict.fromkeys(range(3, 9), "nan"), callbacks=[Reads()])
    assert json.loads((tmp_path / "failure.json").read_text())["step"] == 8


def test_the_last_good_checkpoint_is_from_before_the_spike_that_led_to_the_failure(tmp_path):
    losses = {20: 9} | dict.fromkeys(range(41, 52), 30) | dict.fromkeys(range(52, 60), "nan")
    with pytest.raises(moe.RunError, match=r"The last good checkpoint is 30\."):
        train(tmp_path, "checkpoint.every=10", losses=losses)


@pytest.mark.slow
def test_a_branch_goes_on_from_the_last_finite_state_and_the_folder_is_free_for_another_try(tmp_path):
    broken = {"losses": dict.fromkeys(range(3, 9), "nan")}
    with pytest.raises(moe.RunError, match="diverged at step 3"):
        train(tmp_path / "run", "train.log_every=20", **broken)
    assert len(moe.Run(tmp_path / "run").metrics) == 7
    branch = train(tmp_path / "branch", f"branch_from={tmp_path / 'run/last_finite'}", "train.steps=9", **broken)
    assert (branch.summary["skipped_steps"], len(branch.metrics)) == (6, 9)
    with pytest.raises(moe.UsageError, match="diverged by step 7, before its first checkpoint"):
        moe.load(tmp_path / "run")
    assert train(tmp_path / "run", "train.steps=2", "optimizer.learning_rate=0.001").summary["problems"] == []


def test_weights_that_are_not_finite_are_not_kept(tmp_path):
    keys = "optimizer.name=sgd", "optimizer.clip_norm=null", "optimizer.learning_rate=1e30", "checkpoint.every=4"
    with pytest.raises(moe.RunError, match=r"kernel is not finite\..* No checkpoint is from before the trouble\.$"):
        train(tmp_path, *keys, "train.log_every=20", norms={4: 1e15})
    assert [row["step"] for row in moe.Run(tmp_path).metrics] == [1, 2, 3, 4]
    assert not (tmp_path / "last_finite").exists()
