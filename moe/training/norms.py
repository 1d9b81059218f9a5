"""What a step reports, and the limits above which it is skipped."""

import collections
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.typing import PathParts
from jaxtyping import Array, ArrayLike, Bool, Float

from moe.training.objective import Outcome

Scalar = Float[Array, ""]


class Limits(NamedTuple):
    """A step is taken only if its loss and its gradient's norm are finite, and at most these."""

    loss: Float[ArrayLike, ""]
    grad_norm: Float[ArrayLike, ""]

    def admit(self, loss: Scalar, grad_norm: Scalar) -> Bool[Array, ""]:
        return (loss <= self.loss) & (grad_norm <= self.grad_norm)


NO_LIMITS = Limits(np.float32(np.inf), np.float32(np.inf))


class BlockNorms(NamedTuple):
    grad_norm: Float[Array, " blocks"]
    update_norm: Float[Array, " blocks"]

    @classmethod
    def of(cls, grads: nnx.State, updates: nnx.State, model: nnx.Module) -> "BlockNorms":
        blocks = _find_blocks(model)

        def norms(tree: nnx.State) -> Float[Array, " blocks"]:
            squares = [jnp.zeros(())] * (max(blocks.values(), default=-1) + 1)
            for path, node in nnx.to_flat_state(tree):
                if path in blocks:
                    squares[blocks[path]] += optax.tree.norm(node, squared=True)
            return jnp.sqrt(jnp.array(squares, jnp.float32))

        return cls(norms(grads), norms(updates))


class Metrics(NamedTuple):
    outcome: Outcome
    grad_norm: Scalar
    is_taken: Bool[Array, ""]  # If not, the step changed nothing.
    blocks: BlockNorms | None


def _find_blocks(model: nnx.Module) -> dict[PathParts, int]:
    """Returns the block of each parameter that lies in one. Blocks are the list with the most weights in the model."""
    lists: dict[PathParts, dict[PathParts, int]] = collections.defaultdict(dict)
    sizes: collections.Counter[PathParts] = collections.Counter()
    for path, parameter in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        for place, key in enumerate(path):
            if isinstance(key, int):
                lists[path[:place]][path] = key
                sizes[path[:place]] += sum(x.size for x in jax.tree.leaves(parameter))
                break
    return lists[max(sizes, key=sizes.__getitem__)] if sizes else {}
