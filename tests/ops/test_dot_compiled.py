"""The kernels, compiled down to machine code for GPUs that are not there."""

import json

import jax
import pytest

from moe.errors import UsageError
from moe.ops.tiling import Tiles
from moe.ops.tuning import Tuning, choose_tiles, save_tuning, tuning_key
from tests.helpers import compiling_for, needs_gpu_compiler
from tests.ops.test_dot import with_gradients

NO_SPILLS = {
    "xla_gpu_fail_ptx_compilation_on_register_spilling": True,
    "xla_backend_optimization_level": 3,
    "xla_llvm_disable_expensive_passes": False,
}


def compile_products(chip, dtype, rows, k, n, implementation=None):
    with compiling_for(chip) as array:
        shapes = array((rows, k), dtype), array((64, k, n), dtype), array((rows, n), dtype), array((64,), "int32")
        return with_gradients.lower(*shapes, implementation).compile(NO_SPILLS)


@needs_gpu_compiler
@pytest.mark.parametrize("chip", ["a100", "h100", "b200"])
@pytest.mark.parametrize(("dtype", "k", "n"), [("bfloat16", 2048, 2048), ("float16", 1000, 520), ("float32", 512, 768)])
def test_triton_is_the_default_and_neither_spills_nor_copies(chip, dtype, k, n):
    compiled = compile_products(chip, dtype, 32768, k, n)
    for kernel in ("ragged_dot_matmul", "ragged_dot_matmul_transposed", "ragged_dot_outer"):
        assert kernel in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 1 << 20


@needs_gpu_compiler
def test_triton_compiles_for_sizes_below_a_tile():
    assert "ragged_dot_outer" in compile_products("h100", "bfloat16", 5, 3, 7).as_text()


@needs_gpu_compiler
def test_mosaic_compiles_for_hopper():
    assert compile_products("h100", "bfloat16", 4096, 1000, 520, "mosaic").as_text().count('"mosaic_gpu') >= 3


@pytest.fixture
def tuning_file(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_TILES", str(tmp_path / "tiles.json"))
    yield tmp_path / "tiles.json"
    jax.clear_caches()


@needs_gpu_compiler
@pytest.mark.parametrize(
    ("too_large", "message"),
    [(Tiles(128, 128, 256, 8, 8), "(?i)shared memory"), (Tiles(128, 256, 16, 4, 2), "spill")],
)
def test_kernels_pick_up_saved_tiles_and_the_compiler_rejects_bad_ones(tuning_file, too_large, message):
    with compiling_for("h100"):
        save_tuning(Tuning({tuning_key("matmul", "bfloat16", 4096, 256): too_large}))
        assert choose_tiles("outer", "bfloat16", 4096, 256) != too_large
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        compile_products("h100", "bfloat16", 1024, 4096, 256)


def test_tiles_tuned_for_one_matrix_are_not_used_for_two(tuning_file):
    wide = Tiles(128, 256, 64, 8, 3)
    save_tuning(Tuning({tuning_key("up", "bfloat16", 512, 512, "gelu"): wide}))
    assert [choose_tiles("up", "bfloat16", 512, 512, name) == wide for name in ("gelu", "geglu")] == [True, False]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"format_version": 2, "tiles": {}}',
        json.dumps({"format_version": 1, "tiles": {"a": Tiles(100, 64, 64, 4, 3)._asdict()}}),
    ],
)
def test_a_damaged_tuning_file_is_named(tuning_file, text):
    tuning_file.write_text(text)
    with pytest.raises(UsageError, match=r"tiles\.json"):
        choose_tiles("matmul", "bfloat16", 64, 64)
