import gzip
import json
import math
import shutil

import chex
import jax
import numpy as np
import pytest
from flax import nnx
from tokenizers import Tokenizer

import moe
from moe.config.loading import load_config
from moe.config.models import abstract_model
from moe.errors import RunError
from moe.evaluation.leaks import leak_of_run
from moe.runs.folder import RunFolder
from moe.training.loop import Loop
from moe.training.resolving import resolve
from tests.helpers import ON_GPU, make_mesh
from tests.training import sources
from tests.training.small import FIXTURES, column, small_config, train

pytestmark = pytest.mark.xdist_group("runs")


def needs_devices(count):
    return pytest.mark.skipif(jax.device_count() < count, reason=f"needs {count} devices")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("finished") / "my run [1]"
    train(small_config(run_dir))
    return run_dir


@pytest.fixture
def interrupted(finished, tmp_path):
    """As if killed while saving step 6, in the middle of a line of metrics."""
    run_dir = shutil.copytree(finished, tmp_path / "run")
    (run_dir / "checkpoints/6").rename(run_dir / "checkpoints/6.orbax-checkpoint-tmp")
    (run_dir / "checkpoints/9").mkdir()
    (run_dir / "metrics.jsonl").write_bytes((run_dir / "metrics.jsonl").read_bytes()[:-40] + b"\0" * 9)
    return run_dir


def weights(run_dir, **options):
    state = nnx.state(moe.load(run_dir, **options), nnx.Not(nnx.RngKey))
    return jax.device_get(nnx.to_pure_dict(state))


def test_the_run_folder(finished):
    assert column(finished, "step") == [1, 2, 3, 4, 5, 6]
    assert column(finished, "loss")[-1] < column(finished, "loss")[0] - 0.5
    assert {np.sum(layers["requested"]) for layers in column(finished, "layers")} == {8 * 16 * 2}
    assert load_config(finished / "config.yaml") == resolve(small_config(finished))
    assert sorted(path.name for path in (finished / "checkpoints").iterdir()) == ["2", "4", "6"]
    (events,) = (finished / "tensorboard").iterdir()
    assert all(tag in events.read_bytes() for tag in (b"train/loss", b"drop_rate/layer_0", b"layer_0/expert_3"))


def test_the_held_out_loss_is_that_of_the_loaded_model_on_the_last_twentieth(finished):
    summary = json.loads((finished / "summary.json").read_text())
    text = np.frombuffer((FIXTURES / "corpus.txt").read_bytes() + b"\n", np.uint8)[-150:].astype(int)
    logits, stats = moe.load(finished)(text[:144].reshape(9, 16))
    loss = -np.mean(np.asarray(jax.nn.log_softmax(logits)).reshape(144, -1)[range(144), text[1:145]])
    assert (summary["val_loss"], summary["val_bits_per_byte"]) == pytest.approx((loss, loss / math.log(2)), rel=1e-5)
    assert (summary["val_tokens"], summary["causal"], stats.drop_rate) == (144, True, 0)


def test_the_best_step_is_saved_and_loaded_though_it_was_skipped(tmp_path, monkeypatch):
    evaluate = Loop.evaluate
    monkeypatch.setattr(Loop, "evaluate", lambda loop, **k: evaluate(loop, **k) | {"val_loss": 1 + abs(loop.step - 3)})
    keys = *sources.KEYS, f"data.source={sources.NUMBERED}", "data.source_options.count=96"
    clean, numbers = sources.train_and_watch(tmp_path / "clean", *keys, "checkpoint.keep=null")
    spoilt, run_dir = f"data.source_options.spoilt={numbers[16:24]}", tmp_path / "run"
    train(small_config(run_dir, *keys, spoilt, "train.eval_every=1", "checkpoint.keep=1"))
    assert RunFolder(run_dir).checkpoints.steps() == [3, 6]
    chex.assert_trees_all_close(weights(run_dir, step="best"), weights(clean, step=2), atol=1e-5 * ON_GPU, rtol=0)


def test_resuming_is_exact(finished, interrupted):
    train(small_config(interrupted, "checkpoint.keep=2"))
    tolerance = 1e-5 if ON_GPU else 0
    assert column(interrupted, "loss") == pytest.approx(column(finished, "loss"), abs=tolerance, rel=0)
    chex.assert_trees_all_close(weights(interrupted), weights(finished), atol=tolerance, rtol=0)
    assert RunFolder(interrupted).checkpoints.steps() == [4, 6]


