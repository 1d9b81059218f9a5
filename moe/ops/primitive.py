"""A JAX primitive that carries its own rules, for kernels and hand-written gradients.

It does two things that `jax.custom_vjp` and `lax.platform_dependent` cannot. Its code is chosen when the program is
lowered, where the platform is certain, so that no other platform's kernels are even traced. And it has a custom
transpose without giving up forward mode.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir, xla
from jaxtyping import Array, PyTree

Flat = Callable[..., Sequence[Array]]


class Target(NamedTuple):
    platform: str
    is_exported: bool = False


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Rules:
    name: str
    out_types: Sequence[jax.core.AbstractValue]
    run: Callable[[Target], Flat]
    reference: Flat  # The same function in a form that JAX can differentiate.
    # If it is linear in all but its first `constants` inputs: from those and the cotangents, the others' cotangents.
    transpose: Flat | None = None
    constants: int = 0

    def __repr__(self) -> str:
        return self.name


_call = core.Primitive("moe_kernel")
_call.multiple_results = True
_call.def_abstract_eval(lambda *_, rules: rules.out_types)
_call.def_impl(functools.partial(xla.apply_primitive, _call))


def _lower(platform: str, context: mlir.LoweringRuleContext, *values: ir.Value, rules: _Rules) -> Sequence[ir.Value]:
    target = Target(platform, context.module_context.lowering_parameters.for_export)
    return mlir.lower_fun(rules.run(target))(context, *values)


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], *, rules: _Rules) -> tuple[Sequence[Array], ...]:
    moving = [type(tangent) is not ad.Zero for tangent in tangents]
    out_tangents = push_forward(
        lambda arrays: list(rules.reference(*arrays)), primals, moving, select(tangents, moving)
    )
    return _call.bind(*primals, rules=rules), out_tangents


def _transpose(cotangents: Sequence[Array], *arrays: Array, rules: _Rules) -> list[Array | None]:
    assert rules.transpose is not None
    results = rules.transpose(*arrays[: rules.constants], *map(ad.instantiate_zeros, cotangents))
    pairs = zip(arrays, [None] * rules.constants + list(results), strict=True)
    return [result if ad.is_undefined_primal(array) else None for array, result in pairs]


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], *, rules: _Rules) -> tuple[Sequence[Array], list[int]]:
    size = next(array.shape[axis] for array, axis in zip(arrays, axes, strict=True) if axis is not None)
    out_axes = [0] * len(rules.out_types)

    def transpose(*operands: Array) -> list[Array]:
        assert rules.transpose is not None
        results = jax.vmap(rules.transpose, (*axes[: rules.constants], *out_axes))(*operands)
        pairs = zip(results, axes[rules.constants :], strict=True)
        return [result.sum(0) if axis is None else jnp.moveaxis(result, 0, axis) for result, axis in pairs]

    batched = dataclasses.replace(
        rules,
        out_types=[core.unmapped_aval(size, 0, out_type) for out_type in rules.out_types],
        run=lambda target: jax.vmap(rules.run(target), tuple(axes)),
        reference=jax.vmap(rules.reference, tuple(axes)),
        transpose=transpose if rules.transpose else None,
    )
    return _call.bind(*arrays, rules=batched), out_axes


mlir.register_lowering(_call, functools.partial(_lower, "other"))
for _platform in ("cpu", "cuda", "tpu"):
    mlir.register_lowering(_call, functools.partial(_lower, _platform), platform=_platform)
ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
batching.primitive_batchers[_call] = _batch


def select(leaves: Sequence[Array], chosen: Sequence[bool]) -> list[Array]:
    return [leaf for leaf, is_chosen in zip(leaves, chosen, strict=True) if is_chosen]


def restricted(
    f: Callable[[PyTree], PyTree], inputs: PyTree, moving: Sequence[bool]
) -> tuple[Callable[[list[Array]], PyTree], list[Array]]:
    """Returns `f` as a function of only the leaves of `inputs` that are `moving`, and those leaves."""
    leaves, structure = jax.tree.flatten(inputs)

    def of_moving(parts: list[Array]) -> PyTree:
        given = iter(parts)
        merged = [next(given) if moves else leaf for leaf, moves in zip(leaves, moving, strict=True)]
        return f(jax.tree.unflatten(structure, merged))

    return of_moving, select(leaves, moving)


def push_forward(
    f: Callable[[PyTree], PyTree], inputs: PyTree, moving: Sequence[bool], tangents: list[Array]
) -> PyTree:
    of_moving, parts = restricted(f, inputs, moving)
    return jax.jvp(of_moving, (parts,), (tangents,))[1]


def _flat(f: Callable[..., PyTree], *arguments: PyTree) -> Flat:
    """Returns `f` as a function of the leaves of trees like `arguments`."""
    structure = jax.tree.structure(arguments)
    return lambda *leaves: jax.tree.leaves(f(*jax.tree.unflatten(structure, leaves)))


def _bind(rules: _Rules, arguments: PyTree, like: PyTree) -> PyTree:
    results = _call.bind(*jax.tree.leaves(arguments), rules=rules)
    return jax.tree.unflatten(jax.tree.structure(like), results)


def _types(like: PyTree) -> list[jax.core.AbstractValue]:
    return [jax.typeof(x) for x in jax.tree.leaves(like)]


def kernel(
    name: str, run: Callable[..., PyTree], reference: Callable[..., PyTree], *arguments: PyTree, like: PyTree
) -> PyTree:
    """Returns `run(target, *arguments)`, in the types of `like`, with the derivatives of `reference(*arguments)`."""

    def for_target(target: Target) -> Flat:
        return _flat(functools.partial(run, target), *structures)

    structures = jax.tree.map(lambda _: 0, arguments)  # The rules outlive this trace, so they must hold no tracer.
    return _bind(_Rules(name, _types(like), for_target, _flat(reference, *arguments)), arguments, like)


def linear(
    name: str,
    apply: Callable[[PyTree, PyTree], PyTree],
    transpose: Callable[[PyTree, PyTree], PyTree],
    constants: PyTree,
    x: PyTree,
    *,
    like: PyTree,
) -> PyTree:
    """Returns `apply(constants, x)`, which is linear in `x`. Reverse mode uses `transpose(constants, cotangent)`."""
    flat = _flat(apply, constants, x)
    count = len(jax.tree.leaves(constants))
    rules = _Rules(name, _types(like), lambda _: flat, flat, _flat(transpose, constants, like), count)
    return _bind(rules, (constants, x), like)
