"""Meshes, and marks for what a machine can run."""

import contextlib
import math

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from moe.diagnostics.deviceless import gpu_devices

ON_GPU = jax.default_backend() == "gpu"
ON_HOPPER = ON_GPU and jax.devices()[0].compute_capability.startswith("9")
NATIVE = () if ON_GPU else ("native",)  # For lists of back ends.
TRITON = "triton" if ON_GPU else "triton_interpret"
MOSAIC = "mosaic" if ON_HOPPER else "mosaic_interpret"

has_mosaic = pytest.mark.skipif(not ON_HOPPER and jax.__version_info__ < (0, 11, 2), reason="no Mosaic interpreter")
needs_gpu_compiler = pytest.mark.gpu_compiler


def slow_if(condition, *values):
    """A case of a parametrised test."""
    return pytest.param(*values, marks=[pytest.mark.slow] if condition else [])


def exhaustive_if(condition, *values):
    return pytest.param(*values, marks=[pytest.mark.exhaustive] if condition else [])


def on_mosaic(*values):
    """A case of a parametrised test, which is slow in the interpreter."""
    return pytest.param(MOSAIC, *values, marks=[has_mosaic] if ON_HOPPER else [has_mosaic, pytest.mark.slow])


def make_mesh(explicit=False, **axes):
    """On real GPUs if there are enough, otherwise on virtual CPU devices."""
    count = math.prod(axes.values())
    devices = jax.devices() if jax.device_count() >= count else jax.devices("cpu")
    kind = AxisType.Explicit if explicit else AxisType.Auto
    return Mesh(np.reshape(devices[:count], list(axes.values())), tuple(axes), axis_types=(kind,) * len(axes))


@contextlib.contextmanager
def compiling_for(chip, **axes):
    """Yields a function that describes an array on a mesh of GPUs that are not there."""
    axes = axes or {"data": 1}
    mesh = Mesh(np.reshape(gpu_devices(chip, math.prod(axes.values())), list(axes.values())), tuple(axes))

    def array(shape, dtype, spec=()):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec(*spec)))

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        yield array
