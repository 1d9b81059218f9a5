"""What a run takes over from an earlier call, a trunk or a source, and what it keeps when it is cut off."""

import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import moe
from moe import cli
from moe.config.loading import load_config
from moe.runs.folder import RunFolder
from moe.sources.corpus import corpus_of
from moe.sources.opening import open_model
from moe.training import schedule
from moe.training.resolving import resolve
from tests.data.test_splits import is_chosen, write
from tests.training import sources
from tests.training.small import FIXTURES, SMALL, small_config, train_small
from tests.training.sources import NUMBERED

pytestmark = pytest.mark.xdist_group("going on")
TRAINING = [word for word in SMALL if not word.startswith(("model.", "data."))]


def saved(run_dir):
    return RunFolder(run_dir).checkpoints.steps()


def test_each_source_goes_on_from_where_the_runs_before_left_it(tmp_path):
    def read(folder, weights, *words):
        options = {key: {"first": 80 * "abc".index(key[0]), "count": 80} for key in weights}
        mix = {key: {"source": NUMBERED, "source_options": options[key], "weight": weights[key]} for key in weights}
        return sources.train_and_watch(tmp_path / folder, f"data.mix={json.dumps(mix)}", *words)

    trunk, first = read("trunk", {"a": 3, "b": 1}, "train.steps=2")
    keys = f"branch_from={trunk.path}", "train.steps=4"
    branch, second = read("branch", {"a renamed": 1, "c": 3}, *keys)
    _, third = read("warm", {"a": 1, "b": 2, "c": 1}, f"init_from={branch.path}", "train.steps=2")
    assert second[:16] == first
    assert len({*second, *third}) == 48
    assert branch.summary["epochs_by_source"] == pytest.approx({"a renamed": 16 / 80, "c": 12 / 80})
    _, resumed = read("branch", {"a renamed": 1, "c": 3}, *keys, "train.steps=6")
    assert len(set(resumed)) == 48


def test_a_warm_start_on_the_same_data_holds_out_what_its_source_did(tmp_path, monkeypatch):
    old = shutil.copytree(FIXTURES / "run_v1", tmp_path / "old")
    config = yaml.safe_load((old / "config.yaml").read_text())
    config["data"]["val_fraction"] = 0.2
    (old / "config.yaml").write_text(yaml.dump(config))
    monkeypatch.chdir(FIXTURES)

    def split(*words):
        data = resolve(load_config(None, [f"init_from={old}", *words, f"run_dir={tmp_path / 'new'}"])).data
        return data.version, data.val_fraction

    assert split(f"data.path={FIXTURES / 'corpus.txt'}") == (2, 0.2)
    assert split("data.path=*.txt") == (4, 0.2)
    assert split("data.path=*.txt", "data.val_fraction=0.1") == (4, 0.1)
    assert split("data.path=letters") == split("data.path=*.jsonl") == (4, 0.05)


def test_a_run_evaluates_on_nothing_that_those_before_it_trained_on_even_when_they_are_gone(tmp_path, capsys):
    texts = [f"<{number}> some words" for number in range(1000)]
    mine, others = write(tmp_path / "mine.jsonl", texts), write(tmp_path / "others.jsonl", range(1000, 2000))
    first = train_small(tmp_path / "checkpoints/first", f"data.path={mine}")
    second = train_small(tmp_path / "second", f"data.path={others}", f"branch_from={first.path}", "train.steps=7")
    keys = f"data.path={mine}", f"init_from={second.path}", "data.val_fraction=0.5"
    assert train_small(tmp_path / "third", *keys).summary["data"] == first.summary["data"]

    # Runs of earlier releases kept no history, so their files are read again.
    config = resolve(small_config(tmp_path / "fourth", *keys))
    for file in (*first.path.glob("trained_*"), *second.path.glob("trained_*")):
        file.unlink()
    assert corpus_of(config).held_out.sha256 == first.summary["data"]["held_out_sha256"]
    assert "has no list" not in capsys.readouterr().err
    for change in (lambda path: write(path, range(999)), Path.unlink):
        change(Path(others))
        corpus_of(config)
        assert "second has no list of what it trained on" in capsys.readouterr().err

    shutil.rmtree(first.path)
    shutil.rmtree(second.path)
    assert train_small(tmp_path / "third", *keys).summary["step"] == 6
    spent = write(tmp_path / "spent.jsonl", [text for text in texts if not is_chosen(text, 0.05)])
    with pytest.raises(moe.UsageError, match="has trained on all that could be held out"):
        train_small(tmp_path / "fourth", f"data.path={spent}", f"init_from={tmp_path / 'third'}")


