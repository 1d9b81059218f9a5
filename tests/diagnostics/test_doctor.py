import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe import cli, doctor
from moe.config.models import abstract_model
from moe.diagnostics.tuning import sweep_tiles
from moe.doctor import verification
from moe.errors import RunError
from moe.ops import all_to_all, attention
from moe.ops.attention import strips
from moe.ops.dot import tiled, triton
from moe.ops.dot.reference import sample
from moe.ops.fused import native
from moe.ops.tiling import Tiles
from moe.training.resolving import resolve
from tests.helpers import ON_GPU, make_mesh
from tests.training.small import small_config, train

on_cpu = pytest.mark.skipif(ON_GPU, reason="plants its fault in the CPU path")


@pytest.mark.exhaustive
def test_a_healthy_machine_passes(capsys):
    assert cli.main(["doctor"]) == 0
    out = capsys.readouterr().out
    assert all(word in out for word in (f"jax {jax.__version__}", "ragged_dot tiled", "attention blockwise", "passed"))
    assert ON_GPU or all(f"{op} native" in out for op in ("ragged_dot", "experts", "attention"))


@on_cpu
@pytest.mark.slow
def test_a_wrong_gradient_stops_the_doctor_and_the_trainer(plant, capsys, tmp_path):
    plant(native, "backward", lambda grads: grads._replace(gates=grads.gates.at[2].set(9)))
    assert cli.main(["doctor", "mesh.data=1"]) == 1
    out = capsys.readouterr().out
    assert "FAILED  experts native 96x128 swiglu, float32: the gradient of gates is off" in out
    assert "set model.moe.implementation=tiled" in out
    with pytest.raises(RunError, match=r"gives wrong results here.\nFAILED"):
        train(small_config(tmp_path, "train.check_kernels=true", "model.moe.implementation=native"))
    assert not (tmp_path / "metrics.jsonl").exists()


@on_cpu
def test_the_fused_triton_kernels_pass_in_the_interpreter():
    assert doctor.run_check(doctor.experts_check("triton_interpret", "bfloat16", use_bias=True)).passed


@on_cpu
def test_a_fault_in_any_one_gradient_of_the_experts_is_found_and_named(plant):
    def damage(grads):
        return grads._replace(network=jax.tree.map(lambda grad: 1.01 * grad, grads.network), x=1.01 * grads.x)

    plant(native, "backward", damage)
    detail = doctor.run_check(doctor.experts_check("native", "float32", 8, 8, use_bias=True)).detail
    weights = [f"network.{name}.{part}" for name in ("inner[0]", "inner[1]", "down") for part in ("kernel", "bias")]
    assert re.findall(r"(\S+) is off by 1.0e-02", detail) == [*weights, "x"]
    assert "output" not in detail


def test_a_wrong_weight_gradient_of_ragged_dot(plant):
    plant(tiled, "outer", lambda out: out.at[2].set(0))
    result = str(doctor.run_check(doctor.ragged_dot_check("tiled", "float32")))
    assert "FAILED  ragged_dot tiled 200x328, float32: the gradient of rhs is off" in result
    assert "set model.moe.implementation=xla" in result


@pytest.mark.slow
@on_cpu
def test_a_collective_that_loses_a_row(plant):
    plant(all_to_all, "_emulate", lambda out: out.at[3].set(0))
    ragged, padded = (
        doctor.run_check(doctor.exchange_check(t, "bfloat16", make_mesh(data=2, expert=4)))
        for t in ("ragged", "padded")
    )
    assert (ragged.passed, padded.passed) == (False, True)
    assert "model.moe.transport=padded" in str(ragged)


@pytest.mark.parametrize(
    ("damage", "detail"),
    [
        (lambda grads: [grads[0], grads[1] * jnp.nan, grads[2]], "the gradient of key is off by nan"),
        (lambda _: 1 / 0, "Zero"),
    ],
)
def test_attention_that_gives_nan_or_crashes(plant, damage, detail):
    plant(strips, "_backward_one", damage)
    result = doctor.run_check(doctor.attention_check("strips", "float32"))
    assert (result.passed, result.detail.startswith(detail)) == (False, True)


def test_the_tile_sweep_never_picks_a_wrong_kernel(monkeypatch):
    right, healthy = Tiles(32, 32, 16, 4, 2), triton.outer
    monkeypatch.setattr(triton, "outer", lambda *a, **k: healthy(*a, **k) * (k["tiles"] == right))
    workloads = triton.workloads(sample("float32", np.array([41, 23]), 32, 48), interpret=not ON_GPU)
    results = [sweep_tiles(workload, "float32", [right]) for workload in workloads]
    assert [(result.key.partition("/")[2], result.rejected) for result in results] == [
        ("matmul/float32/32x48", 0),
        ("matmul_transposed/float32/48x32", 0),
        ("outer/float32/32x48", 1),
    ]
    assert results[2].tiles == right


@pytest.mark.parametrize("ignored", ["mask", "segment_ids", "sinks", "window"])
def test_attention_that_ignores_an_argument(ignored, monkeypatch):
    healthy = attention.causal_attention
    monkeypatch.setattr(attention, "causal_attention", lambda *a, **k: healthy(*a, **k | {ignored: None}))
    check = next(check for check in doctor.all_checks() if "(window, segments, padding, sinks)" in check.name)
    assert "is off by" in doctor.run_check(check).detail


def test_a_config_is_checked_with_its_own_attention_and_biases(tmp_path):
    keys = "model.attention_sinks=true", "model.moe.use_bias=true", "model.sliding_window=[4,null]"
    model = abstract_model(resolve(small_config(tmp_path, *keys, "model.num_layers=2")).model)
    windowed, plain, experts = (use.check for use in verification.uses(model, seq_len=15, packed=[True]))
    assert plain.name.endswith("(odd length, segments, sinks)")
    assert windowed.name.endswith("(odd length, window, segments, sinks)")
    assert experts.name.endswith("with biases")
