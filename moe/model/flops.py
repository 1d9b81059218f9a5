"""The FLOPs of a loss and its gradient, read off the traced forward pass.

Each multiply-add costs 2, and 2 more for each operand whose gradient the loss needs. So a trained weight costs 6 for
each token that it multiplies, a frozen one 4, and a teacher's 2. What reaches no result costs nothing.
"""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jaxtyping import Array, Float, PyTree

from moe import sharding
from moe.ops.counting import ASSIGNMENTS, LAYER, PRODUCT, Label, counting

_ARITHMETIC = {"add", "sub", "mul", "div"}
_OPAQUE = {"pallas_call", "ffi_call", "pure_callback"}
_TRAINED = 1  # The bit of `_Value.backward` that trained weights start with.


@dataclasses.dataclass(eq=False)
class ExpertCall:
    """One pass of `rows` assignments through the experts whose parameters have the ids `variables`."""

    variables: frozenset[int]
    rows: int
    flops_of_rows: float = 0  # Without the work on weights alone, which no row adds to.


class _Value(NamedTuple):
    """What the count knows about an array. Each bit of `forward` and `backward` stands for one charge.

    Attributes:
      variables: The ids of the parameters that it is made of, if no data has entered it.
      weights: How many of their numbers it holds, for one expert.
      forward: The charges that computing it takes.
      backward: Those that its gradient takes. It is zero if the array needs none.
      calls: The passes through experts whose assignments it counts.
    """

    is_data: bool = False
    variables: frozenset[int] = frozenset()
    weights: int = 0
    forward: int = 0
    backward: int = 0
    calls: frozenset[ExpertCall] = frozenset()


def _joined(values: Iterable[_Value]) -> _Value:
    is_data, variables, weights, forward, backward, calls = zip(_Value(), *values, strict=True)
    bits = functools.reduce(operator.or_, forward), functools.reduce(operator.or_, backward)
    if any(is_data):
        return _Value(True, frozenset(), 0, *bits, frozenset().union(*calls))
    return _Value(False, frozenset().union(*variables), sum(weights), *bits)


def _open(program: Jaxpr) -> Jaxpr:
    """Unwraps a program, which some equations hold closed over its constants."""
    return getattr(program, "jaxpr", program)


def _shape(variable: Var | Literal) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())


def _size(variable: Var | Literal) -> int:
    return math.prod(_shape(variable))


def _held_in(variable: Var, value: _Value) -> _Value:
    is_float = jnp.issubdtype(getattr(variable.aval, "dtype", bool), jnp.inexact)
    value = value._replace(weights=min(value.weights, _size(variable)))
    return value._replace(calls=frozenset()) if is_float else value._replace(backward=0)


def _multiply_adds(equation: JaxprEqn) -> int:
    """Returns the multiply-adds of a product or a convolution, and zero for any other operation."""
    name, numbers = equation.primitive.name, equation.params.get("dimension_numbers")
    if name not in ("dot_general", "ragged_dot_general", "conv_general_dilated"):
        return 0
    rhs, results = _shape(equation.invars[1]), _size(equation.outvars[0])
    if name == "conv_general_dilated":
        return results * math.prod(rhs) // rhs[equation.params["dimension_numbers"].rhs_spec[0]]
    numbers = numbers or equation.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    return results * math.prod(rhs[axis] for axis in numbers[0][1])


class _Scope(NamedTuple):
    rows: int  # The tokens, or within experts the assignments.
    repeats: int = 1
    call: ExpertCall | None = None


