"""Runs on real kinds of data: documents that mean the same everywhere, mixes, named sets, and every format version."""

import json
import shutil
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import moe
from moe import cli, plots
from moe.config.loading import load_config
from moe.sources.dataset import plain_collator
from moe.sources.opening import open_model
from moe.training import planning
from moe.training.resolving import resolve
from tests.helpers import ON_GPU, slow_if
from tests.my_parts import Patience
from tests.training.small import FIXTURES, SMALL, column, train_small

pytestmark = pytest.mark.xdist_group("data")
LOSSES = json.loads((FIXTURES / "expected_losses.json").read_text())


@pytest.fixture
def beside_the_fixtures(tmp_path, monkeypatch):
    """They name each other by relative paths."""
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "fixtures"))


@pytest.mark.parametrize("name", [slow_if(name != "imported_v1", name) for name in LOSSES])
@pytest.mark.usefixtures("beside_the_fixtures")
def test_a_run_of_each_format_version_resumes_on_the_batches_that_it_had(name):
    """With keys as its command gave them, which say nothing of the version or the markers."""
    config = moe.Run(name).config
    for key in ("version", "start_token", "end_token"):
        del config["data"][key]
    moe.train(config, callbacks=[Patience(1)])
    run = moe.train(config)
    # Its release moved the frozen router's selection bias in step 3, which shows in step 4.
    steps = 3 if name == "lora_v1" else 4
    assert column(run.path, "loss")[:steps] == pytest.approx(LOSSES[name][:steps], rel=1e-4)
    assert (run.config["data"]["version"], run.model().vocab_size) == (int(name[-1]), config["model"]["vocab_size"])


@pytest.mark.parametrize("folder", ["sweep_bpe_v1", "sweep_bpe_v2", "sweep_bpe_v3"])
@pytest.mark.usefixtures("beside_the_fixtures")
def test_a_sweep_of_each_format_version_finds_its_runs_also_once_rewritten(folder, capsys, monkeypatch):
    monkeypatch.setattr("moe.study.figures.draw", lambda *_: [])
    for _ in range(2):
        assert cli.main(["sweep", "sweep_bpe.yaml", f"run_dir={folder}"]) == 0
        assert capsys.readouterr().out.startswith("1 run, 0 still to do")
    next(Path(folder).rglob("metrics.jsonl")).unlink()
    assert cli.main(["report", folder]) == 2
    assert "has no rows in metrics.jsonl" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "want"),
    [
        ({"data.end_token": 9}, [0, 1, 1, 1]),
        ({"data.end_token": 9, "data.start_token": 8}, [0, 0, 1, 1]),
        ({"data.end_token": 9, "data.version": 1}, [0, 0, 1, 1]),
    ],
)
def test_packed_documents_begin_with_what_evaluation_puts_before_them(keys, want):
    config = resolve(load_config(keys, {"train.document_end": "tokenizer"}))
    assert plain_collator(config, 4)([{"tokens": np.array([5, 9, 8, 5, 5])}]).segment_ids.tolist() == [want]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A document is 8 tokens with its markers, so that the trainer's windows hold whole ones."""
    folder = tmp_path_factory.mktemp("tuned")
    tokenizer = open_model(str(FIXTURES / "llama")).text.tokenizer
    words = (FIXTURES / "corpus.txt").read_text().split()
    text = next(t for n in range(99) if len(tokenizer.encode(t := " ".join(words[n : n + 2])).ids) == 7)
    for name, count in (("train", 200), ("val", 21)):
        (folder / f"{name}.jsonl").write_text((json.dumps({"text": text}) + "\n") * count)
    config = {"init_from": FIXTURES / "llama", "run_dir": folder / "run", "mesh.data": 1}
    config["data"] = {"path": folder / "train.jsonl", "val_path": folder / "val.jsonl"}
    config["data"]["version"] = 2  # Which trains on a copy of the held-out text.
    config["train"] = {"steps": 60, "batch_size": 4, "seq_len": 16, "sample_tokens": 0, "document_end": "tokenizer"}
    return moe.train(config, {"optimizer": {"learning_rate": 0.03, "warmup_steps": 0}}), text


def test_the_trainer_and_eval_report_the_same_bits_per_byte(tuned):
    run, _ = tuned
    (row,) = moe.evaluate(run, run.config["data"]["val_path"], overrides={"mesh.data": 1})
    assert (row["loss"], row["bits_per_byte"]) == pytest.approx(
        (run.summary["val_loss"], run.summary["val_bits_per_byte"]), rel=1e-4
    )
    assert (row["tokens"], run.summary["val_tokens"]) == (21 * 7, 20 * 7)


