"""Adds a sweep's runs to the study's CSV file, with a row for each way to place a dropless run's experts.

Repacking and guests change no result, so their rows come from the loads that the run logged, and need no training.
"""

import argparse
import csv
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import jax
import numpy as np
from jaxtyping import Int

import moe
from experiments.capacity.arms import RESULTS
from moe.balancing.arms import ARMS, Arm
from moe.balancing.fitting import Fit
from moe.balancing.replaying import replay
from moe.balancing.table import figures
from moe.config.loading import to_config
from moe.config.overrides import with_keys
from moe.data.batch import Batch
from moe.layers.loans import EXCHANGE_DEVICES, DeviceLoad
from moe.layers.packing import packed_order
from moe.runs.folder import Row
from moe.sources.dataset import remembering
from moe.study import worker
from moe.study.document import to_csv
from moe.study.folder import SweepFolder
from moe.study.ladder import read_ladder
from moe.study.results import Run

PLACEMENTS = {"in order": Arm()} | {name: ARMS[name] for name in ("repacked", "one_guest", "two_guests")}
ROWS_PER_REPACKING = 10  # Of the log.
_KEY = "setting", "size", "seed", "placement"
_AS_THEY_ARE = (
    *("val_bits_per_byte_at_training_capacity", "val_bits_per_byte_at_dropless", "train_drop_rate"),
    *("device_imbalance", "flops", "busiest_flops", "expert_flops_per_token", "exchange_bytes", "compiled_bytes"),
    *("parameters", "tokens", "causal", "data_sha256", "commit", "hardware"),
)
Loads = Int[np.ndarray, "rows layers experts"]

_open_data = remembering()


def repacked(kept: Loads) -> Loads:
    """Returns the loads with the experts packed anew at intervals, each time by the loads since the last."""
    spans = np.split(kept, range(ROWS_PER_REPACKING, len(kept), ROWS_PER_REPACKING))
    orders = [np.stack([packed_order(loads, EXCHANGE_DEVICES) for loads in span.sum(0)]) for span in spans[:-1]]
    moved = [np.take_along_axis(span, order[None], -1) for span, order in zip(spans[1:], orders, strict=True)]
    return np.concatenate([spans[0], *moved])


def _mixed_batch(run: Run) -> Batch:
    held_out, size = _open_data(run.config).held_out, run.config.train.batch_size
    return held_out.collate([held_out.examples[len(held_out.examples) * row // size] for row in range(size)], size)


@jax.jit
def _route(model: moe.Transformer, batch: Batch) -> list[moe.Routing]:
    return model.route(batch.tokens, batch.mask, segment_ids=batch.segment_ids)


def _placed(run: Run, kept: Loads, arm: Arm) -> Row:
    """Returns the figures of a dropless run that depend on where its experts are."""
    kept = repacked(kept) if arm.repacks else kept
    imbalance = DeviceLoad.of(kept, kept, EXCHANGE_DEVICES, arm.guests).figures()["device_imbalance"]
    waiting = (imbalance - 1) * run.row["expert_flops_per_token"] * run.row["tokens"]
    config = to_config(with_keys(run.config.model_dump(), [("model.moe.guest_experts", arm.guests)]))
    return {
        **({"compiled_bytes": None} if arm.guests else {}),  # The run's own program had no guests.
        "device_imbalance": imbalance,
        "busiest_flops": run.row["flops"] + round(waiting),
        "exchange_bytes": worker.sizes(config)["exchange_bytes"],
    }


def rows_of(run: Run, size: str | None) -> Iterator[Row]:
    row = {"setting": run.setting, "size": size or "", "seed": run.seed, "placement": "in order"}
    row |= {"learning_rate": run.config.optimizer.learning_rate} | {name: run.row.get(name) for name in _AS_THEY_ARE}
    if (keys := run.config.model.moe) is None:
        yield row | {"token_bytes": None, "guest_bytes": None}
        return
    model, batch = cast(moe.Transformer, moe.load(str(run.folder), allow_import=True)), _mixed_batch(run)
    model.set_capacity(keys.capacity_factor)
    routings = _route(model, batch)
    kept = np.array([logged["layers"]["kept"] for logged in run.history])
    fits = list(map(functools.partial(Fit, router=None), model.moe_layers, kept[-ROWS_PER_REPACKING:].sum(0)))
    for placement, arm in PLACEMENTS.items():
        if arm != Arm() and keys.capacity_factor is not None:
            continue
        counts = [replay(fit, own, arm, None, EXCHANGE_DEVICES) for fit, own in zip(fits, routings, strict=True)]
        sent = figures(np.transpose(counts), model.moe_layers, batch.tokens.size, steers=False)
        moved = _placed(run, kept, arm) if arm != Arm() else {}
        yield row | {"placement": placement} | moved | {name: sent[name] for name in ("token_bytes", "guest_bytes")}


def collect(folder: Path, out: Path) -> None:
    earlier = list(csv.DictReader(out.read_text(encoding="utf-8").splitlines())) if out.exists() else []
    studies = read_ladder(SweepFolder(folder)).studies
    new = [row for size, study in studies.items() for run in study.finished() for row in rows_of(run, size)]
    if len({row["data_sha256"] for row in [*earlier, *new]}) > 1:
        raise SystemExit(f"{out} has runs on other text than those of {folder}. Delete it, or give another --out.")
    by_key = {tuple(str(row[name]) for name in _KEY): row for row in [*earlier, *new]}
    out.write_text(to_csv(list(by_key.values())), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m experiments.capacity.collect", description=__doc__)
    parser.add_argument("folder", type=Path, help="a sweep's, whose latest file is read")
    parser.add_argument("--out", type=Path, default=RESULTS / "sweep.csv")
    collect(**vars(parser.parse_args()))
