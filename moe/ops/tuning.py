"""Tile sizes for the Triton kernels: defaults by card, the candidates that `moe tune` tries, and what it saved."""

import itertools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

from moe.errors import UsageError
from moe.files import cache_folder, write_text
from moe.ops import cards
from moe.ops.tiling import Tiles

FORMAT_VERSION = 1

# By card and bytes per element. Chosen to compile without register spills, not by timing.
_DEFAULTS = {
    "A100": {2: Tiles(128, 128, 32, 8, 4), 4: Tiles(64, 64, 32, 4, 3)},
    "H100": {2: Tiles(128, 256, 64, 8, 3), 4: Tiles(64, 64, 32, 4, 3)},
    "B200": {2: Tiles(128, 128, 64, 8, 4), 4: Tiles(64, 64, 32, 4, 3)},
}
_SAME_CHIP = {"A800": "A100", "H200": "H100", "H800": "H100", "B300": "B200"}
# Within the 99 KiB of shared memory that consumer cards have.
_ANY_CARD = {2: Tiles(64, 128, 32, 4, 3), 4: Tiles(64, 64, 16, 4, 2)}
# Kernels that hold this many arrays of a tile's size in registers get that much narrower a tile.
_TILES_HELD = {"up": 2, "inner_grad": 2, "hidden_grad": 4}
_ACTIVATING, _SHORT_ACTIVATIONS = ("up", "hidden_grad"), ("swiglu", "relu", "relu2")

CANDIDATES = tuple(
    Tiles(rows, columns, depth, 8 if rows * columns > 128 * 64 else 4, stages)
    for depth, stages, (rows, columns) in itertools.product(
        [64, 32], [4, 3], [(128, 128), (128, 256), (128, 64), (256, 128), (64, 128), (64, 64)]
    )
)


class Tuning(NamedTuple):
    """What `moe tune` found, by `tuning_key`."""

    tiles: Mapping[str, Tiles] = {}  # Of a Triton kernel.
    fastest: Mapping[str, str] = {}  # Of an op's back ends, among those that gave the right result.


def tuning_file() -> Path:
    return Path(os.environ.get("MOE_TILES") or cache_folder() / "tiles.json").expanduser()


def tuning_key(name: str, dtype: jax.typing.DTypeLike, k: int, n: int, activation: str | None = None) -> str:
    """Returns the key of a kernel or an op on this card. An activation decides how many registers fused ones need."""
    key = f"{cards.device_kind()}/{name}/{jnp.dtype(dtype).name}/{k}x{n}"
    return f"{key}/{activation}" if activation else key


def read_tuning() -> Tuning:
    path = tuning_file()
    if not path.exists():
        return Tuning()
    try:
        saved = json.loads(path.read_bytes())
        if saved["format_version"] != FORMAT_VERSION:
            raise ValueError(f"format version {saved['format_version']} is unknown")
        tuning = Tuning({key: Tiles(**tiles) for key, tiles in saved["tiles"].items()}, dict(saved.get("fastest", {})))
        for key, tiles in tuning.tiles.items():
            if any(type(size) is not int or size < 1 for size in tiles) or any(s & (s - 1) for s in tiles[:4]):
                raise ValueError(f"{key} needs powers of two")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"Cannot use the tuning in {path} ({error!r}). Delete it and run `moe tune`.") from error
    return tuning


def save_tuning(found: Tuning) -> None:
    """Adds `found` to the saved tuning."""
    path, saved = tuning_file(), read_tuning()
    tiles = {key: value._asdict() for key, value in {**saved.tiles, **found.tiles}.items()}
    whole = {"format_version": FORMAT_VERSION, "tiles": tiles, "fastest": {**saved.fastest, **found.fastest}}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, json.dumps(whole, indent=1))


def choose_tiles(product: str, dtype: jax.typing.DTypeLike, k: int, n: int, activation: str | None = None) -> Tiles:
    if tuned := read_tuning().tiles.get(tuning_key(product, dtype, k, n, activation)):
        return tuned
    kind = cards.device_kind()
    chip = next((_SAME_CHIP.get(name, name) for name in (*_DEFAULTS, *_SAME_CHIP) if cards.is_card(name, kind)), "")
    tiles = _DEFAULTS.get(chip, _ANY_CARD)[min(max(jnp.dtype(dtype).itemsize, 2), 4)]
    if product == "input_grad":  # Each of its steps holds two pairs of operands in shared memory.
        tiles = tiles._replace(depth=max(16, tiles.depth // 2))
    # Unaligned rows, and an activation that is long or masked, need the registers that the widest tiles would take.
    is_unaligned = k % 16 or n % 16
    has_long_end = product in _ACTIVATING and (n % 128 or activation not in _SHORT_ACTIVATIONS)
    columns = min(tiles.columns, 128) if is_unaligned or has_long_end else tiles.columns
    return tiles._replace(columns=columns // _TILES_HELD.get(product, 1))
