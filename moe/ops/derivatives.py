"""Hand-written gradients that leave every other transformation working, which `jax.custom_vjp` does not."""

import functools
from collections.abc import Callable

import jax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jaxtyping import Array, PyTree

from moe.ops import primitive
from moe.ops.counting import counted_as
from moe.ops.primitive import Target
from moe.ops.remat import checkpoint_names


def moving_leaves(tangents: PyTree) -> tuple[list[bool], list[Array]]:
    """Returns which leaves are differentiated, and their tangents."""
    leaves = jax.tree.leaves(tangents)
    moving = [not isinstance(leaf, SymbolicZero) for leaf in leaves]
    return moving, primitive.select(leaves, moving)


def with_transpose(
    name: str,
    apply: Callable[[PyTree, Array], Array],
    transpose: Callable[[PyTree, Array], Array],
    indices: PyTree,
    x: Array,
) -> Array:
    """Returns `apply(indices, x)`, which is linear in `x`, with the gradient `transpose(indices, out_grad)`."""
    call = jax.custom_jvp(apply)

    @call.defjvp
    def _(primals: tuple[PyTree, Array], tangents: tuple[PyTree, Array]) -> tuple[Array, Array]:
        out = call(*primals)
        return out, primitive.linear(name, call, transpose, primals[0], tangents[1], like=out)

    return call(indices, x)


def with_gradient(
    name: str, f: Callable[[PyTree], PyTree], backward: Callable[[PyTree, PyTree], PyTree], inputs: PyTree
) -> PyTree:
    """Returns `f(inputs)`, with the gradient `backward(inputs, out_grad)`. That is a tree like `inputs`."""
    call = jax.custom_jvp(f)

    @functools.partial(call.defjvp, symbolic_zeros=True)
    def _(primals: tuple[PyTree], tangents: tuple[PyTree]) -> tuple[PyTree, PyTree]:
        moving, parts = moving_leaves(tangents)
        out = call(*primals)

        def push(inputs: PyTree, parts: list[Array]) -> PyTree:
            return primitive.push_forward(f, inputs, moving, parts)

        def pull(inputs: PyTree, out_grad: PyTree) -> list[Array]:
            return primitive.select(jax.tree.leaves(backward(inputs, out_grad)), moving)

        return out, primitive.linear(name, push, pull, primals[0], parts, like=out)

    return call(inputs)


@counted_as(lambda name, plain, forward, backward, shapes, inputs, **_: plain(inputs))
def with_kernels(
    name: str,
    plain: Callable[[PyTree], PyTree],
    forward: Callable[[Target, PyTree, bool], tuple[PyTree, PyTree]],
    backward: Callable[[Target, PyTree, PyTree, PyTree, PyTree], PyTree],
    shapes: Callable[[PyTree], tuple[PyTree, PyTree]],
    inputs: PyTree,
    *,
    names_saved: bool = False,
) -> PyTree:
    """Computes `plain(inputs)` and its gradient by two kernels. All other derivatives are those of `plain`.

    Args:
      forward: `(target, inputs, saves)` to the result and, if `saves`, what the backward pass needs besides.
      backward: `(target, inputs, saved, out_grad, wanted)` to a tree like `inputs`, with the `wanted` gradients.
      shapes: From `inputs`, arrays of the types of the result and of what is saved.
      names_saved: Selective remat keeps what is saved.
    """

    @functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
    def call(saves: bool, inputs: PyTree) -> tuple[PyTree, PyTree]:
        def run(target: Target, inputs: PyTree) -> tuple[PyTree, PyTree]:
            out, saved = forward(target, inputs, saves)
            return out, saved if saves else None

        def reference(inputs: PyTree) -> tuple[PyTree, PyTree]:
            # Derivatives of the backward kernel come from `plain` too, so none passes through what is saved.
            return plain(inputs), shapes(inputs)[1] if saves else None

        out, saved = shapes(inputs)
        return primitive.kernel(f"{name}_forward", run, reference, inputs, like=(out, saved if saves else None))

    @functools.partial(call.defjvp, symbolic_zeros=True)
    def _(saves: bool, primals: tuple[PyTree], tangents: tuple[PyTree]) -> tuple[PyTree, PyTree]:
        moving, parts = moving_leaves(tangents)
        structure = jax.tree.structure(primals[0])
        out, saved = call(True, *primals)
        if names_saved:
            saved = checkpoint_names(saved)

        def run(target: Target, inputs: PyTree, saved: PyTree, out_grad: PyTree) -> list[Array]:
            grads = backward(target, inputs, saved, out_grad, jax.tree.unflatten(structure, moving))
            return primitive.select(jax.tree.leaves(grads), moving)

        def reference(inputs: PyTree, _: PyTree, out_grad: PyTree) -> list[Array]:
            return jax.vjp(*primitive.restricted(plain, inputs, moving))[1](out_grad)[0]

        def push(residuals: tuple[PyTree, PyTree], parts: list[Array]) -> PyTree:
            return primitive.push_forward(plain, residuals[0], moving, parts)

        def pull(residuals: tuple[PyTree, PyTree], out_grad: PyTree) -> list[Array]:
            like = primitive.select(jax.tree.leaves(residuals[0]), moving)
            return primitive.kernel(f"{name}_backward", run, reference, *residuals, out_grad, like=like)

        out_tangent = primitive.linear(name, push, pull, (primals[0], saved), parts, like=out)
        saved = saved if saves else None
        return (out, saved), (out_tangent, zero_from_primal(saved, symbolic_zeros=True))

    return call(False, inputs)[0]
