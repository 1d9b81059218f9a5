"""The C++ kernels: their build, their memory, their threads, and a machine without them."""

import concurrent.futures
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe.ops import ragged_dot
from moe.ops.native import build, shortcuts
from tests.helpers import ON_GPU, exhaustive_if
from tests.model.test_transformer import make_model
from tests.ops import trials

pytestmark = pytest.mark.skipif(ON_GPU, reason="the native kernels are for CPU")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="preloads a library, or reads /proc")


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr[-3000:]
    return done


@pytest.mark.parametrize("seed", range(4))
def test_any_shape(seed):
    trials.any_shapes(seed)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_plain_form_of_each_shortcut_passes_the_same_trial(dtype, monkeypatch):
    monkeypatch.setattr(shortcuts, "suits", lambda *_: False)
    rng = np.random.default_rng(0)
    trials.cached_trial(rng, dtype, 3, 7, 12, 2, 3, 6)
    trials.cross_entropy_trial(rng, 9, 5, 11)
    trials.selection_trial(rng, 9, 5, 2)


def test_a_model_takes_every_shortcut_unless_it_is_exported():
    model, tokens = make_model(1), np.zeros((1, 4), np.int32)
    step = jax.jit(jax.grad(lambda model: model.token_losses(tokens, tokens)[0].sum()))
    kernels = set(re.findall(r'kernel = "(\w+?)(?:_forward|_backward)?"', step.lower(model).as_text()))
    assert kernels == {"attention", "cross_entropy", "experts", "norm", "sort", "top_k"}
    exported = jax.export.export(jax.jit(lambda: model.token_losses(tokens, tokens)[0]))()
    np.testing.assert_allclose(exported.call(), model.token_losses(tokens, tokens)[0], rtol=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_half_precision_number_is_read_exactly(dtype):
    numbers = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype))[:, None]
    got = ragged_dot(numbers, np.ones((1, 1, 1), numbers.dtype), [2**16], "native")
    want = numbers.astype(np.float32)
    want[np.abs(want) < np.finfo(np.float32).tiny] = 0  # As everywhere in XLA on CPU.
    np.testing.assert_array_equal(np.asarray(got, np.float32), want)


@on_linux
@pytest.mark.slow
def test_results_do_not_depend_on_the_number_of_threads():
    outputs = [python("-m", "tests.ops.trials", 0, NPROC=n, PJRT_NPROC=n).stdout.split() for n in "127"]
    assert [threads for threads, _ in outputs] == ["1", "2", "7"]
    assert len({digest for _, digest in outputs}) == 1


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize(
    ("cpu", "first_seed"), [(build.THIS_CPU, 10), exhaustive_if(True, "", 30)], ids=["this CPU", "4 lanes"]
)
def test_random_shapes_and_wild_indices_under_address_sanitizer(cpu, first_seed):
    names = ("libasan.so", "libstdc++.so")
    libraries = [subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip() for name in names]
    done = python(
        *("-m", "tests.ops.trials", first_seed, first_seed + int(os.environ.get("SHAPES", 8))),
        CXX="g++",
        MOE_CXXFLAGS=f"{cpu} -O1 -fsanitize=address",
        LD_PRELOAD=" ".join(libraries),
        ASAN_OPTIONS="detect_leaks=0",
    )
    assert "AddressSanitizer" not in done.stderr


def test_building_ahead_is_silent_about_a_missing_compiler(monkeypatch, tmp_path):
    failures = []
    monkeypatch.setattr("threading.excepthook", failures.append)
    monkeypatch.setenv("CXX", str(tmp_path / "none"))
    build.start_building().join()
    assert not failures


@pytest.fixture
def small_source(tmp_path, monkeypatch):
    """A library that builds in no time, by a compiler that counts its builds."""
    (source := tmp_path / "source with spaces").mkdir()
    (source / "handlers.cc").write_text("int answer = 42;")
    (compiler := tmp_path / "compiler").write_text(
        f'#!/bin/sh\ncase "$*" in *-shared*) echo >> {tmp_path}/builds; sleep 0.2;; esac\nexec c++ "$@"'
    )
    compiler.chmod(0o755)
    monkeypatch.setattr(build, "SOURCES", source)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return source / "handlers.cc"


def test_builds_that_start_at_once_compile_once(small_source, tmp_path):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        libraries = set(pool.map(lambda _: build.build(), range(4)))
    assert len(libraries) == (tmp_path / "builds").read_text().count("\n") == 1


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 CPUs")
def test_other_cpus_sources_and_jaxlibs_get_their_own_library(small_source, monkeypatch):
    libraries = [build.build()]
    # The same flags, which mean something else on another CPU.
    monkeypatch.setenv("CXX", f"{os.environ['CXX']} -mno-avx")
    libraries.append(build.build())
    small_source.write_text("int answer = 43;")
    libraries.append(build.build())
    monkeypatch.setattr(build.jaxlib, "__version__", "9.9")
    libraries.append(build.build())
    assert len({library.parent for library in libraries}) == 4


def test_a_library_that_was_cut_short_is_built_again(small_source):
    library = build.build()
    whole = library.read_bytes()
    library.write_bytes(whole[:1000])
    assert build.build().read_bytes() == whole


def test_a_failed_build_names_its_cause(small_source, tmp_path, monkeypatch):
    small_source.write_text("#error too old")
    with pytest.raises(build.BuildError, match=r"failed .*too old.*CXX"):
        build.build()
    monkeypatch.setenv("XDG_CACHE_HOME", str(small_source))
    with pytest.raises(build.BuildError, match=r"cannot be used.*XDG_CACHE_HOME"):
        build.build()


@pytest.mark.slow
def test_without_a_compiler_the_default_is_tiled_and_says_so_once():
    program = """
import jax, moe, numpy as np
from flax import nnx
from moe.ops.attention import causal_attention
layer, x = moe.MoE(4, 4, 2, 1, rngs=nnx.Rngs(0)), np.ones((1, 3, 4), "f")
assert "ragged_moe_native" not in jax.jit(layer).lower(x).as_text()
print(moe.ops.ragged_dot([[2.0]], [[[3.0]]], [1]), causal_attention(x[None], x[None], x[None]).sum())
try:
    moe.ops.ragged_dot([[2.0]], [[[3.0]]], [1], "native")
except moe.UsageError as error:
    print(error)
"""
    done = python("-c", program, CXX="no-such-compiler")
    results, refusal = done.stdout.splitlines()
    assert results == "[[6.]] 12.0"
    assert refusal.startswith("implementation='native' is not available: there is no C++ compiler")
    assert done.stderr.count("Install g++") == done.stderr.count("Going without the native kernels") == 1


def test_float64_goes_to_the_plain_kernels():
    with jax.enable_x64():
        operands = np.array([[1 + 1e-12]]), np.ones((1, 1, 1)), [1]
        assert ragged_dot(*operands) == 1 + 1e-12
        with pytest.raises(ValueError, match="'native' needs float32, bfloat16 or float16"):
            ragged_dot(*operands, "native")
