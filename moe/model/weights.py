"""A model's arrays by dotted name, as checkpoints and imported files know them."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import jax
from flax import nnx

from moe import sharding
from moe.model.transformer import Transformer


def split(model: nnx.Module | nnx.State) -> tuple[nnx.State, nnx.State, nnx.State]:
    """The trained parameters, those frozen under adapters, and the buffers, which no gradient trains."""
    adapters, others, buffers = nnx.state(model, nnx.LoRAParam, nnx.Param, ...)
    return (adapters, others, buffers) if adapters else (others, adapters, buffers)


def _dotted(path: tuple[object, ...]) -> str:
    return ".".join(map(str, path))


def _variables(model: nnx.Module) -> dict[str, nnx.Variable]:
    kept = nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngState)))
    return {_dotted(path): variable for path, variable in kept}


def named(model: nnx.Module) -> dict[str, Any]:
    """Without the random streams."""
    return {name: variable.get_value() for name, variable in _variables(model).items()}


def targets(model: nnx.Module) -> dict[str, jax.ShapeDtypeStruct]:
    """The shapes of `named`, each with its sharding on the current mesh."""
    return {name: variable.get_value() for name, variable in sharding.placed(_variables(model)).items()}


def assign(model: nnx.Module, arrays: Mapping[str, jax.Array]) -> None:
    variables = _variables(model)
    for name, array in arrays.items():
        variables[name].set_value(array)


def can_start_afresh(name: str) -> bool:
    """A top-k router's new selection bias is zero, and so changes no choice."""
    return name.endswith(".router.selection_bias")


def new_beside(stored: Container[str]) -> Callable[[tuple[object, ...], nnx.Variable], bool]:
    """A filter for the random streams and selection biases that a changed config brings."""

    def is_new(path: tuple[object, ...], variable: nnx.Variable) -> bool:
        name = _dotted(path)
        return name not in stored and (isinstance(variable, nnx.RngState) or can_start_afresh(name))

    return is_new


def start_afresh(
    model: Transformer, make_model: Callable[[nnx.Rngs], Transformer], which: nnx.filterlib.Filter
) -> None:
    if nnx.state(model, which):
        nnx.update(model, jax.jit(lambda: nnx.state(make_model(nnx.Rngs(0)), which))())


def opened(
    make_model: Callable[[nnx.Rngs], Transformer],
    stored: Container[str],
    read: Callable[[Any], Mapping[str, jax.Array]],
) -> Transformer:
    """A model in evaluation mode, whose arrays are `read(targets)`. No weight is ever drawn."""
    model = nnx.eval_shape(lambda: make_model(nnx.Rngs(0)))
    assign(model, read({name: x for name, x in targets(model).items() if name in stored or not can_start_afresh(name)}))
    start_afresh(model, make_model, new_beside(stored))
    model.eval()
    return model
