"""The one table of back ends: for each op, who can compute it, and in which order they are the default."""

import dataclasses
import functools
import importlib
from types import ModuleType

import jax

from moe.ops import cards, native
from moe.ops.back_ends import BackEnd, Op, Problem

_HALF_PRECISION = ("bfloat16", "float16")
_LONGEST_IN_STRIPS = 1024  # Strips are unrolled, so beyond this they grow taller than the cache.

# Code is imported when it is chosen: Pallas takes a second, and this JAX may lack it.


def _native() -> dict[str, ModuleType]:
    from moe.ops.attention import native as attention
    from moe.ops.dot import native as dot
    from moe.ops.fused import native as fused

    return {"ragged_dot": dot, "experts": fused, "attention": attention}


def _triton() -> dict[str, ModuleType]:
    from moe.ops.attention import triton as attention
    from moe.ops.dot import triton as dot
    from moe.ops.fused import triton as fused
    from moe.ops.norm import triton as norm

    return {"ragged_dot": dot, "experts": fused, "attention": attention, "norm": norm}


def _mosaic() -> dict[str, ModuleType]:
    from moe.ops.dot import mosaic as dot
    from moe.ops.fused import mosaic as fused

    return {"ragged_dot": dot, "experts": fused}


def _loops() -> dict[str, ModuleType]:
    from moe.ops.attention import blockwise
    from moe.ops.dot import tiled

    return {"ragged_dot": tiled, "attention": blockwise}


def _xla() -> dict[str, ModuleType]:
    from moe.ops.attention import strips
    from moe.ops.dot import xla

    return {"ragged_dot": xla, "attention": strips}


def _lacks(module: str, name: str) -> str | None:
    try:
        importlib.import_module(f"jax.experimental.pallas.{module}")
    except ImportError:
        return f"JAX {jax.__version__} has no {name}"
    return None


def _always(_: Problem) -> bool:
    return True


def _cudnn_takes(problem: Problem) -> bool:
    head_fits = problem.head_dim % 8 == 0 and problem.head_dim <= 128
    return problem.dtype in _HALF_PRECISION and head_fits and problem.is_plain


_NATIVE = BackEnd(
    name="native",
    code=_native,
    platform="cpu",
    takes=lambda problem: problem.dtype in native.DTYPES,
    needs="float32, bfloat16 or float16",
    is_default=lambda problem: not problem.is_exported,
    why_missing=lambda: native.why_missing(),
    instead="tiled",
)
TRITON = BackEnd(
    name="triton",
    code=_triton,
    platform="cuda",
    is_default=_always,
    why_missing=functools.partial(_lacks, "triton", "Pallas Triton"),
    instead="tiled",
)
# The same ragged dot. Experts that name it forgo the fused kernels.
TRITON_SEPARATE = dataclasses.replace(TRITON, name="triton_separate", is_default=lambda _: False)
_TRITON_FUSED = dataclasses.replace(TRITON, instead=TRITON_SEPARATE.name)
_TRITON_FLASH = dataclasses.replace(
    TRITON,
    takes=lambda problem: problem.head_dim <= 128,
    needs="heads of up to 128",
    # It also stands in for cuDNN on cards that are only compiled for.
    is_default=lambda problem: not problem.is_plain or (_cudnn_takes(problem) and not problem.is_exported),
    instead="blockwise",
)
_TRITON_NORM = dataclasses.replace(
    TRITON,
    takes=lambda problem: problem.dtype in (*_HALF_PRECISION, "float32") and problem.widths[0] <= 8192,
    needs="float32, bfloat16 or float16, and rows of up to 8192",
    instead="plain",
)
# Flax's norm, left to XLA. On CPU it has a native shortcut.
PLAIN_NORM = BackEnd(name="plain", is_default=_always, instead="triton")
MOSAIC = BackEnd(
    name="mosaic",
    code=_mosaic,
    platform="cuda",
    capabilities=(9, 10),
    takes=lambda problem: problem.dtype in _HALF_PRECISION,
    needs="bfloat16 or float16",
    is_default=lambda problem: cards.compute_capability() is not None and not problem.is_exported,
    why_missing=functools.partial(_lacks, "mosaic_gpu", "Mosaic GPU"),
    is_persistent=True,
    instead="triton",
)
_MOSAIC_INTERPRETED = dataclasses.replace(
    MOSAIC.interpreted(),
    why_missing=lambda: MOSAIC.why_missing() if jax.__version_info__ >= (0, 11, 2) else "it needs JAX 0.11.2 or later",
)
CUDNN = BackEnd(
    name="cudnn",
    platform="cuda",
    takes=_cudnn_takes,
    needs="bfloat16 or float16, no mask, segments or sinks, and a head size that is a multiple of 8 up to 128",
    # JAX asks a live GPU for its versions while tracing cuDNN, so that cannot be chosen without one.
    is_default=lambda _: cards.live_compute_capability() is not None,
    instead="blockwise",
)
# Not fused: a step at a time, on any back end of ragged dot.
SEPARATE = BackEnd(name="separate", is_default=_always, instead="tiled")

RAGGED_DOT = Op(
    "ragged_dot",
    "implementation",
    (
        _NATIVE,
        TRITON,
        TRITON_SEPARATE,
        MOSAIC,
        BackEnd(name="xla", code=_xla, is_default=lambda problem: problem.platform == "tpu", instead="tiled"),
        BackEnd(name="tiled", code=_loops, is_default=_always, instead="xla"),
        TRITON.interpreted(),
        _MOSAIC_INTERPRETED,
    ),
)
FUSED = Op(
    "experts",
    "implementation",
    (_NATIVE, _TRITON_FUSED, MOSAIC, SEPARATE, _TRITON_FUSED.interpreted(), _MOSAIC_INTERPRETED),
)
ATTENTION = Op(
    "attention",
    "attention",
    (
        dataclasses.replace(_NATIVE, instead="blockwise"),
        CUDNN,
        _TRITON_FLASH,
        BackEnd(
            name="strips",
            code=_xla,
            is_default=lambda problem: problem.platform != "cuda" and problem.seq <= _LONGEST_IN_STRIPS,
            instead="blockwise",
        ),
        BackEnd(name="blockwise", code=_loops, is_default=_always, instead="strips"),
        _TRITON_FLASH.interpreted(),
    ),
)
NORMS = Op("norm", "norms", (_TRITON_NORM, PLAIN_NORM, _TRITON_NORM.interpreted()))
# The ways in which rows travel between devices. All give the same results.
TRANSPORTS = Op(
    "exchange",
    "transport",
    (
        BackEnd(name="ragged", is_default=_always, instead="padded"),
        BackEnd(name="padded", is_default=_always, instead="ragged"),
        BackEnd(name="rounds", instead="padded"),
    ),
)


def transport_in_use(name: str | None) -> str:
    return name or TRANSPORTS.choose(None, Problem(cards.expected_platform(), "float32")).name
