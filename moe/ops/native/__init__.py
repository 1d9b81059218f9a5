"""The C++ kernels for CPU: loading them, and calling one from JAX. `handlers.cc` is the other side of each call."""

import ctypes
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array

from moe.ops.native import build
from moe.ops.varying import match_varying, zeros_like

DTYPES = ("float32", "bfloat16", "float16")
_TARGET = "ragged_moe_native"


@functools.cache
def _library() -> ctypes.CDLL | str:
    """Returns the compiled library, or the reason that it could not be built or loaded."""
    try:
        library = ctypes.CDLL(str(build.build()))
    except build.BuildError as error:
        return str(error)
    except OSError as error:
        return f"the library does not load ({error}). Point XDG_CACHE_HOME elsewhere, or name another compiler in CXX"
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(library.moe_run), platform="cpu")
    library.moe_peak_scratch_bytes.restype = ctypes.c_int64
    return library


def why_missing() -> str | None:
    """Builds and loads the kernels on first use. Returns the cause and the remedy if that fails."""
    library = _library()
    return library if isinstance(library, str) else None


def peak_scratch_bytes() -> int:
    """Returns the most memory that the kernels' threads took for themselves at once, since the last call."""
    library = _library()
    return 0 if isinstance(library, str) else library.moe_peak_scratch_bytes()


def call(
    kernel: str,
    inputs: Sequence[Array],
    shapes: Sequence[tuple[int, ...]],
    options: Sequence[float] = (0,),
    dtype: str = "float32",
) -> Sequence[Array]:
    """Calls a kernel for results of `shapes` and `dtype`. It trusts all shapes, and no index or size in an array."""
    _library()
    assert all(x.dtype.name in (*DTYPES, "int32", "bool") for x in inputs), "It would misread any other type."
    inputs = match_varying(inputs)
    like = [zeros_like(inputs[0], shape, dtype) for shape in shapes]
    function = jax.ffi.ffi_call(_TARGET, like, vmap_method="sequential")
    return function(*inputs, kernel=kernel, options=np.array(options, np.float32))
