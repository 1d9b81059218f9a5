"""Evaluation on a run's held-out sets, as rows of metrics."""

import math
from collections.abc import Mapping, Sequence

from moe.config.schema import TrainConfig
from moe.data.dataset import HeldOut
from moe.evaluation.scoring import Score, score
from moe.model.interface import Model
from moe.runs.folder import Row


def score_held_out(models: Sequence[Model], held_out: HeldOut, train: TrainConfig) -> list[Score]:
    return score(models, held_out.batches(train.batch_size // train.microbatches, train.eval_tokens))


def _bits_per_byte(result: Score, held_out: HeldOut) -> float | None:
    return held_out.bytes_per_target and result.loss / math.log(2) / held_out.bytes_per_target


def held_out_row(result: Score, held_out: HeldOut) -> Row:
    return {
        "val_loss": result.loss,
        "val_bits_per_byte": _bits_per_byte(result, held_out),
        "val_drop_rate": result.drop_rate,
        "val_tokens": result.tokens,
    }


def rows_of_sets(model: Model, sets: Mapping[str, HeldOut], train: TrainConfig) -> dict[str, Row]:
    """Returns the figures of each set. The counts are by MoE layer, then by expert."""
    rows = {}
    for name, held_out in sets.items():
        (result,) = score_held_out([model], held_out, train)
        rows[name] = {
            "loss": result.loss,
            "bits_per_byte": _bits_per_byte(result, held_out),
            "drop_rate": result.drop_rate,
            "token_drop_rate": result.token_drop_rate,
            "tokens": result.tokens,
            **{count: result.counts[count].tolist() for count in ("requested", "kept", "dropped")},
        }
    return rows
