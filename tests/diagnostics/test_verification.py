"""No result comes from a kernel that was not checked on the card. The native kernels stand in for a GPU's here."""

import functools
import os
import signal
import types

import jax
import numpy as np
import pytest
from flax import nnx

import moe
from moe import cli, doctor
from moe.config.kernels import kernels_of
from moe.doctor import passes, verification
from moe.errors import RunError
from moe.ops import all_to_all, back_ends, cards, table
from moe.ops.attention import native as native_attention
from moe.ops.fused import native
from moe.ops.tiling import Tiles
from moe.ops.tuning import Tuning, save_tuning
from moe.runtime import isolation
from tests.helpers import MOSAIC, ON_GPU, has_mosaic
from tests.training.small import FIXTURES, column, small_config, train, train_small

pytestmark = pytest.mark.skipif(ON_GPU, reason="plants its faults in the CPU path")
TEXT = FIXTURES / "corpus.txt"


@pytest.fixture(autouse=True)
def a_new_card(monkeypatch, tmp_path):
    monkeypatch.setattr(verification, "is_on_gpu", lambda: True)
    monkeypatch.setattr(verification, "_exchanges_passed", set())
    monkeypatch.setattr(passes, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(back_ends, "_failed", set())


@pytest.fixture
def checked(monkeypatch):
    """The names of the checks that are run. Each passes."""
    names = []
    monkeypatch.setattr(passes, "run_check", lambda check: names.append(check.name) or doctor.Result(check, True, ""))
    return names


def make_model(d_hidden=8, **options):
    layer = functools.partial(moe.MoE, d_hidden=d_hidden, num_experts=4, top_k=2, **options)
    return moe.Transformer(256, 8, 1, 2, moe=layer, rngs=nnx.Rngs(0))


def spoil_the_experts(plant):
    plant(native, "forward", lambda results: (results[0] * 30, results[1]))


ATTENTION, EXPERTS = "attention native, heads of 4", "experts native 8x8 swiglu"
ENTRIES = {
    "generate": (lambda model: moe.generate(model, [[1]], max_new_tokens=1), [EXPERTS]),
    "evaluate": (
        lambda model: moe.evaluate(model, TEXT, tokenizer="bytes", seq_len=64, capacity_factors=[None]),
        [ATTENTION, f"{ATTENTION} (segments)", EXPERTS],
    ),
    "rank_experts": (
        lambda model: moe.rank_experts(model, np.ones((1, 3), int)),
        [f"{ATTENTION} (odd length)", EXPERTS],
    ),
    "lm_eval_model": (lambda model: moe.lm_eval_model(model, tokenizer="bytes"), [ATTENTION, EXPERTS]),
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_each_entry_checks_its_own_kernels_once(entry, checked):
    if entry == "lm_eval_model":
        pytest.importorskip("lm_eval")
    call, kernels = ENTRIES[entry]
    for _ in range(2):
        call(make_model())
        assert checked == kernels


def test_each_distinct_layer_is_checked_and_reported(checked):
    options = iter([{"d_hidden": 8}, {"d_hidden": 8}, {"d_hidden": 16, "implementation": "tiled"}])

    def layer(d_model, **others):
        return moe.MoE(d_model, num_experts=4, top_k=2, rngs=others["rngs"], **next(options))

    model = nnx.eval_shape(lambda: moe.Transformer(256, 8, 3, 2, moe=layer, rngs=nnx.Rngs(0)))
    verification.verify_kernels(model)
    assert checked == [EXPERTS, "ragged_dot tiled 8x16", "ragged_dot tiled 16x8"]
    assert kernels_of(model, "cpu", seq_len=4, is_packed=False) == ("native", "native+separate", "native+tiled", None)


def test_a_norm_anywhere_in_a_model_is_checked_in_its_own_type():
    model = make_model()
    model.extra = moe.RMSNorm(24, dtype="bfloat16", implementation="triton_interpret", rngs=nnx.Rngs(0))
    norm, _ = (use.check for use in verification.uses(model))
    assert (norm.name, norm.dtype) == ("norm triton_interpret, rows of 24", "bfloat16")


def test_a_pass_holds_for_one_card_one_shape_and_one_software(checked, monkeypatch, tmp_path):
    def checks_anew(model):
        checked.clear()
        verification.verify_kernels(model)
        return bool(checked)

    model = make_model()
    assert [checks_anew(model), checks_anew(model), checks_anew(make_model(d_hidden=16))] == [True, False, True]
    monkeypatch.setattr(cards, "device_kind", lambda: "another card")
    assert checks_anew(model)
    monkeypatch.setattr(passes, "_software", lambda: "another JAX")
    assert checks_anew(model)
    monkeypatch.setenv("MOE_TILES", str(tmp_path / "tiles.json"))
    save_tuning(Tuning(tiles={"up": Tiles(64, 64, 32, 4, 3)}))
    assert [checks_anew(model), checks_anew(model)] == [True, False]


def test_a_failure_takes_a_pass_back(plant):
    check = doctor.experts_check("native", "float32", 8, 8)
    assert passes.run_and_remember(check).passed == passes.has_passed(check) is True
    spoil_the_experts(plant)
    assert passes.run_and_remember(check).passed == passes.has_passed(check) is False


@pytest.mark.slow
def test_a_default_that_fails_gives_way_even_in_programs_that_were_compiled_with_it(plant, capsys):
    model = make_model()
    options = {"max_new_tokens": 8, "temperature": 0}
    want = moe.generate(make_model(implementation="tiled"), [[1]], **options)
    spoil_the_experts(plant)
    tokens = np.ones((1, 4), int)
    wrong = model(tokens)[0]
    assert moe.generate(model, [[1]], **options) == want
    assert not np.allclose(model(tokens)[0], wrong, atol=0.1)
    warning = "The default experts back end, native, gives wrong results here, so it gives way to the next"
    assert capsys.readouterr().err.count(warning) == 1
    with pytest.raises(RunError, match=r"that you named, native, gives wrong results here.\nFAILED  experts native"):
        moe.generate(make_model(implementation="native"), [[1]])


@pytest.mark.exhaustive
def test_a_run_goes_on_without_its_default_kernels_and_transport(plant, tmp_path, capsys):
    keys = "mesh.expert=2", "train.steps=2"
    safe = "model.moe.implementation=tiled", "model.attention=strips", "model.moe.transport=padded"
    train(small_config(tmp_path / "safe", *keys, *safe, "train.check_kernels=false"))
    assert "Checking" not in capsys.readouterr().err

    spoil_the_experts(plant)
    plant(native_attention, "backward", lambda _: 1 / 0)
    plant(all_to_all, "_emulate", lambda out: out.at[3].set(0))
    with pytest.raises(RunError, match=r"(?s)exchange back end that you named, ragged.*transport=padded"):
        train(small_config(tmp_path / "named", *keys, "model.moe.transport=ragged"))
    assert not (tmp_path / "named" / "metrics.jsonl").exists()

    kernels = train(small_config(tmp_path / "run", *keys))["kernels"]
    assert [kernels[op] for op in ("experts", "attention", "transport")] == ["separate", "strips", "padded"]
    assert column(tmp_path / "run", "loss") == column(tmp_path / "safe", "loss")
    output = capsys.readouterr()
    assert output.err.count("gives way to the next") == 3
    assert "experts=separate" in output.out


def test_when_every_default_fails(monkeypatch):
    monkeypatch.setattr(passes, "run_check", lambda check: doctor.Result(check, False, "off"))
    with pytest.raises(RunError, match="Every back end of attention has failed"):
        verification.verify_kernels(make_model(), 16, [False])
    jax.clear_caches()


@pytest.mark.slow
@pytest.mark.parametrize("command", [["eval", str(TEXT)], ["generate", "--prompt=a"]], ids=lambda words: words[0])
def test_commands_refuse_a_named_kernel_that_is_wrong(command, plant, tmp_path, capsys):
    run = train_small(tmp_path / "run", "train.steps=2", "train.check_kernels=false")
    spoil_the_experts(plant)
    capsys.readouterr()
    assert cli.main([command[0], str(run.path), *command[1:], "model.moe.implementation=native"]) == 1
    output = capsys.readouterr()
    assert ("gives wrong results" in output.err, output.out) == (True, "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compute", "seconds", "detail"),
    [
        (signal.pause, 1, "It had not ended after 1 seconds, and may have deadlocked."),
        (os.abort, 300, "Its process ended with code -6."),
        (functools.partial(int, "x"), 300, "ValueError: invalid literal"),
    ],
)
def test_a_check_that_hangs_or_crashes_is_a_failure_like_any_other(compute, seconds, detail, monkeypatch):
    monkeypatch.setattr(isolation, "SECONDS", seconds)
    result = doctor.run_check(doctor.experts_check("mosaic", "bfloat16")._replace(compute=compute))
    assert (result.passed, result.fault, result.detail[: len(detail)]) == (False, "cannot run", detail)


@pytest.mark.slow
def test_a_check_in_a_process_of_its_own_sees_only_its_callers_card(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: [types.SimpleNamespace(platform="cpu", local_hardware_id=5)])
    assert (
        isolation.isolated(functools.partial(eval, "__import__('jax').config.read('jax_cuda_visible_devices')")) == "5"
    )


@has_mosaic
@pytest.mark.slow
def test_mosaic_passes_in_a_process_of_its_own():
    assert doctor.run_check(doctor.experts_check(MOSAIC, "bfloat16", use_bias=True)).passed


@pytest.mark.parametrize("widths", [(72, 136), (1536, 256), (4096, 14336)], ids=str)
def test_on_a_card_mosaics_check_gives_each_multiprocessor_several_tiles(widths, monkeypatch):
    monkeypatch.setattr(cards, "multiprocessors", lambda: 132)
    sizes = doctor.group_sizes(table.MOSAIC, *widths)
    narrow, wide = sorted(widths)
    assert np.ceil(sizes / 128).sum() * np.ceil(narrow / 256) >= 3 * 132
    assert len(sizes) * np.ceil(wide / 128) * np.ceil(narrow / 256) >= 3 * 132
    assert 0 in sizes
