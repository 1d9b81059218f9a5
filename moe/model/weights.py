"""A model's arrays by dotted name, as checkpoints and imported files know them."""

from collections.abc import Callable, Container, Mapping
from typing import Any, TypeVar

import jax
from flax import nnx

from moe import sharding

T = TypeVar("T")
Module = TypeVar("Module", bound=nnx.Module)


def trained_kind(lora_rank: int | None) -> type[nnx.Param]:
    """Returns the kind of variable that is trained. Without `model.lora`, a user's `nnx.LoRA` is one more part."""
    return nnx.LoRAParam if lora_rank else nnx.Param


def split(model: nnx.Module | nnx.State, lora_rank: int | None) -> tuple[nnx.State, nnx.State, nnx.State]:
    """Returns the trained parameters, those frozen under adapters, and the buffers, which no gradient trains."""
    return nnx.state(model, trained_kind(lora_rank), nnx.Param, ...)  # type: ignore[return-value]


def _dotted(path: tuple[object, ...]) -> str:
    return ".".join(map(str, path))


def _value(node: nnx.Variable | T) -> T:
    """Unwraps a variable. A module may also hold an array as a plain attribute."""
    return node.get_value() if isinstance(node, nnx.Variable) else node


def variables(model: nnx.Module | nnx.State) -> dict[str, nnx.Variable]:
    kept = nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngState)))
    return {_dotted(path): variable for path, variable in kept}


def named(model: nnx.Module | nnx.State) -> dict[str, Any]:
    """Returns a model's arrays by dotted name, without the random streams."""
    return {name: _value(variable) for name, variable in variables(model).items()}


def targets(model: nnx.Module) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the shapes of `named`, each with its sharding on the current mesh."""
    return {name: _value(variable) for name, variable in sharding.placed(variables(model)).items()}


def assign(model: nnx.Module, arrays: Mapping[str, jax.Array]) -> None:
    paths = {_dotted(path): path for path, _ in nnx.to_flat_state(nnx.state(model))}
    nnx.update(model, nnx.from_flat_state({paths[name]: array for name, array in arrays.items()}))


def can_start_afresh(name: str) -> bool:
    """Returns whether a checkpoint may lack this array. A new selection bias is zero, and so changes no choice."""
    return name.endswith(".router.selection_bias")


def new_beside(stored: Container[str]) -> Callable[[tuple[object, ...], nnx.Variable], bool]:
    """Returns a filter for the random streams and selection biases that a changed config brings."""

    def is_new(path: tuple[object, ...], variable: nnx.Variable) -> bool:
        name = _dotted(path)
        return name not in stored and (isinstance(variable, nnx.RngState) or can_start_afresh(name))

    return is_new


def start_afresh(model: Module, make_model: Callable[[nnx.Rngs], Module], which: nnx.filterlib.Filter) -> None:
    if nnx.state(model, which):
        nnx.update(model, jax.jit(lambda: nnx.state(make_model(nnx.Rngs(0)), which))())


def opened(
    make_model: Callable[[nnx.Rngs], Module],
    stored: Container[str],
    read: Callable[[Any], Mapping[str, jax.Array]],
) -> Module:
    """Returns a model in evaluation mode, whose arrays are `read(targets)`. No weight is ever drawn."""
    model = nnx.eval_shape(lambda: make_model(nnx.Rngs(0)))
    assign(model, read({name: x for name, x in targets(model).items() if name in stored or not can_start_afresh(name)}))
    start_afresh(model, make_model, new_beside(stored))
    model.eval()
    return model
