"""Tile sizes for the Triton kernels: a table per architecture, overridden by what `moe tune` saved."""

import jax
import jax.numpy as jnp

from moe.ops.cards import device_kind, is_card
from moe.ops.tiling import Tiles
from moe.ops.tuning import read_tuning, tuning_key

# By card and bytes per element. Chosen to compile without register spills, not by timing.
_TABLE = {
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


def choose_tiles(product: str, dtype: jax.typing.DTypeLike, k: int, n: int, activation: str | None = None) -> Tiles:
    if tuned := read_tuning().tiles.get(tuning_key(product, dtype, k, n, activation)):
        return tuned
    kind = device_kind()
    chip = next((_SAME_CHIP.get(name, name) for name in (*_TABLE, *_SAME_CHIP) if is_card(name, kind)), "")
    tiles = _TABLE.get(chip, _ANY_CARD)[min(max(jnp.dtype(dtype).itemsize, 2), 4)]
    if product == "input_grad":  # Each of its steps holds two pairs of operands in shared memory.
        tiles = tiles._replace(depth=max(16, tiles.depth // 2))
    # Unaligned rows, and an activation that is long or masked, need the registers that the widest tiles would take.
    is_unaligned = k % 16 or n % 16
    has_long_end = product in _ACTIVATING and (n % 128 or activation not in _SHORT_ACTIVATIONS)
    columns = min(tiles.columns, 128) if is_unaligned or has_long_end else tiles.columns
    return tiles._replace(columns=columns // _TILES_HELD.get(product, 1))