def test_a_finished_run_trains_no_further(finished, tmp_path):
    run_dir = shutil.copytree(finished, tmp_path / "run")
    assert train(small_config(run_dir)) == json.loads((finished / "summary.json").read_text())


@pytest.mark.slow
@needs_devices(4)
def test_resuming_on_another_mesh_and_loading_on_any(finished, interrupted):
    train(small_config(interrupted, "mesh.fsdp=2", "mesh.expert=2", "model.remat=true"))
    assert column(interrupted, "loss") == pytest.approx(column(finished, "loss"), rel=1e-5)
    assert [row["kept"] for row in column(interrupted, "layers")] == [row["kept"] for row in column(finished, "layers")]
    whole = weights(interrupted)
    chex.assert_trees_all_close(whole, weights(finished), atol=1e-4)
    with jax.set_mesh(make_mesh(True, expert=4)):
        chex.assert_trees_all_equal(weights(interrupted), whole)
        kernel = moe.load(interrupted).moe_layers[0].experts.up.kernel[...]
    assert kernel.addressable_shards[0].data.shape == (1, 8, 8)


@needs_devices(8)
@pytest.mark.exhaustive
def test_hundreds_of_steps_on_eight_devices(tmp_path):
    overrides = ["mesh.fsdp=2", "mesh.expert=2", "mesh.tensor=2", "mesh.sequence_parallel=true"]
    overrides += ["train.steps=400", "train.log_every=200", "checkpoint.every=null"]
    assert train(small_config(tmp_path, *overrides, "train.sample_tokens=20"))["loss"] < 2.7


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.moe.capacity_factor=2", "model.moe.capacity_factor was 1.0 and is 2.0.*Set run_dir"),
        ("model.attention_sinks=true", "model.attention_sinks was False and is True"),
        ("model.moe=null", "switched on or off"),
        ("data.path=null", "its data differs"),
        ("train.steps=3", "at step 6, past train.steps=3"),
    ],
)
def test_one_run_does_not_continue_as_another(finished, override, message):
    before = (finished / "config.yaml").read_text()
    with pytest.raises(moe.UsageError, match=message):
        train(small_config(finished, override))
    assert (finished / "config.yaml").read_text() == before


def test_a_finished_run_without_checkpoints_is_not_overwritten(interrupted):
    shutil.rmtree(interrupted / "checkpoints")
    with pytest.raises(moe.UsageError, match="finished run without checkpoints"):
        train(small_config(interrupted, "seed=3"))


@pytest.mark.skipif(ON_GPU, reason="needs a machine without a GPU")
def test_a_run_that_names_gpu_kernels_loads_on_cpu(finished, interrupted):
    text = (interrupted / "config.yaml").read_text()
    (interrupted / "config.yaml").write_text(text.replace("implementation: null", "implementation: triton"))
    with pytest.warns(UserWarning, match="triton"):
        model = moe.load(interrupted, step=4)
    np.testing.assert_array_equal(model([[1, 2]])[0], moe.load(finished, step=4)([[1, 2]])[0])


@pytest.mark.parametrize(
    ("factors", "leaks"), [(("null", "null"), False), (("2", "null"), False), (("null", "1"), True)]
)
def test_a_rule_leaks_only_where_a_capacity_can_bind(factors, leaks):
    overrides = (f"model.moe.{prefix}capacity_factor={f}" for prefix, f in zip(("", "eval_"), factors, strict=True))
    config = small_config("unused", "model.moe.drop=priority", *overrides)
    assert bool(leak_of_run(config, abstract_model(config.model))) is leaks


