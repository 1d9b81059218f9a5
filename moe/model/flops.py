"""The FLOPs of training on one token, for a part that does not state them."""

import math
from collections.abc import Iterator

import jax
from flax import nnx
from jax.extend.core import Jaxpr, JaxprEqn

_COUNTED_BY_WEIGHT = {"route", "experts"}  # Scopes of the MoE layer.


def size(module: object, kind: nnx.filterlib.Filter = nnx.Param) -> int:
    return sum(x.size for x in jax.tree.leaves(nnx.state(module, kind))) if isinstance(module, nnx.Module) else 0


def _inner(equation: JaxprEqn) -> Iterator[Jaxpr]:
    for value in equation.params.values():
        for each in value if isinstance(value, tuple) else [value]:
            if hasattr(each, "eqns"):
                yield each


def _multiply_adds(equation: JaxprEqn) -> int:
    name, params = equation.primitive.name, equation.params
    if _COUNTED_BY_WEIGHT & set(str(equation.source_info.name_stack).split("/")):
        return 0
    if name not in ("dot_general", "conv_general_dilated"):
        inner = (sum(map(_multiply_adds, jaxpr.eqns)) for jaxpr in _inner(equation))
        return max(inner, default=0) * (params["length"] if name == "scan" else 1)
    _, rhs, out = (variable.aval.shape for variable in (*equation.invars, *equation.outvars))  # type: ignore[attr-defined]
    if name == "dot_general":
        return math.prod(out) * math.prod(rhs[axis] for axis in params["dimension_numbers"][0][1])
    return math.prod(out) * math.prod(rhs) // rhs[params["dimension_numbers"].rhs_spec[0]]


def traced(module: nnx.Module, *inputs: jax.ShapeDtypeStruct) -> int:
    """6 for each multiply-add of the matrix products and convolutions in a call, but for routers and experts."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), module)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jaxpr = jax.make_jaxpr(lambda module, *inputs: nnx.clone(module)(*inputs))(shapes, *inputs)
    return 6 * sum(map(_multiply_adds, jaxpr.eqns)) // math.prod(inputs[0].shape[:2])


def stated(part: object, seq_len: int) -> int | None:
    own = getattr(part, "flops_per_token", None)
    return None if own is None else int(own(seq_len) if callable(own) else own)


def of_mixer(mixer: nnx.Module, seq_len: int, d_model: int) -> int:
    if (own := stated(mixer, seq_len)) is not None:
        return own
    per_token = (jax.ShapeDtypeStruct((1, seq_len), dtype) for dtype in ("bool", "int32"))
    return max(6 * size(mixer), traced(mixer, jax.ShapeDtypeStruct((1, seq_len, d_model), "float32"), *per_token))
