"""A tiny `data.source` whose examples are numbered, and an objective that tells which of them a step got."""

import numpy as np

from tests.training.small import train_small

NUMBERED = f"{__name__}:numbered"
KEYS = "data.path=null", f"train.objective={__name__}:telling"


def numbered(split, seq_len, first=0, count=40, spoilt=()):
    """Lengths vary. The loss of the `spoilt` numbers is not finite."""
    numbers = range(first, first + count) if split == "train" else range(240, 251)
    return [
        {"tokens": (n + 3 * np.arange(seq_len + 1 - n % 5)) % 256, "number": n, "scale": np.nan if n in spoilt else 1.0}
        for n in numbers
    ]


def telling(model, batch):
    losses, stats = model.token_losses(batch.tokens, batch.targets, batch.mask, segment_ids=batch.segment_ids)
    loss = (losses * batch.weights).sum() / batch.weights.sum() * batch.extras["scale"].mean()
    return loss, stats, {f"row {row:02}": number for row, number in enumerate(batch.extras["number"])}


def train_and_watch(run_dir, *overrides):
    """The run, and the numbers of the examples that it and its trunks have trained on, in order."""
    run = train_small(run_dir, *KEYS, *overrides)
    return run, [round(row[name]) for row in run.metrics for name in row if name.startswith("row ")]