def test_other_files_and_other_jobs_are_left_alone(finished, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(moe.UsageError, match=r"config\.yaml would be overwritten"):
        train(small_config(tmp_path))
    with RunFolder(finished).locked(), pytest.raises(moe.UsageError, match="another job"):
        train(small_config(finished))


def test_a_bad_step_changes_nothing_and_is_counted_across_a_resume(tmp_path, capsys):
    keys = *sources.KEYS, f"data.source={sources.NUMBERED}", "data.source_options.count=96"
    _, numbers = sources.train_and_watch(tmp_path / "clean", *keys, "train.steps=9")
    keys, run_dir = (*keys, f"data.source_options.spoilt={numbers[4 * 8 :]}"), tmp_path / "run"
    assert train(small_config(run_dir, *keys))["skipped_steps"] == 2
    assert "Step 5 is skipped: the loss is nan" in capsys.readouterr().err
    assert (column(run_dir, "loss")[4:], column(run_dir, "skipped_steps")[3:]) == ([None, None], [0, 1, 2])
    chex.assert_trees_all_equal(weights(run_dir), weights(run_dir, step=4))
    with pytest.raises(RunError, match="diverged at step 5: no step was finite from there to 9"):
        train(small_config(run_dir, *keys, "train.steps=12"))
    assert RunFolder(run_dir).checkpoints.steps()[-1] == 6


def test_a_damaged_step_is_set_aside_and_with_none_whole_nothing_is_touched(finished, tmp_path, capsys):
    run_dir = shutil.copytree(finished, tmp_path / "run")
    for step in (2, 4, 6):
        (run_dir / f"checkpoints/{step}/optimizer").rename(tmp_path / str(step))
    before = {path: path.stat().st_mtime_ns for path in run_dir.rglob("*") if path.name != ".lock"}
    with pytest.raises(moe.UsageError, match=r"(?s)No checkpoint in .* is whole.*6 is damaged.*2 is damaged"):
        train(small_config(run_dir))
    assert {path: path.stat().st_mtime_ns for path in run_dir.rglob("*") if path.name != ".lock"} == before

    (tmp_path / "2").rename(run_dir / "checkpoints/2/optimizer")
    train(small_config(run_dir, "checkpoint.keep=1"))
    assert "It is set aside as 4.damaged" in capsys.readouterr().err
    assert sorted(path.name for path in (run_dir / "checkpoints").iterdir()) == ["4.damaged", "6", "6.damaged"]
    assert column(run_dir, "loss") == pytest.approx(column(finished, "loss"), abs=1e-5 * ON_GPU, rel=0)


@pytest.mark.slow
def test_a_users_weights_named_as_a_random_streams_are_taken_over(tmp_path):
    keys = "model.moe.router=tests.my_parts:KeyedRouter", "model.moe.router_options={}", "train.steps=1"
    train(small_config(tmp_path / "a", *keys))
    train(small_config(tmp_path / "b", *keys, f"init_from={tmp_path / 'a'}", "seed=5", "optimizer.learning_rate=1e-30"))
    chex.assert_trees_all_close(*(weights(tmp_path / name, allow_import=True) for name in "ab"), atol=1e-20)


def test_a_new_run_starts_from_anothers_weights(finished, tmp_path):
    still = (
        "train.steps=1",
        "optimizer.learning_rate=1e-30",
        "model.moe.router_options={bias_update_rate: 1e-30, noise: 0}",
    )
    train(small_config(tmp_path, f"init_from={finished}/checkpoints/4", "seed=5", *still))
    want = weights(finished, step=4)
    del want["blocks"][0]["feed_forward"]["noise"]
    chex.assert_trees_all_close(weights(tmp_path), want, atol=1e-20)
    assert column(tmp_path, "step") == [1]
    with pytest.raises(moe.UsageError, match="holds another run: init_from was"):
        train(small_config(tmp_path, f"init_from={finished}", "seed=5", *still))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.moe.d_hidden=16", "do not fit: model.moe.d_hidden was 8"),
        ("data.tokenizer=bpe data.bpe_size=257 model.vocab_size=257", "do not fit: model.vocab_size was 256"),
        ("init_from=nowhere", "init_from: nowhere is no run folder"),
    ],
)
def test_weights_that_do_not_fit_are_refused(finished, tmp_path, overrides, message):
    with pytest.raises(moe.UsageError, match=message):
        train(small_config(tmp_path / "new", f"init_from={finished}", *overrides.split()))
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_a_tokenizer_is_kept_with_its_run_and_bits_are_per_byte(tmp_path):
    summary = train(
        small_config(tmp_path, "data.tokenizer=bpe", "data.bpe_size=300", "train.steps=1", "train.sample_tokens=2")
    )
    assert moe.load(tmp_path).vocab_size == 384
    # The last twentieth is 150 bytes, of which the newline becomes the end-of-text token.
    text = (FIXTURES / "corpus.txt").read_text()[-149:]
    tokens = len(Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids) + 1
    assert summary["val_bits_per_byte"] == pytest.approx(summary["val_loss"] / math.log(2) * tokens / 150)