class _Walk:
    """Follows values through a program, and notes a charge for each product."""

    def __init__(self) -> None:
        self.charges: list[tuple[float, ExpertCall | None]] = [(0, None)]

    def of_jaxpr(self, jaxpr: Jaxpr, inputs: Sequence[_Value], scope: _Scope) -> list[_Value]:
        known = {own: _held_in(own, value) for own, value in zip(jaxpr.invars, inputs, strict=True)}

        def read(variables: Iterable[Var | Literal]) -> list[_Value]:
            return [_Value() if isinstance(own, Literal) else known.get(own, _Value()) for own in variables]

        for equation in jaxpr.eqns:
            results = self._of_equation(equation, read(equation.invars), scope)
            known |= {own: _held_in(own, value) for own, value in zip(equation.outvars, results, strict=True)}
        return read(jaxpr.outvars)

    def _of_equation(self, equation: JaxprEqn, inputs: list[_Value], scope: _Scope) -> list[_Value]:
        name, params, count = equation.primitive.name, equation.params, len(equation.outvars)
        label = Label.read(params["name"]) if name == "jit" else None
        if label and label.kind == PRODUCT:
            whole = _joined(inputs)
            return [self._charged(label.amount * _size(equation.outvars[0]), [whole, whole], scope)] * count
        if label and label.kind == ASSIGNMENTS:
            call = ExpertCall(frozenset().union(*(own.variables for own in inputs)), int(label.amount) * scope.repeats)
            scope = _Scope(int(label.amount), scope.repeats, call)
        if label and label.kind == LAYER:
            before = len(self.charges)
            results = self.of_jaxpr(_open(params["jaxpr"]), inputs, scope)
            calls = frozenset(call for _, call in self.charges[before:] if call is not None)
            return [own._replace(calls=calls) for own in results]
        if name == "scan":
            return [self._of_loop(params["jaxpr"], inputs, scope, params["length"])] * count
        if name == "while":  # Its length is not known, and it has no gradient.
            return [self._of_loop(params["body_jaxpr"], inputs[params["cond_nconsts"] :], scope, 1)] * count
        if name == "cond":
            return self._of_costliest(params["branches"], inputs, scope)
        inner = params.get("jaxpr", params.get("call_jaxpr"))
        if name not in _OPAQUE and inner is not None and len(_open(inner).invars) == len(inputs):
            return self.of_jaxpr(_open(inner), inputs, scope)
        return [self._of_operation(equation, inputs, scope)] * count

    def _of_operation(self, equation: JaxprEqn, inputs: list[_Value], scope: _Scope) -> _Value:
        name, whole = equation.primitive.name, _joined(inputs)
        if name == "stop_gradient":
            return whole._replace(backward=0)
        if multiply_adds := _multiply_adds(equation):
            return self._charged(multiply_adds, inputs, scope)
        if name not in _ARITHMETIC | _OPAQUE or not whole.is_data:
            return whole
        # A gain, a bias, or a weight of a kernel that cannot be seen into. Each is used once for each row.
        weights = [own for own in inputs if own.weights]
        uses = scope.rows * sum(own.weights for own in weights)
        operands = _joined(weights), _joined(own for own in inputs if not own.weights)
        uses = uses if name in _OPAQUE else min(uses, _size(equation.outvars[0]))
        return self._charged(uses, operands, scope) if uses else whole

    def _of_loop(self, body: Jaxpr, inputs: list[_Value], scope: _Scope, length: int) -> _Value:
        """Walks a loop's body twice. The first walk, which is not charged, shows what later rounds are handed."""
        body, scope = _open(body), scope._replace(repeats=scope.repeats * length)
        first = _joined(self.of_jaxpr(body, inputs, scope))
        carried = _Value(first.is_data, backward=_TRAINED * bool(first.backward))
        return _joined(self.of_jaxpr(body, [own if own.weights else _joined([own, carried]) for own in inputs], scope))

    def _of_costliest(self, branches: Sequence[Jaxpr], inputs: list[_Value], scope: _Scope) -> list[_Value]:
        def cost_and_results(branch: Jaxpr) -> tuple[float, list[_Value]]:
            before = len(self.charges)
            results = self.of_jaxpr(_open(branch), inputs[1:], scope)
            return sum(flops for flops, _ in self.charges[before:]), results

        _, results = max(map(cost_and_results, branches), key=operator.itemgetter(0))
        return [_joined([own, inputs[0]]) for own in results]

    def _charged(self, multiply_adds: float, operands: Sequence[_Value], scope: _Scope) -> _Value:
        whole, flops = _joined(operands), 2 * multiply_adds * scope.repeats
        call, bit = scope.call if whole.is_data else None, 1 << len(self.charges)
        self.charges += [(flops, call), (flops * sum(bool(own.backward) for own in operands), call)]
        return whole._replace(forward=whole.forward | bit, backward=whole.backward and whole.backward | bit << 1)


@contextlib.contextmanager
def _on_one_device() -> Iterator[None]:
    """Sets a mesh of one device. It has all axes, since a user's code may name them."""
    mesh = sharding.abstract_mesh(dict.fromkeys(sharding.MESH_AXES, 1))
    # JAX changes a mesh's size only by way of an empty one.
    with jax.sharding.use_abstract_mesh(sharding.abstract_mesh({})), jax.sharding.use_abstract_mesh(mesh):
        yield


class Count(NamedTuple):
    flops: float
    calls: frozenset[ExpertCall]  # Those whose assignments the results count.
    results: PyTree  # The shapes of what the function gives beside its loss.


def count(
    f: Callable[[nnx.Module, PyTree], tuple[Float[Array, "..."], PyTree]],
    model: nnx.Module,
    data: PyTree,
    *,
    tokens: int,
    trained: type[nnx.Param] = nnx.Param,
) -> Count:
    """Counts `f(model, data)`, and the gradient of its first result by the `trained` parameters. Shapes are enough."""
    graph, state = nnx.split(model)
    inputs = []
    for node in jax.tree.leaves(state, is_leaf=sharding.is_variable):
        for array in jax.tree.leaves(node):
            weights = math.prod(array.shape[sharding.has_expert_axis(node) :])
            parameter = _Value(False, frozenset([id(node)]), weights, backward=_TRAINED * isinstance(node, trained))
            inputs.append(parameter if isinstance(node, nnx.Param) else _Value())
    inputs += [_Value(is_data=True)] * len(jax.tree.leaves(data))

    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (state, data))
    trace = jax.make_jaxpr(lambda state, data: f(nnx.merge(graph, state, copy=True), data), return_shape=True)
    with counting(True), _on_one_device():
        program, (_, results) = trace(*shapes)

    walk = _Walk()
    outputs = walk.of_jaxpr(program.jaxpr, inputs, _Scope(tokens))
    needed = _joined(outputs).forward | outputs[0].backward
    charges = [charge for bit, charge in enumerate(walk.charges) if needed >> bit & 1]
    for flops, call in charges:
        if call is not None:
            call.flops_of_rows += flops
    return Count(sum(flops for flops, _ in charges), _joined(outputs).calls, results)


def stated(part: object, seq_len: int) -> int | None:
    """Returns the `flops_per_token` that a user's model or mixer has, if any."""
    own = getattr(part, "flops_per_token", None)
    return None if own is None else int(own(seq_len) if callable(own) else own)
