"""Gathering rows into shared memory while other work goes on.

Hopper's copy engine moves only boxes, so each thread of a warpgroup copies 16 bytes at a time with `cp.async`. Pallas
has no call for that, and its interpreter cannot run what is written here in MLIR. So all the arithmetic is in `copies`,
which NumPy can evaluate too.
"""

from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Ref
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, nvvm
from jaxtyping import Array, Float, Int

from moe.ops.tiling import Index

Number = TypeVar("Number", np.ndarray, mgpu.FragmentedArray)  # An int32 for each thread.

THREADS = 128  # Of a warpgroup.
CHUNK_BYTES, CHUNK = 16, 8  # What one copy moves, in bytes and in half-precision elements.
MOST_ELEMENTS = CHUNK << 31  # Of a matrix, since chunks are counted in int32.
# Tensor cores read blocks of 8 rows by 8 chunks, in which chunk c of row r lies at place c ^ r.
_SIDE = 8
SWIZZLED = (plgpu.TilingTransform((_SIDE, _SIDE * CHUNK)), plgpu.SwizzleTransform(_SIDE * CHUNK_BYTES))


class Gathered(NamedTuple):
    """`matrix[order]`, with a row of zeros wherever `order` is negative."""

    matrix: Float[Array, "tokens width"]
    order: Int[Array, " rows"]

    @property
    def shape(self) -> tuple[int, int]:
        return self.order.shape[0], self.matrix.shape[1]

    @property
    def dtype(self) -> jnp.dtype:
        return self.matrix.dtype


class Copy(NamedTuple, Generic[Number]):
    """From the `source`-th chunk of the matrix to the `target`-th of the buffer. Bytes past `size` become zeros."""

    source: Number
    target: Number
    size: Number


def copies(
    thread: Number,
    corner: tuple[Number, Number],
    shape: tuple[int, int],
    matrix_width: int,
    read_order: Callable[[Number], Number],
    where: Callable[[Number, int, int], Number],
) -> Iterator[Copy[Number]]:
    """Yields a thread's share of the window of `shape` at `corner`. Eight neighbours read 128 consecutive bytes."""
    first_row, first_column = corner
    blocks_across, rows_at_once = shape[1] // (_SIDE * CHUNK), THREADS // _SIDE
    row, chunk = thread // _SIDE, thread % _SIDE
    block, row_in_block = row // _SIDE * blocks_across, row % _SIDE
    target = (block * _SIDE + row_in_block) * _SIDE + (chunk ^ row_in_block)
    for down in range(0, shape[0], rows_at_once):
        token = read_order(first_row + row + down)
        is_real = where(token >= 0, 1, 0)
        source = is_real * token * (matrix_width // CHUNK) + first_column // CHUNK + chunk
        for across in range(blocks_across):
            blocks_on = down // _SIDE * blocks_across + across
            yield Copy(source + across * _SIDE, target + blocks_on * _SIDE * _SIDE, is_real * CHUNK_BYTES)


def _issue(
    _: mgpu.LaunchContext,
    matrix: ir.Value,
    order: ir.Value,
    row: mgpu.FragmentedArray,
    column: mgpu.FragmentedArray,
    buffer: ir.Value,
) -> None:
    int32 = ir.IntegerType.get_signless(32)
    chunk_type = ir.VectorType.get((CHUNK_BYTES // 4,), int32)
    in_device_memory = llvm.PointerType.get(address_space=1)

    def number(value: ir.Value) -> mgpu.FragmentedArray:
        return mgpu.FragmentedArray.splat(value, (), is_signed=True)

    def address(ref: ir.Value, index: mgpu.FragmentedArray, unit: ir.Type) -> ir.Value:
        return mgpu.utils.getelementptr(mgpu.utils.memref_ptr(ref), [index.registers.item()], unit)

    def read_order(index: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        return number(llvm.load(int32, llvm.addrspacecast(in_device_memory, address(order, index, int32))))

    def where(condition: mgpu.FragmentedArray, yes: int, no: int) -> mgpu.FragmentedArray:
        return condition.select(number(mgpu.c(yes, int32)), number(mgpu.c(no, int32)))

    blocks_down, blocks_across, block_rows, block_columns = ir.MemRefType(buffer.type).shape
    shape = blocks_down * block_rows, blocks_across * block_columns
    thread = number(mgpu.utils.thread_idx()) % THREADS
    # As a list, so that all of the order is read before the first copy, and the reads overlap.
    for copy in list(copies(thread, (row, column), shape, ir.MemRefType(matrix.type).shape[1], read_order, where)):
        nvvm.cp_async_shared_global(
            address(buffer, copy.target, chunk_type),
            llvm.addrspacecast(in_device_memory, address(matrix, copy.source, chunk_type)),
            CHUNK_BYTES,
            nvvm.LoadCacheModifierKind.CG,
            cp_size=copy.size.registers.item(),
        )


def start(rows: Gathered, corner: tuple[Index, Index], buffer: Ref, interpret: bool) -> None:
    """Starts to fill `buffer` with the window of `rows` at `corner`."""
    if interpret:
        order = rows.order[pl.ds(corner[0], buffer.shape[0])]
        columns = rows.matrix[:, pl.ds(corner[1], buffer.shape[1])]
        buffer[...] = jnp.where(order[:, None] >= 0, columns[order], 0)
        return
    # JAX 0.11 cannot be told that a reference is only read, and later versions must be.
    read_only = plgpu.RefType(**{"write": False} if hasattr(plgpu.RefType, "write") else {})
    scalar = plgpu.Layout.WG_SPLAT
    issue = plgpu.inline_mgpu(arg_types=(read_only, read_only, scalar, scalar, plgpu.RefType(SWIZZLED)))(_issue)
    issue(*rows, *map(jnp.int32, corner), buffer)


def finish_all_but(steps: int, interpret: bool) -> None:
    """Ends a step, and lets tensor cores see what was gathered before the last `steps`."""

    def wait(_: mgpu.LaunchContext) -> None:
        nvvm.cp_async_commit_group()
        nvvm.cp_async_wait_group(steps)

    if not interpret:
        plgpu.inline_mgpu()(wait)()
    plgpu.commit_smem()
