"""What each capacity setting costs a published model that never trained with one, and what it buys."""

import argparse
import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int
from tokenizers import Tokenizer

import moe
from moe.data.finding import default_folder
from moe.data.tokenizer import find_tokenizer, read_tokenizer
from moe.layers.loans import EXCHANGE_DEVICES, FIGURES, DeviceLoad
from moe.runs.folder import Row
from moe.runtime.setup import for_a_command, keep_freed_memory
from moe.study.document import Table, to_csv, to_markdown
from moe.study.statistics import jackknife

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
BATCH = 8


class Arm(NamedTuple):
    name: str
    factor: float | None
    rule: str = "position"
    is_pooled: bool = False  # Each device's experts share their slots, over the whole batch.
    guests: int = 0


def arms(factors: Sequence[float]) -> list[Arm]:
    per_expert = [Arm(rule, factor, rule) for rule in ("position", "paced", "reroute") for factor in factors]
    pooled = [Arm(f"{rule}, pooled", factor, rule, True) for rule in ("position", "paced") for factor in factors]
    lending = [Arm("dropless, one guest", None, guests=1), Arm("dropless, two guests", None, guests=2)]
    return [Arm("dropless", None), *lending, *per_expert, *pooled]


def passages(
    tokenizer: Tokenizer, count: int, length: int, files: Iterable[Path] | None = None
) -> Int[np.ndarray, "documents length"]:
    """Returns the middle of files that are spread evenly over `files`, by default the State of the Union addresses."""
    files = sorted(files or default_folder().glob("*.txt"))
    texts = (tokenizer.encode(file.read_text(encoding="utf-8"), add_special_tokens=False).ids for file in files)
    long = [ids for ids in texts if len(ids) >= 2 * length]
    chosen = [long[index] for index in np.linspace(0, len(long) - 1, count).astype(int)]
    return np.array([ids[len(ids) // 2 :][:length] for ids in chosen])


@jax.jit
def _score(model: moe.Transformer, ids: Int[jax.Array, "batch length"]) -> tuple[Float[jax.Array, " batch"], moe.Stats]:
    losses, stats = model.token_losses(ids[:, :-1], ids[:, 1:])
    return losses.sum(1) / math.log(2), stats


def measure(model: moe.Transformer, arm: Arm, ids: Int[np.ndarray, "documents length"]) -> list[Row]:
    """A row for each document. Drops and the busiest device are those of its batch."""
    model.set_capacity(arm.factor)
    for layer in model.moe_layers:
        layer.drop = arm.rule
        layer.capacity_pool = layer.num_experts // EXCHANGE_DEVICES if arm.is_pooled else 1
        layer.sequences_per_group = "batch" if arm.is_pooled else 1
    rows: list[Row] = []
    for batch in ids.reshape(-1, BATCH, ids.shape[1]):
        bits, stats = jax.device_get(_score(model, batch))
        load = DeviceLoad.of(stats.requested, stats.kept, EXCHANGE_DEVICES, arm.guests).figures()
        rows += [{"bits": float(own), "drop_rate": float(stats.drop_rate), **load} for own in bits]
    return [{"setting": arm.name, "factor": arm.factor, "document": index} | row for index, row in enumerate(rows)]


def summary(rows: Sequence[Row], dropless: Sequence[Row]) -> list[str]:
    text_bytes = np.array([row["bytes"] for row in rows])
    excess = np.array([row["bits"] - base["bits"] for row, base in zip(rows, dropless, strict=True)])
    gap = jackknife(lambda kept: excess[kept].sum() / text_bytes[kept].sum(), len(rows))
    return [
        rows[0]["setting"],
        str(rows[0]["factor"] or ""),
        f"{sum(row['bits'] for row in rows) / text_bytes.sum():.3f}",
        f"{gap.mean:.3f} ± {gap.margin:.3f}",
        f"{np.mean([row['drop_rate'] for row in rows]):.1%}",
        *(f"{np.mean([row[name] for row in rows]):.3f}" for name in FIGURES),
    ]


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.capacity.published", description=__doc__)
    parser.add_argument("--model", default=GRANITE, help="a hub id or a folder")
    parser.add_argument("--batches", type=int, default=3, help=f"of {BATCH} documents")
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--factors", type=float, nargs="+", default=[1.0, 1.25])
    parser.add_argument("--out", type=Path, default=Path("runs/published.csv"))
    arguments = parser.parse_args(argv)
    model, tokenizer = moe.hf.load(arguments.model), read_tokenizer(find_tokenizer(arguments.model))
    if not model.moe_layers or model.moe_layers[0].num_experts % EXCHANGE_DEVICES:
        parser.error(f"the model needs experts that divide over {EXCHANGE_DEVICES} devices")
    ids = passages(tokenizer, BATCH * arguments.batches, arguments.seq_len + 1)
    sizes = [{"bytes": len(tokenizer.decode(own[1:].tolist()).encode())} for own in ids]
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    results: list[list[Row]] = []
    for arm in arms(arguments.factors):
        results.append([row | size for row, size in zip(measure(model, arm, ids), sizes, strict=True)])
        arguments.out.write_text(to_csv([row for rows in results for row in rows]))
        print(*summary(results[-1], results[0]), sep="  ", file=sys.stderr)
    header = ["Setting", "Factor", "Bits per byte", "Above dropless", "Dropped", "Busiest device", "Device imbalance"]
    print(to_markdown([Table(header, [summary(rows, results[0]) for rows in results])]))


if __name__ == "__main__":
    for_a_command()
    keep_freed_memory()
    main(sys.argv[1:])