def test_checkpoints_that_a_run_was_told_to_keep_stay_until_it_is_told_otherwise(tmp_path, capsys):
    train_small(tmp_path, "checkpoint.every=1", "checkpoint.keep=null")
    train_small(tmp_path)
    assert saved(tmp_path) == [1, 2, 3, 4, 5, 6]
    assert "jumps" not in capsys.readouterr().err
    train_small(tmp_path, "checkpoint.keep=1", "train.steps=8", "train.eval_tokens=64")
    assert saved(tmp_path) == [6, 8]  # The first is the best under the evaluation that it had.
    assert "The learning rate jumps after step 6, where it was 0.001" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "fault"),
    [
        ("optimizer.warmup_steps=6", "never reaches its peak"),
        ("optimizer.warmup_steps=5", "never decays"),
        ("optimizer.warmup_steps=5 optimizer.schedule=constant", None),
        ("optimizer.warmup_steps=4", None),
    ],
)
def test_a_warm_up_that_fills_the_run(keys, fault):
    warning = next(schedule.warnings_about(small_config("unused", *keys.split())), None)
    assert fault in warning if fault else warning is None


def test_a_closed_pipe_stops_a_run_with_a_checkpoint(tmp_path, monkeypatch, capsys):
    class Pipe(io.StringIO):
        def write(self, text):
            if "Step 2" in text:
                raise BrokenPipeError
            return super().write(text)

    monkeypatch.setattr(sys, "stdout", Pipe())
    keys = f"run_dir={tmp_path}", "train.eval_every=2", "checkpoint.every=null", "optimizer.warmup_steps=6"
    assert cli.main(["train", *SMALL, *keys, "checkpoint.keep_best=false"]) == 141
    assert saved(tmp_path) == [3]
    assert "warmup_steps=6 fills" in capsys.readouterr().err


def test_a_last_callback_that_fails_comes_too_late_to_cost_the_save(tmp_path):
    class Sender(moe.Callback):
        runs_last = True

        def on_step(self, event):
            assert event.step < 4

    with pytest.raises(AssertionError):
        train_small(tmp_path, callbacks=[Sender()])
    assert (saved(tmp_path), len(moe.Run(tmp_path).metrics)) == ([2, 4], 4)


@pytest.mark.slow
def test_a_models_context_is_the_longest_that_it_was_made_for(tmp_path):
    base = shutil.copytree(FIXTURES / "llama", tmp_path / "base")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 12}))
    assert moe.hf.load(base).context == 12

    class Look(moe.Callback):
        def on_start(self, event):
            self.lengths = event.model.context, event.model.trained_length

    keys = [*TRAINING, f"data.path={FIXTURES / 'corpus.txt'}", "train.steps=1"]
    longer = moe.train(None, [*keys, f"init_from={base}", f"run_dir={tmp_path / 'longer'}"])
    keys += [f"init_from={longer.path}", f"run_dir={tmp_path / 'shorter'}", "train.seq_len=8"]
    shorter = moe.train(None, keys, callbacks=[look := Look()])
    assert look.lengths == (shorter.model().context, shorter.model().trained_length) == (16, 8)
    moe.hf.save(shorter.model(), tmp_path / "export")
    assert moe.hf.load(tmp_path / "export").context == 16
    pytest.importorskip("lm_eval")
    assert [moe.lm_eval_model(run).max_length for run in (longer, shorter)] == [16, 16]


@pytest.mark.slow
def test_a_selection_bias_starts_at_zero_on_a_model_that_had_none(tmp_path):
    plain = train_small(tmp_path / "plain", "model.moe.router_options={}").model()
    moe.hf.save(plain, tmp_path / "export")
    tokens, key = np.arange(16)[None], "model.moe.router_options.bias_update_rate=0.01"

    class Look(moe.Callback):
        def on_start(self, event):
            self.model = event.model
            raise ZeroDivisionError

    for source in ("plain", "export"):
        keys = [*TRAINING, SMALL[0], key, f"init_from={tmp_path / source}", f"run_dir={tmp_path / 'new'}"]
        with pytest.raises(ZeroDivisionError):
            moe.train(None, keys, callbacks=[look := Look()])
        named = open_model(str(tmp_path / source), overrides=[key, "mesh.data=1"])
        for model in (look.model, named.load()):
            assert model.moe_layers[0].router.selection_bias[...].tolist() == [0] * 4
            np.testing.assert_allclose(model(tokens)[0], plain(tokens)[0], atol=1e-5)
