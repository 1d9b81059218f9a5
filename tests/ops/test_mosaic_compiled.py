"""The Hopper kernels' machine code: the waits and fences that the interpreter's race detector misses, and spills."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import exhaustive_if, needs_gpu_compiler
from tests.ops.machine_code import Code

KERNELS = {"up", "down", "hidden_grad", "input_grad", "inner_grad", "down_grad"}
GATHERING = KERNELS - {"down", "input_grad"}
LAYERS = [
    (1536, 256, "swiglu", False),
    (2880, 2880, "clamped_swiglu", True),
    (2048, 1024, "gelu", True),
    (200, 328, "geglu", False),
    (512, 2048, "relu2", False),
]

GATHER, GATHER_WAIT = r"cp\.async\.cg", r"cp\.async\.wait_group"
MULTIPLY, MULTIPLY_WAIT = r"wgmma\.mma_async", r"wgmma\.wait_group"
ARRIVE, BARRIER_WAIT = r"mbarrier\.arrive\.release", r"mbarrier\.try_wait"
STAGE, STORE = r"stmatrix|st\.shared", r"cp\.async\.bulk\.tensor\S*\.global\.shared"
FENCE, END = r"fence\.proxy\.async", r"^ret;"

pytestmark = [needs_gpu_compiler, pytest.mark.xdist_group("mosaic_code")]


@pytest.fixture(scope="module", params=[exhaustive_if(layer != LAYERS[0], layer) for layer in LAYERS], ids=str)
def dump(request, tmp_path_factory):
    """From an ending, each kernel's name and text."""
    folder = tmp_path_factory.mktemp("mosaic")
    command = [sys.executable, "-m", "tests.ops.machine_code", *map(str, request.param)]
    settings = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "0", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    dumps = {f"MOSAIC_GPU_DUMP_{kind}": "1" for kind in ("PTX", "PTXAS", "SASS")} | {"MOSAIC_GPU_DUMP_TO": str(folder)}
    environment = os.environ | settings | dumps
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], env=environment)
    assert done.returncode == 0, done.stderr

    def texts(ending):
        found = [(re.sub(r"^experts_|_\d+$", "", path.stem), path.read_text()) for path in folder.glob(f"*.{ending}")]
        assert {name for name, _ in found} == KERNELS, done.stderr
        return found

    return texts


def counts(code, pattern):
    return sorted(int(re.search(r"(\d+);", code.lines[index])[1]) for index in code.find(pattern))


@pytest.mark.exhaustive
def test_gathered_rows_have_landed_and_are_fenced_before_consumers_hear_of_them(dump):
    # By name, since a bias's gradient comes from a second inner_grad, which has nothing to gather.
    assert {name for name, text in dump("ptx") if Code(text).find(GATHER)} == GATHERING
    for name, text in dump("ptx"):
        code = Code(text)
        if code.find(GATHER):
            assert code.always_between(GATHER, r"cp\.async\.commit_group", GATHER_WAIT), name
            assert code.always_between(GATHER, GATHER_WAIT, ARRIVE), name
            assert code.always_between(GATHER_WAIT, FENCE, ARRIVE), name
            # A step is announced as many steps late as may stay in flight, so that many are left for the end.
            (last,) = code.find(rf"{GATHER_WAIT} 0;")
            assert set(counts(code, GATHER_WAIT)) == {0, len(code.after({last}) & code.find(ARRIVE))}, name


def test_a_stage_is_used_after_it_is_full_and_freed_after_its_products_end(dump):
    for name, text in dump("ptx"):
        code = Code(text)
        assert code.always_between(r"setmaxnreg\.inc|" + MULTIPLY_WAIT, BARRIER_WAIT, MULTIPLY), name
        assert code.always_between(MULTIPLY, MULTIPLY_WAIT, ARRIVE), name
        # Only the groups of the present step may be in flight when the stage before it is freed.
        assert set(counts(code, MULTIPLY_WAIT)) == {0, len(code.find(r"wgmma\.commit_group"))}, name
        assert code.always_between(MULTIPLY, rf"{MULTIPLY_WAIT}\S* 0;", STAGE), name


def test_results_are_fenced_before_they_leave_and_have_left_before_their_buffer_is_reused(dump):
    for name, text in dump("ptx"):
        code = Code(text)
        assert code.always_between(STAGE, FENCE, STORE), name
        assert code.always_between(STORE, r"cp\.async\.bulk\.wait_group\.read 1;", STAGE), name
        assert code.always_between(STORE, r"cp\.async\.bulk\.wait_group 0;", END), name


def test_no_main_loop_spills(dump):
    for name, text in dump("sass_ctrl"):
        code = Code(text)
        multiplying = code.loop("HGMMA", avoiding=r"WARPGROUP\.DEPBAR\.LE gsb0, 0x0")
        (start,) = code.find(r"USETMAXREG\.DEALLOC")
        producing = [code.lines[index] for index in code.after({start})]
        assert any("SYNCS.PHASECHK" in line for line in multiplying), name  # It is the whole loop.
        assert any("UTMALDG" in line for line in producing), name
        assert not [line for line in multiplying + producing if re.search(r"\b(STL|LDL)\b", line)], name


def test_the_compiler_keeps_products_asynchronous_and_registers_as_they_are_shared_out(dump):
    for name, text in dump("ptxas"):
        assert "Used 168 registers" in text, name  # On average, over 40, 232 and 232.
        assert not re.search("Potential Performance Loss|ignored", text), name
