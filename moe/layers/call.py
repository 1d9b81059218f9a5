"""The arguments of a call of the layer, checked and brought into one shape."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, Shaped

from moe.errors import UsageError
from moe.layers import parts
from moe.routing.types import Routing


class Recorded(NamedTuple):
    """What a replay takes from a `Routing`."""

    experts: Int[Array, "batch seq slots"]
    kept: Bool[Array, "batch seq slots"]
    asked_for: Int[Array, "batch seq slots"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """The checked arguments of a call.

    Attributes:
      is_flat: The tokens came as one list. Each is then a sequence of its own, so that a mesh can split them, and all
        form one group.
    """

    x: Float[Array, "batch seq d_model"]
    mask: Bool[Array, "batch seq"] | None
    token_ids: Int[Array, "batch seq"] | None
    router_input: Shaped[Array, "batch seq ..."] | None
    key: PRNGKeyArray | None
    recorded: Recorded | None
    is_flat: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def checked(
        cls,
        x: Float[Array, "*tokens d_model"],
        mask: Bool[ArrayLike, "*tokens"] | None,
        token_ids: Int[ArrayLike, "*tokens"] | None,
        router_input: Shaped[ArrayLike, "*tokens_and_features"] | None,
        key: PRNGKeyArray | None,
        routing: Routing | None,
        *,
        d_model: int,
        slots: int,
    ) -> "Call":
        if x.ndim < 2 or x.shape[-1] != d_model or not x.size:
            raise UsageError(
                f"x must be [batch, seq, d_model={d_model}], [tokens, d_model] or [batch, h, w, d_model], and not "
                f"empty, got {list(x.shape)}."
            )
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise UsageError(f"x must hold floating-point activations, got {x.dtype}.")
        mask = parts.per_token("mask", mask, x.shape[:-1])
        token_ids = parts.per_token("token_ids", token_ids, x.shape[:-1])
        mask, token_ids = jax.tree.map(lambda value: value.reshape(len(x), -1), (mask, token_ids))
        recorded = None if routing is None else _recorded(routing, (*x.shape[:-1], slots))
        extra = None if router_input is None else _by_sequence(router_input, x.shape[:-1])
        return cls(x.reshape(len(x), -1, d_model), mask, token_ids, extra, key, recorded, is_flat=x.ndim == 2)


def _by_sequence(router_input: ArrayLike, tokens: tuple[int, ...]) -> Shaped[Array, "batch seq ..."]:
    if not isinstance(router_input, jax.Array | np.ndarray) or router_input.shape[: len(tokens)] != tokens:
        given = list(router_input.shape) if hasattr(router_input, "shape") else f"a {type(router_input).__name__}"
        raise UsageError(
            f"router_input must be an array whose first axes are the tokens', {list(tokens)}, got {given}."
        )
    return jnp.asarray(router_input).reshape(tokens[0], -1, *router_input.shape[len(tokens) :])


def check_routing(routing: object) -> None:
    if not isinstance(routing, Routing):
        raise UsageError(f"routing must be a moe.Routing, as route() gives, got {type(routing).__name__}.")


def _recorded(routing: Routing, shape: tuple[int, ...]) -> Recorded:
    check_routing(routing)

    def checked(name: str, dtype: type) -> Array:
        value = jnp.asarray(getattr(routing, name))
        if value.shape != shape or jnp.issubdtype(value.dtype, jnp.inexact):
            raise UsageError(
                f"routing.{name} must be integers or booleans of shape {list(shape)} for this input, got "
                f"{value.dtype}{list(value.shape)}."
            )
        return value.astype(dtype).reshape(shape[0], -1, shape[-1])

    asked_for = "experts" if routing.rerouted_from is None else "rerouted_from"
    return Recorded(checked("experts", jnp.int32), checked("kept", bool), checked(asked_for, jnp.int32))
