"""An op's sample operands with its reference, for `moe doctor`, `moe tune` and the benchmark.

Each op makes its `Sample` in its own `reference.py`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

AnyArray = np.ndarray | Array


def normal(dtype: str, *shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype), copy=False) for shape in shapes]


def astype(tree: PyTree, dtype: jax.typing.DTypeLike) -> PyTree:
    return jax.tree.map(lambda x: x.astype(dtype), tree)


def with_gradients(f: Callable[..., PyTree], grad: PyTree, *inputs: PyTree) -> list[PyTree]:
    """Returns `f(*inputs)`, and then the gradient of each input, given that the output's is `grad`."""
    out, pull_back = jax.vjp(f, *inputs)
    return [out, *pull_back(grad)]


class Sample(NamedTuple):
    """One call of an op, with operands in NumPy.

    Attributes:
      op: From `(implementation, constants, *inputs)` to the output.
      reference: From `operands` to the output and each input's gradient, on none of the op's kernels.
      constants: The operands that have no gradient, such as group sizes.
      grad: The output's gradient.
      inputs: The operands that have one, by name.
    """

    op: Callable[..., Array]
    reference: Callable[..., list[PyTree]]
    constants: PyTree
    grad: np.ndarray
    inputs: dict[str, PyTree]

    @property
    def operands(self) -> tuple[PyTree, ...]:
        return self.constants, self.grad, *self.inputs.values()

    def jit(self, implementation: str) -> Callable[..., list[PyTree]]:
        """Returns the counterpart of `reference` on a back end."""

        def run(constants: PyTree, grad: Array, *inputs: PyTree) -> list[PyTree]:
            return with_gradients(functools.partial(self.op, implementation, constants), grad, *inputs)

        return jax.jit(run)

    def expected(self) -> list[PyTree]:
        """Returns the reference's results, computed by NumPy in float64."""
        return self.reference(self.constants, *astype(self.operands[1:], np.float64))


def on_device(reference: Callable[..., PyTree], constants: PyTree, grad: Array, *inputs: PyTree) -> PyTree:
    """Runs a reference in float32 on the device, for sizes too large for NumPy. Results have the type of `grad`."""

    def run(constants: PyTree, *arrays: PyTree) -> PyTree:
        return astype(reference(constants, *astype(arrays, jnp.float32)), grad.dtype)

    return jax.jit(run)(constants, grad, *inputs)


class Workload(NamedTuple):
    """One Triton kernel, for `moe tune` to time. `k` and `n` are the widths that its tiles are saved under."""

    product: str
    k: int
    n: int
    flops: int
    run: Callable[..., PyTree]  # (*operands, tiles=)
    operands: tuple[PyTree, ...]
    expected: PyTree
    activation: str | None = None
