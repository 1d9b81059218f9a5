import jax
import jax.numpy as jnp
import pytest

from moe import cli
from moe.diagnostics import doctor, tune
from moe.errors import RunError
from moe.ops import all_to_all
from moe.ops.attention import strips
from moe.ops.dot import tiled, triton
from moe.ops.dot.tiles import Tiles
from moe.ops.fused import native
from moe.training.run import train
from tests.helpers import ON_GPU, make_mesh
from tests.training.small import small_config

on_cpu = pytest.mark.skipif(ON_GPU, reason="plants its fault in the CPU path")


@pytest.fixture
def plant(monkeypatch):
    """Passes a function's result through `damage`."""

    def patch(module, name, damage):
        healthy = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, **kwargs: damage(healthy(*args, **kwargs)))
        jax.clear_caches()

    yield patch
    jax.clear_caches()


def test_a_healthy_machine_passes(capsys):
    assert cli.main(["doctor"]) == 0
    out = capsys.readouterr().out
    assert all(word in out for word in (f"jax {jax.__version__}", "ragged_dot tiled", "attention blockwise", "passed"))
    assert ON_GPU or all(f"{op} native" in out for op in ("ragged_dot", "experts", "attention"))


@on_cpu
def test_a_wrong_gradient_stops_the_doctor_and_the_trainer(plant, capsys, tmp_path):
    plant(native, "backward", lambda grads: grads._replace(gates=grads.gates.at[2].set(9)))
    assert cli.main(["doctor", "mesh.data=1"]) == 1
    out = capsys.readouterr().out
    assert "FAILED  experts native 96x128 swiglu, float32: the gates' gradient is off" in out
    assert "set model.moe.implementation=tiled" in out
    with pytest.raises(RunError, match=r"training has not started.\nFAILED"):
        train(small_config(tmp_path, "train.check_kernels=true"))
    assert not (tmp_path / "metrics.jsonl").exists()


def test_a_wrong_weight_gradient_of_ragged_dot(plant):
    plant(tiled, "outer", lambda out: out.at[2].set(0))
    result = str(doctor.run_check(doctor.ragged_dot_check("tiled", "float32")))
    assert "FAILED  ragged_dot tiled 200x328, float32: the weight gradient is off" in result
    assert "set model.moe.implementation=xla" in result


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
        (lambda grads: [grads[0], grads[1] * jnp.nan, grads[2]], "the key gradient is off by nan"),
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
    results = list(tune.sweep(rows=64, groups=2, k=32, n=48, dtype="float32", candidates=[right], interpret=not ON_GPU))
    assert [(result.key.partition("/")[2], result.rejected) for result in results] == [
        ("matmul/float32/32x48", 0),
        ("matmul_transposed/float32/48x32", 0),
        ("outer/float32/32x48", 1),
    ]
    assert results[2].tiles == right
