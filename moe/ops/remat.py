"""Recomputing a block in the backward pass, whole or without the parts that are dear to redo."""

from collections.abc import Callable
from typing import Literal, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name

Tree = TypeVar("Tree")
Remat = bool | Literal["selective"]

_NAME = "moe"  # Users name it in policies of their own.


def checkpoint_names(tree: Tree) -> Tree:
    """Marks the arrays that selective remat keeps."""
    return jax.tree.map(lambda x: checkpoint_name(x, _NAME), tree)


def recomputed(f: Callable[..., Tree], remat: Remat) -> Callable[..., Tree]:
    if remat == "selective":
        return jax.checkpoint(f, policy=jax.checkpoint_policies.save_only_these_names(_NAME))
    return jax.checkpoint(f) if remat else f
