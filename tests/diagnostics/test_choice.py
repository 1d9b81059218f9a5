"""The default GPU back end follows what JAX has, what the card runs, and what `moe tune` found."""

import functools
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from moe import cli
from moe.diagnostics import tuning
from moe.errors import RunError, UsageError
from moe.ops import back_ends, cards, fused
from moe.ops.back_ends import Problem
from moe.ops.dot import mosaic
from moe.ops.dot.reference import sample
from moe.ops.table import ATTENTION, FUSED, RAGGED_DOT
from moe.ops.tuning import Tuning, read_tuning, save_tuning
from tests.helpers import ON_GPU, TRITON, compiling_for, has_mosaic, needs_gpu_compiler
from tests.ops.test_fused_compiled import compiled_layer
from tests.training.small import SMALL

LAYER = Problem("cuda", "bfloat16", widths=(256, 128), activation="swiglu")


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_TILES", str(tmp_path / "tiles.json"))
    return tmp_path / "tiles.json"


@pytest.fixture
def use_card(monkeypatch):
    return lambda name: monkeypatch.setattr(cards, "device_kind", lambda: f"NVIDIA {name}, absent")


def default(table, problem=LAYER):
    return table.choose(None, problem).name


def test_triton_is_the_default_until_mosaic_has_won_on_this_card_and_shape(use_card, monkeypatch):
    use_card("H100")
    assert default(FUSED) == "triton"
    save_tuning(Tuning(fastest={FUSED.tuning_key(LAYER): "mosaic"}))
    assert default(FUSED) == "mosaic"
    assert default(FUSED, Problem("cuda", "bfloat16", widths=(256, 256), activation="swiglu")) == "triton"
    assert default(RAGGED_DOT) == "triton"
    with monkeypatch.context() as patch:
        patch.setattr(back_ends, "_failed", {("experts", "mosaic")})
        assert default(FUSED) == "triton"
    use_card("H200")
    assert default(FUSED) == "triton"


def test_a_tuning_file_with_tiles_alone_opens(tuning_file):
    tiles = {"rows": 64, "columns": 64, "depth": 32, "warps": 4, "stages": 3}
    tuning_file.write_text(json.dumps({"format_version": 1, "tiles": {"a": tiles}}))
    save_tuning(Tuning(fastest={"b": "mosaic"}))
    assert read_tuning() == ({"a": tuple(tiles.values())}, {"b": "mosaic"})


@pytest.mark.parametrize("card", ["A100", "B200"])
def test_mosaic_is_refused_on_other_cards(card, use_card):
    use_card(card)
    with pytest.raises(UsageError, match=f"implementation='mosaic' does not run on NVIDIA {card}"):
        FUSED.choose("mosaic", LAYER)


@pytest.mark.skipif(ON_GPU, reason="a live card would have cuDNN")
@pytest.mark.parametrize(
    ("card", "dtype", "experts", "product"),
    [
        ("H100", "bfloat16", "mosaic", "mosaic"),
        ("H100", "float32", "separate", "tiled"),
        ("A100", "bfloat16", "separate", "tiled"),
    ],
)
def test_without_triton_each_op_takes_the_best_that_is_left(
    card, dtype, experts, product, use_card, monkeypatch, capsys
):
    use_card(card)
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    back_ends._say_once.cache_clear()
    problem = Problem("cuda", dtype, is_plain=False)
    chosen = [default(table, problem) for table in (FUSED, RAGGED_DOT, ATTENTION)]
    assert chosen == [experts, product, "blockwise"]
    assert fused.fuses(None, "cuda", dtype) == (experts != "separate")
    assert capsys.readouterr().err.count("has no Pallas Triton") == 1
    with pytest.raises(UsageError, match=r"'triton' is not available: JAX .* has no Pallas Triton"):
        RAGGED_DOT.choose("triton", problem)


@needs_gpu_compiler
@pytest.mark.exhaustive
def test_a_jax_without_triton_trains_and_compiles_a_step_for_hopper(tmp_path):
    program = f"""
import sys
sys.modules["jax.experimental.pallas.triton"] = None
from moe import cli
keys = [*{SMALL}, "model.dtype=bfloat16", "train.steps=1", "run_dir={tmp_path / "run"}"]
sys.exit(cli.main(["train", *keys]) or cli.main(["plan", *keys, "--chip=h100", "--devices=1"]))
"""
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert "Done: held-out loss" in done.stdout
    assert "Kernels: attention=blockwise, experts=mosaic (fused)" in done.stdout
    assert re.search("Custom calls: .*experts_hidden_grad", done.stdout)
    assert done.stderr.count("has no Pallas Triton") == 1


@needs_gpu_compiler
def test_the_winner_is_what_gets_compiled():
    with compiling_for("h100"):
        save_tuning(Tuning(fastest={FUSED.tuning_key(LAYER): "mosaic"}))
    text = compiled_layer("h100", "bfloat16", *LAYER.widths, "swiglu", tokens=64, wanted=2).as_text()
    assert ("mosaic_gpu" in text, "xla.gpu.triton" in text) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "products", "op"),
    [
        (
            [f"model.moe.implementation={TRITON}"],
            ["up", "down", "hidden_grad", "input_grad", "inner_grad", "down_grad"],
            "experts",
        ),
        (
            ["model.moe.experts=tensor_train", f"model.moe.experts_options.implementation={TRITON}"],
            ["matmul", "matmul_transposed", "outer"],
            "ragged_dot",
        ),
    ],
)
def test_tune_saves_what_it_timed(keys, products, op, capsys):
    assert ON_GPU or cli.main(["tune"]) == 2
    assert cli.main(["tune", *SMALL, *keys, "--candidates=0"]) == 0
    tiles, fastest = read_tuning()
    assert [key.split("/")[1] for key in tiles] == products
    assert [(key.split("/")[1], name) for key, name in fastest.items()] == [(op, "triton")]
    out = capsys.readouterr().out
    assert out.count("TFLOP/s") == len(products) + 1
    assert "mosaic needs bfloat16 or float16" in out


@has_mosaic
@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="plants its faults in the interpreted kernels")
def test_mosaic_wins_only_if_it_is_right_and_faster(plant, monkeypatch):
    problem = Problem("cuda", "bfloat16", widths=(16, 16))
    make_sample = functools.partial(sample, "bfloat16", np.array([9, 7]), 16, 16)
    compare = functools.partial(tuning.compare, RAGGED_DOT, problem, make_sample, flops=1, interpret=True)
    assert compare().tflops.keys() == {"triton", "mosaic"}

    seconds = {"triton": 2.0, "mosaic": 1.0}
    monkeypatch.setattr(tuning, "isolated", lambda call: call())
    monkeypatch.setattr(tuning, "seconds_per_call", lambda calls: {name: seconds[name] for name in calls})
    assert compare().fastest == "mosaic"
    plant(mosaic, "outer", lambda out: out.at[1].set(0))
    assert (compare().fastest, compare().faults) == ("triton", {"mosaic": "gives wrong results"})

    def hang(_):
        raise RunError("It had not ended.")

    monkeypatch.setattr(tuning, "isolated", hang)
    assert (compare().fastest, compare().faults) == ("triton", {"mosaic": "cannot run. It had not ended."})
