"""What the fused operation takes."""

import dataclasses
from typing import NamedTuple

import jax
from jaxtyping import Array, Float

from moe.errors import UsageError
from moe.ops.activations import Activation
from moe.ops.dispatch import Permutation


class Projection(NamedTuple):
    kernel: Float[Array, "experts d_in d_out"]
    bias: Float[Array, "experts d_out"] | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Network:
    """Every expert's `down(activation(*(projection(x) for projection in inner)))`."""

    inner: tuple[Projection, ...]  # Up, and the gate if the activation takes one.
    down: Projection
    activation: Activation = dataclasses.field(metadata={"static": True})

    @property
    def d_hidden(self) -> int:
        return self.down.kernel.shape[1]

    def check_shapes(self, num_experts: int, d_model: int) -> None:
        """Refuses weights of other shapes, since the kernels index memory by them."""
        inner = [(num_experts, d_model, self.d_hidden)] * (2 if self.activation.is_gated else 1)
        wanted = [*inner, (num_experts, self.d_hidden, d_model)]
        projections = [*self.inner, self.down]
        found = [projection.kernel.shape for projection in projections]
        if found != wanted:
            raise UsageError(
                f"{num_experts} experts on rows of width {d_model} need kernels of shapes {wanted}, and have {found}."
            )
        for kernel, bias in projections:
            if bias is not None and bias.shape != kernel.shape[::2]:
                raise UsageError(
                    f"Kernels of shape {kernel.shape} need biases of {kernel.shape[::2]}, not {bias.shape}."
                )


class Inputs(NamedTuple):
    network: Network
    x: Float[Array, "tokens d"]
    gates: Float[Array, "tokens k"]
    plan: Permutation


# What the backward pass keeps beside the inputs: each inner projection of each row, in the type of x.
Saved = list[Float[Array, "rows d_hidden"]]
