"""Which experts a model uses most."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Int

from moe.doctor.verification import verify_kernels
from moe.errors import UsageError
from moe.evaluation.documents import evaluate
from moe.evaluation.scoring import at_capacity
from moe.layers.finding import moe_layers
from moe.model.interface import Model, token_losses
from moe.model.pruning import group_size
from moe.routing.stats import own_experts
from moe.sources.opening import PathLike


def rank_experts(
    model: Model, data: PathLike | Sequence[PathLike] | Int[ArrayLike, "batch seq"], **options: Any
) -> list[list[int]]:
    """Orders each MoE layer's experts from the most requested to the least, when nothing is dropped.

    Pass the start of each list to `prune_experts`. If the router has `expert_groups`, the groups take turns in the
    list, so that each group keeps as many experts.

    Args:
      data: An array of token ids, or files as for `evaluate`.
      options: With files, further arguments of `evaluate`, such as `tokenizer`.

    Returns:
      A list of expert numbers for each MoE layer.

    Example:
      ranks = moe.rank_experts(model, tokens)
      smaller = moe.prune_experts(model, [layer[:3] for layer in ranks])
    """
    if not isinstance(model, Model) or not moe_layers(model):
        raise UsageError("rank_experts takes a model that has experts.")
    if "capacity_factors" in options:
        raise UsageError("rank_experts takes no capacity_factors: it counts requests when nothing is dropped.")
    if not isinstance(data, np.ndarray | jax.Array):
        (row,) = evaluate(model, data, capacity_factors=[None], **options)  # type: ignore[arg-type]
        requests = row["layers"]["requested"]
    elif options:
        raise UsageError(f"{min(options)}= is for files, and data is an array of token ids.")
    else:
        verify_kernels(model, data.shape[-1], packed=[False])
        _, stats = token_losses(at_capacity(model, None))(data, data)
        requests = own_experts(np.asarray(stats.requested), stats.num_experts)
    return [_ranked(own, group_size(layer)) for own, layer in zip(requests, moe_layers(model), strict=True)]


def _ranked(requests: Sequence[int], size: int) -> list[int]:
    within_groups = np.argsort(-np.reshape(requests, (-1, size)), kind="stable")
    return (within_groups + np.arange(0, len(requests), size)[:, None]).T.ravel().tolist()