def test_a_tuned_model_begins_and_stops_as_it_was_taught_here_and_in_transformers(tuned, tmp_path):
    run, text = tuned
    options = {"max_new_tokens": 20, "temperature": 0, "log_probs": True, "overrides": {"mesh.data": 1}}
    empty, spelled = moe.generate(run, ["", "<s>"], **options)
    assert (empty["completion"].strip(), empty["tokens"][-1], spelled["tokens"]) == (text, 3, empty["tokens"])
    assert open_model(str(run.path)).text.continuation([1], [2]) == "</s>"

    transformers = pytest.importorskip("transformers")
    moe.hf.save(run.model(), tmp_path / "out", like=run)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == (1, 3)
    assert theirs.generate(max_new_tokens=20, do_sample=False)[0].tolist() == [1, *empty["tokens"]]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    (folder / "digits.csv").write_text("number\n" + "\n".join(str(7**n) for n in range(60)))
    (folder / "other $digits$.txt").write_text("31415926535 " * 20)
    keys = [
        *("data.path=null", f"data.mix.prose.path={FIXTURES / 'corpus.txt'}", "data.mix.prose.weight=3"),
        f"data.mix.digits={{path: {folder / 'digits.csv'}, column: number}}",
        f"data.val_sets={{'$\\pi': '{folder / 'other $digits$.txt'}', letters: {FIXTURES / 'letters/a.jsonl'}}}",
    ]
    return train_small(folder / "run", *keys), keys


def test_each_named_set_is_scored_as_the_plain_model_scores_it(mixed):
    run, _ = mixed
    found = run.summary["val_sets"]["$\\pi"]
    text = np.frombuffer(b"31415926535 " * 20, np.uint8).astype(int)
    text = np.append(text, 10)
    logits, stats = run.model()(text[:240].reshape(15, 16))
    loss = -np.mean(np.asarray(jax.nn.log_softmax(logits)).reshape(240, -1)[range(240), text[1:]])
    assert (found["loss"], found["kept"]) == (pytest.approx(loss, rel=1e-5), stats.kept.tolist())
    assert run.metrics[-1]["val_sets"] == run.summary["val_sets"]
    ax = plots.experts_by_set(run.summary)
    ax.figure.canvas.draw()
    np.testing.assert_allclose(ax.images[0].get_array()[0], stats.kept[0] / 480, rtol=1e-6)
    plt.close("all")


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="needs the virtual devices")
def test_a_mix_resumes_on_another_mesh_and_not_with_other_weights(mixed, tmp_path):
    run, keys = mixed
    copy = shutil.copytree(run, tmp_path / "run")
    shutil.rmtree(copy / "checkpoints/6")
    with pytest.raises(moe.UsageError, match=r"holds another run: data\.mix was"):
        train_small(copy, *keys, "data.mix.prose.weight=2")
    train_small(copy, *keys, "mesh.data=2")
    assert column(copy, "loss") == pytest.approx(column(run.path, "loss"), rel=1e-5)
    assert run.summary["epochs_by_source"]["prose"] == 0.75 * 6 * 128 / 2851


def test_eval_by_file_adds_up_to_the_whole(tmp_path):
    (tmp_path / "blank.txt").write_text("\n")
    options = {"capacity_factors": [None], "overrides": {"mesh.data": 1}}
    (whole,), files = (
        moe.evaluate(FIXTURES / "run_v1", [tmp_path, FIXTURES / "letters"], by_file=b, **options) for b in (0, 1)
    )
    assert [Path(row["file"]).name for row in files] == ["a.jsonl", "b.csv"]
    assert sum(row["loss"] * row["tokens"] for row in files) == pytest.approx(whole["loss"] * whole["tokens"])


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ("train.steps=89", ""),
        ("train.steps=90", "reads data.path 4.0 times over"),
        ("data.path=hf://never/asked data.max_tokens=100", "at least 7.7 times"),
        ("data.path=hf://never/asked", "are not counted, since"),
        ("data.path=absent.txt", "not counted. data.path: absent.txt does not exist"),
    ],
)
def test_a_plan_counts_epochs_where_it_can(keys, warning):
    config = resolve(load_config(None, [*SMALL, *keys.split()]))
    said = "".join(planning.warnings_about(config, planning.data_for_a_plan(config)))
    assert warning in said if warning else not said


def test_a_dry_run_warns_of_many_epochs(tmp_path, capsys):
    keys = [key for key in SMALL if "steps=" not in key or "warmup" in key]
    (tmp_path / "s.yaml").write_text("settings: {brief: {train.steps: 9}, long: {train.steps: 900}}")
    assert cli.main(["sweep", str(tmp_path / "s.yaml"), *keys, f"run_dir={tmp_path / 'out'}", "--dry-run"]) == 0
    assert "setting 'long' on: The run reads data.path 40.4 times over" in capsys.readouterr().err
