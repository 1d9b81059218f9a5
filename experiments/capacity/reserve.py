"""Whether pooled `paced` should hold back fewer slots in a larger batch: its drops and loss by reserve."""

import argparse
import functools
import itertools
from pathlib import Path
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

import moe
from moe.data.batch import Batch
from moe.routing.paced import RESERVE, paced
from moe.runtime.setup import for_a_command
from moe.sources.dataset import remembering
from moe.study.document import Table, to_markdown
from moe.study.folder import SweepFolder
from moe.study.ladder import read_ladder

SETTINGS = "balance loss", "loss-free"
RESERVES = (RESERVE, 0.15, 0.05, 0.0)
GROUPS = (32, 4096)  # Sequences: the study's batch, and as many tokens as in that of configs/eight_gpus.yaml.
POOL = 4


@jax.jit
def _score(model: moe.Transformer, batch: Batch) -> tuple[Float[Array, ""], Float[Array, ""]]:
    losses, stats = model.token_losses(batch.tokens, batch.targets, batch.mask, segment_ids=batch.segment_ids)
    return jnp.average(losses, weights=batch.weights), stats.drop_rate


def cells(model: moe.Transformer, batch: Batch) -> dict[int, list[str]]:
    """Returns each reserve's share of drops and its loss above dropless at factor 1.0, by the size of the group."""
    dropless, _ = _score(model, batch)
    model.set_capacity(1.0)
    found: dict[int, list[str]] = {group: [] for group in GROUPS}
    for group, reserve in itertools.product(GROUPS, RESERVES):
        for layer in model.moe_layers:
            layer.drop = functools.partial(paced, reserve=reserve)
            layer.capacity_pool = POOL
            layer.sequences_per_group = group
        loss, drop_rate = _score(model, batch)
        found[group].append(f"{drop_rate:.1%}, {loss - dropless:.4f}")
    return found


def table(folder: Path) -> Table:
    runs, rows = read_ladder(SweepFolder(folder)).studies["medium"].finished(), []
    for run in (run for run in runs if run.setting in SETTINGS and run.seed == 0):
        held_out = remembering()(run.config).held_out
        shuffled = np.random.default_rng(0).permutation(len(held_out.examples))[: max(GROUPS)]
        batch = held_out.collate([held_out.examples[index] for index in shuffled], max(GROUPS))
        model = cast(moe.Transformer, moe.load(str(run.folder), allow_import=True))
        for group, own in cells(model, batch).items():
            rows.append([run.setting, f"{group * run.config.train.seq_len:,}", *own])
    return Table(["Model", "Tokens in a group", *(f"Reserve {own}" for own in RESERVES)], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m experiments.capacity.reserve", description=__doc__)
    parser.add_argument("folder", type=Path, help="that of sweep.yaml")
    for_a_command()
    print(to_markdown([table(parser.parse_args().folder)]))
