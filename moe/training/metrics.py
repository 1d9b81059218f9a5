"""Rows of metrics, and their copies in TensorBoard and the progress bar."""

import sys
from typing import Any

import numpy as np
from tensorboardX import SummaryWriter
from tqdm import tqdm

from moe.routing.stats import Stats
from moe.training.run_folder import RunFolder

Row = dict[str, Any]


def routing_row(stats: Stats) -> Row:
    """From stats on the host. Lists are by MoE layer, then by expert."""
    row: Row = {name: float(getattr(stats, name)) for name in ("aux_loss", "balance_loss", "z_loss")}
    row |= {"drop_rate": float(stats.drop_rate), "token_drop_rate": float(stats.token_drop_rate)}
    by_layer = {
        "drop_rate": stats.dropped.sum(-1) / np.maximum(stats.requested.sum(-1), 1),
        "token_drop_rate": stats.tokens_dropped.sum(-1) / np.maximum(stats.tokens_by_position.sum(-1), 1),
    }
    for name in ("entropy", "max_violation", "dead_experts", "requested", "kept", "dropped", "tokens_dropped"):
        by_layer[name] = getattr(stats, name)
    return row | {"layers": {name: np.asarray(value).tolist() for name, value in by_layer.items()}}


class Logger:
    def __init__(self, folder: RunFolder, start: int, steps: int) -> None:
        self._folder, self.board_folder = folder, folder.path.resolve() / "tensorboard"
        self._board = SummaryWriter(str(self.board_folder), purge_step=start + 1)
        layout = "{percentage:3.0f}%|{bar}| {n}/{total}, {remaining} left{postfix}"
        # A log file gets a line now and then, not ten a second.
        self.bar = tqdm(initial=start, total=steps, bar_format=layout, mininterval=0.2 if sys.stderr.isatty() else 15)

    def write(self, row: Row) -> None:
        self._folder.append_row(row)
        step = row["step"]
        for name, value in row.items():
            if name not in ("step", "layers"):
                self._board.add_scalar(f"{'val' if name.startswith('val_') else 'train'}/{name}", value, step)
        for name, layers in row["layers"].items():
            for layer, value in enumerate(layers):
                if not isinstance(value, list):
                    self._board.add_scalar(f"{name}/layer_{layer}", value, step)
                elif name in ("requested", "dropped"):
                    for expert, count in enumerate(value):
                        self._board.add_scalar(f"{name}_in_layer_{layer}/expert_{expert}", count, step)
        status = f"loss {row['loss']:.3f}, dropped {row['drop_rate']:.1%}, {row['tokens_per_second']:,.0f} tokens/s"
        status += f", {row['tflops']:.3g} TFLOP/s" + (f", MFU {row['mfu']:.0%}" if "mfu" in row else "")
        self.bar.set_postfix_str(status, refresh=False)
        if "val_loss" in row:
            self.bar.write(f"Step {step}: {held_out_line(row)}")

    def close(self) -> None:
        self.bar.close()
        self._board.close()


def held_out_line(row: Row) -> str:
    return f"held-out loss {row['val_loss']:.4f} nats, {row['val_bits_per_byte']:.4f} bits per byte"
