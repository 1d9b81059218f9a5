"""Reading and writing tiles that may reach past the end of an array, or of a group's rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu
from jaxtyping import Array, Bool, Float, Int

from moe.ops.tiling import Index

Ref = Array | jax.Ref  # The same trees hold arrays outside a kernel, and references inside.
Shape = tuple[int, int]


def _span(start: Index, size: int) -> Int[Array, " size"]:
    return start + jnp.arange(size, dtype=jnp.int32)


def _read(ref: Ref, index: tuple, mask: Bool[Array, "..."] | None) -> Array:
    return plgpu.load(ref.at[index], mask=mask, other=None if mask is None else 0)  # type: ignore[arg-type]


def _mask(ref: Ref, row: Index, column: Index, shape: Shape, row_end: Index | None) -> Bool[Array, "h w"] | None:
    """Axes that tiles divide get no mask, which keeps accesses vectorised."""
    height, width = shape
    rows, columns = ref.shape[-2:]
    mask = None
    if row_end is not None or rows % height:
        mask = (_span(row, height) < (rows if row_end is None else row_end))[:, None]
    if columns % width:
        inside = (_span(column, width) < columns)[None, :]
        mask = inside if mask is None else mask & inside
    return None if mask is None else jnp.broadcast_to(mask, shape)


def load(ref: Ref, corner: tuple[Index, ...], shape: Shape, row_end: Index | None = None) -> Float[Array, "h w"]:
    """A tile of the last two axes, with zeros outside."""
    *group, row, column = corner
    window = *group, pl.ds(row, shape[0]), pl.ds(column, shape[1])
    return _read(ref, window, _mask(ref, row, column, shape, row_end))


def store(ref: Ref, corner: tuple[Index, ...], value: Float[Array, "h w"], row_end: Index | None = None) -> None:
    *group, row, column = corner
    height, width = value.shape
    window = ref.at[*group, pl.ds(row, height), pl.ds(column, width)]
    mask = _mask(ref, row, column, (height, width), row_end)
    plgpu.store(window, value.astype(ref.dtype), mask=mask)  # type: ignore[arg-type]


def load_vector(ref: Ref, corner: tuple[Index, ...], size: int, end: Index) -> Array:
    """A run of the last axis, with zeros from `end` on."""
    *group, start = corner
    return _read(ref, (*group, pl.ds(start, size)), _span(start, size) < end)


class Rows(NamedTuple):
    """`matrix[order]`, gathered as it is read."""

    matrix: Float[Array, "tokens width"]
    order: Int[Array, " rows"] | None = None  # None: the rows are in order already.

    @property
    def length(self) -> int:
        return (self.matrix if self.order is None else self.order).shape[0]

    @property
    def width(self) -> int:
        return self.matrix.shape[1]

    def tokens(self, start: Index, end: Index, height: int) -> Int[Array, " height"] | None:
        """What `read` gathers for these rows."""
        return None if self.order is None else load_vector(self.order, (start,), height, end)

    def read(
        self, tokens: Int[Array, " h"] | None, corner: tuple[Index, Index], shape: Shape, end: Index
    ) -> Float[Array, "h w"]:
        if tokens is None:
            return load(self.matrix, corner, shape, end)
        window = tokens[:, None], _span(corner[1], shape[1])[None, :]
        return _read(self.matrix, window, _mask(self.matrix, *corner, shape, end))