@pytest.mark.slow
def test_running_out_of_memory_names_the_settings_that_help(tmp_path, monkeypatch):
    """One array is larger than any address space and the others are small, so nothing is ever filled."""
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(total=0))  # As a mounted bucket may say.
    with pytest.raises(RunError, match=r"Out of memory\..*model\.remat=true.*train\.microbatches.*mesh\.fsdp"):
        train(small_config(tmp_path, "model.moe=null", "model.d_model=65536", "model.head_dim=2", "model.d_hidden=2e9"))


@pytest.mark.parametrize("value", ["${oc.env:HOME}", "!!python/object/apply:os.mkdir [MARK]", "MODULE:rule"])
def test_anothers_run_folder_reads_no_variable_and_runs_no_code(interrupted, tmp_path, monkeypatch, value):
    (tmp_path / "planted.py").write_text(f"import os; os.mkdir({str(tmp_path / 'mark')!r})")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HOME", "position")
    value = value.replace("MARK", str(tmp_path / "mark")).replace("MODULE", "planted")
    config = interrupted / "config.yaml"
    config.write_text(config.read_text().replace("drop: position", f"drop: {value}"))
    with pytest.raises(moe.UsageError, match=r"allow_import|could not determine a constructor"):
        moe.load(interrupted)
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [("config.yaml", "", "config.yaml is damaged"), ("metrics.jsonl", '{"loss": 1}\n', "line 1 is damaged")],
)
def test_a_damaged_file_is_named(interrupted, name, text, message):
    (interrupted / name).write_text(text)
    with pytest.raises(moe.UsageError, match=message):
        train(small_config(interrupted))


def test_loading_names_what_is_wrong(interrupted, tmp_path):
    with pytest.raises(moe.UsageError, match="no run folder"):
        moe.load(tmp_path)
    with pytest.raises(moe.UsageError, match=r"no checkpoint of step 3. Its steps are \[2, 4, 9\]"):
        moe.load(interrupted, step=3)
    shutil.rmtree(interrupted / "checkpoints/4/model")
    with pytest.raises(moe.UsageError, match="4 is damaged"):
        moe.load(interrupted, step=4)
    with pytest.warns(UserWarning, match="is damaged.*Step 2 is loaded instead"):
        chex.assert_trees_all_equal(weights(interrupted), weights(interrupted, step=2))
    (interrupted / "run.json").write_text('{"format_version": 3}')
    with pytest.raises(moe.UsageError, match="format version 3"):
        moe.load(interrupted)


def test_a_leaking_rule_warns_and_is_marked(tmp_path, capsys):
    summary = train(small_config(tmp_path, "model.moe.drop=priority", "train.steps=1"))
    assert "Warning: The model is not causal: model.moe.drop=priority" in capsys.readouterr().err
    assert summary["causal"] is False


def test_a_users_parts_by_import_path(tmp_path):
    parts = [
        *("model.moe.router=tests.my_parts:CosineRouter", "model.moe.router_options={temperature: 0.5}"),
        *("model.moe.drop=tests.my_parts.latest_first", "model.moe.experts=tests.my_parts:LinearExperts"),
    ]
    assert "check_causality found a leak" in train(small_config(tmp_path, *parts, "train.steps=1"))["leak"]
    with pytest.raises(moe.UsageError, match="allow_import=True"):
        moe.load(tmp_path)
    assert moe.load(tmp_path, allow_import=True).moe_layers[0].router.temperature == 0.5


@pytest.mark.slow
def test_a_dense_model_and_a_profile(tmp_path):
    summary = train(small_config(tmp_path, "model.moe=null", "train.profile_steps=[2,3]"))
    assert summary["parameters"] == summary["active_parameters"]
    (trace,) = tmp_path.glob("tensorboard/plugins/profile/*/perfetto_trace.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    assert sorted({int(e["args"]["step_num"]) for e in events if "step_num" in e.get("args", {})}) == [2, 3]


def test_a_run_of_format_version_1_loads_and_resumes(tmp_path):
    run_dir = shutil.copytree(FIXTURES / "run_v1", tmp_path / "run")
    want = json.loads((FIXTURES / "run_v1_expected.json").read_text())
    logits, _ = moe.load(run_dir)([list(b"Fellow-Citizens")])
    np.testing.assert_allclose(logits[0, -1, 97:105], want["logits"], atol=1e-4)
    train(load_config(run_dir / "config.yaml", [f"run_dir={run_dir}", f"data.path={FIXTURES / 'corpus.txt'}"]))
    assert column(run_dir, "loss") == pytest.approx(want["losses"], rel=1e-4)
