"""Rows of metrics."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

from moe.routing.stats import Stats
from moe.runs.folder import Row

_OF_THE_MODEL = ("aux_loss", "balance_loss", "z_loss", "drop_rate", "token_drop_rate")
_BY_LAYER = ("entropy", "max_violation", "dead_experts", "requested", "kept", "dropped", "tokens_dropped")
EXCHANGE_DEVICES = 8  # The expert mesh that figures about devices are for, in a run without one.
SPEEDS = ("tokens_per_second", "tflops", "mfu")
# What a row may hold without any callback.
OUR_NAMES = {
    *("step", "loss", "grad_norm", "learning_rate", "skipped_steps", "capacity_factor", "busiest_device", "layers"),
    *("val_loss", "val_bits_per_byte", "val_drop_rate", "val_tokens", "val_sets"),
    *_OF_THE_MODEL,
    *SPEEDS,
}


def busiest_device(
    requested: Int[np.ndarray, "layers experts"], kept: Int[np.ndarray, "layers experts"], expert_axis: int
) -> float | None:
    """The rows that each layer waits for, over an even share of all that were requested.

    None where the experts do not divide over the devices.
    """
    devices = expert_axis if expert_axis > 1 else EXCHANGE_DEVICES
    if not requested.any() or kept.shape[1] % devices:
        return None
    rows = kept.reshape(len(kept), devices, -1).sum(-1)
    return float(rows.max(-1).sum() * devices / requested.sum())


def routing_row(stats: Stats, expert_axis: int) -> Row:
    """From stats on the host. Lists are by MoE layer, then by expert."""
    by_layer = {
        "drop_rate": stats.dropped.sum(-1) / np.maximum(stats.requested.sum(-1), 1),
        "token_drop_rate": stats.tokens_dropped.sum(-1) / np.maximum(stats.tokens_by_position.sum(-1), 1),
        **{name: getattr(stats, name) for name in _BY_LAYER},
    }
    if stats.null is not None:
        by_layer["null_rate"] = stats.null.sum(-1) / np.maximum(stats.null.sum(-1) + stats.requested.sum(-1), 1)
    row: Row = {name: float(getattr(stats, name)) for name in _OF_THE_MODEL}
    if (busiest := busiest_device(np.asarray(stats.requested), np.asarray(stats.kept), expert_axis)) is not None:
        row["busiest_device"] = busiest
    row["layers"] = {name: np.asarray(value).tolist() for name, value in by_layer.items()}
    return row


def numbers_in(row: Row) -> dict[str, float]:
    return {name: value for name, value in row.items() if isinstance(value, int | float)}


def scalars(row: Row) -> Iterator[tuple[str, float]]:
    """A row's single numbers, under names for a dashboard."""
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


def scalars_by_expert(row: Row) -> Iterator[tuple[str, float]]:
    for name in ("requested", "dropped"):
        for layer, counts in enumerate(row["layers"][name]):
            for expert, count in enumerate(counts):
                yield f"{name}_in_layer_{layer}/expert_{expert}", count
