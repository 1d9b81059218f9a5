"""Native kernels under small functions of plain JAX. They give what XLA does, so nobody chooses them by name."""

from collections.abc import Callable, Collection

import jax
from jaxtyping import PyTree

from moe.ops import cards, native, primitive
from moe.ops.derivatives import with_kernels
from moe.ops.primitive import Target
from moe.ops.varying import match_varying


def suits(inputs: PyTree, floats: Collection[str] = ("float32",)) -> bool:
    """Returns whether `inputs` lie on one CPU device, in types that kernels read. XLA cannot split a native call."""
    mesh = jax.sharding.get_abstract_mesh()
    is_local = all(size == 1 or axis in mesh.manual_axes for axis, size in mesh.shape.items())
    fit = all(x.size and x.dtype.name in (*floats, "int32") for x in jax.tree.leaves(inputs))
    return fit and is_local and not mesh.explicit_axes and cards.expected_platform() == "cpu"


def _is_native(target: Target) -> bool:
    return target.platform == "cpu" and not target.is_exported and native.why_missing() is None


def without_gradient(
    name: str,
    plain: Callable[[PyTree], PyTree],
    kernel: Callable[[PyTree], PyTree],
    inputs: PyTree,
    *,
    like: PyTree,
    floats: Collection[str] = ("float32",),
) -> PyTree:
    """Returns `plain(inputs)`, which has the types of `like`, by `kernel` where it can. That reads any of `floats`."""
    if not suits(inputs, floats):
        return plain(inputs)

    def run(target: Target, inputs: PyTree) -> PyTree:
        return (kernel if _is_native(target) else plain)(inputs)

    return primitive.kernel(name, run, plain, inputs, like=like)


def with_gradient(
    name: str,
    plain: Callable[[PyTree], PyTree],
    forward: Callable[[PyTree], tuple[PyTree, PyTree]],
    backward: Callable[[PyTree, PyTree, PyTree], PyTree],
    shapes: Callable[[PyTree], tuple[PyTree, PyTree]],
    inputs: PyTree,
) -> PyTree:
    """Returns `plain(inputs)`, natively where it can.

    `forward(inputs)` gives the result with what to save, and `backward(inputs, saved, out_grad)` the gradients.
    """
    if not suits(inputs):
        return plain(inputs)

    def there(target: Target, inputs: PyTree, _saves: bool) -> tuple[PyTree, PyTree]:
        return forward(inputs) if _is_native(target) else (plain(inputs), shapes(inputs)[1])

    def back(target: Target, inputs: PyTree, saved: PyTree, out_grad: PyTree, _wanted: PyTree) -> PyTree:
        return backward(inputs, saved, out_grad) if _is_native(target) else jax.vjp(plain, inputs)[1](out_grad)[0]

    return with_kernels(name, plain, there, back, shapes, match_varying(inputs))
