"""Which of a model's experts matter most."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import ArrayLike, Int

from moe.doctor.verification import verify_kernels
from moe.errors import UsageError, check_choice
from moe.evaluation.documents import evaluate
from moe.evaluation.scoring import at_capacity
from moe.layers.finding import moe_layers
from moe.model.interface import Model, token_losses
from moe.model.pruning import group_size
from moe.routing.stats import own_experts
from moe.sources.opening import PathLike


def rank_experts(
    model: Model,
    data: PathLike | Sequence[PathLike] | Int[ArrayLike, "batch seq"],
    *,
    by: Literal["requests", "reap"] = "requests",
    **options: Any,
) -> list[list[int]]:
    """Orders each MoE layer's experts from the most important to the least, when nothing is dropped.

    Pass the start of each list to `prune_experts`. If the router has `expert_groups`, the groups take turns in the
    list, so that each group keeps as many experts.

    Args:
      data: An array of token ids, or files as for `evaluate`.
      by: "requests" counts an expert's tokens. "reap" takes the mean, over those, of its gate times the norm of its
        output (Lasby et al., arXiv 2510.13999).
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
    check_choice("by", by, ("requests", "reap"))
    model = at_capacity(model, None)
    for layer in moe_layers(model):
        layer._measures_contributions = by == "reap"
    if not isinstance(data, np.ndarray | jax.Array):
        (row,) = evaluate(model, data, capacity_factors=[None], **options)  # type: ignore[arg-type]
        counts = row["layers"]
    elif options:
        raise UsageError(f"{min(options)}= is for files, and data is an array of token ids.")
    else:
        verify_kernels(model, data.shape[-1], packed=[False])
        _, stats = token_losses(model)(data, data)
        found = {"requested": stats.requested, "contributions": stats._contributions}
        counts = {name: own_experts(np.asarray(x), stats.num_experts) for name, x in found.items() if x is not None}
    scores = counts["requested"]
    if by == "reap":
        scores = [
            np.divide(sums, np.maximum(own, 1)) for sums, own in zip(counts["contributions"], scores, strict=True)
        ]
    return [_ranked(own, group_size(layer)) for own, layer in zip(scores, moe_layers(model), strict=True)]


def _ranked(scores: Sequence[float], size: int) -> list[int]:
    within_groups = np.argsort(-np.reshape(scores, (-1, size)), kind="stable")
    return (within_groups + np.arange(0, len(scores), size)[:, None]).T.ravel().tolist()
