"""Rows of metrics."""

from collections.abc import Iterator, Sequence

import numpy as np

from moe.layers.loans import FIGURES, DeviceLoad
from moe.model.measuring import Figures
from moe.routing.stats import BY_EXPERT, Stats, own_experts
from moe.runs.folder import Row

_OF_THE_MODEL = ("aux_loss", "balance_loss", "z_loss", "drop_rate", "token_drop_rate")
_BY_LAYER = ("entropy", "max_violation", "dead_experts")
SPEEDS = ("tokens_per_second", "tflops", "mfu")
# What a row may hold without any callback.
OUR_NAMES = {
    *("step", "loss", "grad_norm", "learning_rate", "skipped_steps", "capacity_factor", "layers", "blocks"),
    *FIGURES,
    *("val_loss", "val_bits_per_byte", "val_drop_rate", "val_tokens", "val_sets"),
    *_OF_THE_MODEL,
    *SPEEDS,
}


def routing_row(stats: Stats, load: DeviceLoad) -> Row:
    """Returns the metrics of stats on the host. Lists are by MoE layer, then by each of its own experts."""
    by_layer = {
        "drop_rate": stats.dropped.sum(-1) / np.maximum(stats.requested.sum(-1), 1),
        "token_drop_rate": stats.tokens_dropped.sum(-1) / np.maximum(stats.tokens_by_position.sum(-1), 1),
        **{name: getattr(stats, name) for name in _BY_LAYER},
    }
    if stats.null is not None:
        by_layer["null_rate"] = stats.null.sum(-1) / np.maximum(stats.null.sum(-1) + stats.requested.sum(-1), 1)
    row: Row = {name: float(getattr(stats, name)) for name in _OF_THE_MODEL}
    row |= load.figures()
    row["layers"] = {name: np.asarray(value).tolist() for name, value in by_layer.items()}
    row["layers"] |= {name: own_experts(getattr(stats, name), stats.num_experts) for name in BY_EXPERT}
    return row


def figures_by_block(figures: Sequence[Figures]) -> dict[str, list[float | None]]:
    """Returns a list by block for each figure, with None where a block lacks it."""
    names = sorted({name for own in figures for name in own})
    return {name: [float(own[name]) if name in own else None for own in figures] for name in names}


def numbers_in(row: Row) -> dict[str, float]:
    return {name: value for name, value in row.items() if isinstance(value, int | float)}


def scalars(row: Row) -> Iterator[tuple[str, float]]:
    """Yields a row's single numbers, under names for a dashboard."""
    for name, value in numbers_in(row).items():
        if "/" in name:
            yield name, value
        elif name != "step":
            yield f"{'val' if name.startswith('val_') else 'train'}/{name}", value
    for name, figures in row.get("val_sets", {}).items():
        for figure, value in numbers_in(figures).items():
            yield f"val_{name}/{figure}", value
    for name, layers in row["layers"].items():
        for layer, value in enumerate(layers):
            if not isinstance(value, list):
                yield f"{name}/layer_{layer}", value
    for name, blocks in row.get("blocks", {}).items():
        for block, value in enumerate(blocks):
            if value is not None:
                yield f"{name}/block_{block}", value


def scalars_by_expert(row: Row) -> Iterator[tuple[str, float]]:
    for name in ("requested", "dropped"):
        for layer, counts in enumerate(row["layers"][name]):
            for expert, count in enumerate(counts):
                yield f"{name}_in_layer_{layer}/expert_{expert}", count
