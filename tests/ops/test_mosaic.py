"""What the interpreter cannot check of the Hopper kernels' gather, and their padded layout."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe.errors import UsageError
from moe.ops.mosaic import gather, products
from moe.ops.mosaic.layout import Layout, padded_shape


def as_tensor_cores_read(memory, rows, columns):
    """Blocks of 8 x 64 lie row by row. The 128-byte swizzle of the PTX ISA flips address bits 4-6 by bits 7-9."""
    row, column = np.indices((rows, columns))
    address = 1024 * (row // 8 * (columns // 64) + column // 64) + 128 * (row % 8) + 2 * (column % 64)
    address ^= (address >> 3) & 0b111_0000
    return memory.view(np.uint16)[address // 2]


@pytest.mark.parametrize("shape", [(128, 64), (64, 128), (64, 256)], ids=str)
@given(seed=st.integers(0, 1000), width=st.sampled_from([256, 384, 1536]))
def test_the_threads_copies_fill_a_swizzled_buffer_once(shape, seed, width):
    rng, (rows, columns) = np.random.default_rng(seed), shape
    matrix = rng.integers(1, 1 << 16, (50, width), np.uint16)
    order = np.where(rng.random(512) < 0.8, rng.integers(0, 50, 512), -1).astype(np.int32)
    row, column = 64 * rng.integers(0, 7), 64 * rng.integers(0, (width - columns) // 64 + 1)

    source = matrix.view(np.uint8).reshape(-1, 16)
    memory, writes = np.zeros((rows * columns // 8, 16), np.uint8), np.zeros(rows * columns // 8, int)
    for copy in gather.copies(np.arange(128, dtype=np.int32), (row, column), shape, width, order.take, np.where):
        assert ((copy.source >= 0) & (copy.source < len(source))).all()
        memory[copy.target] = source[copy.source] * (np.arange(16) < copy.size[:, None])
        np.add.at(writes, copy.target, 1)

    tokens = order[row : row + rows, None]
    want = np.where(tokens >= 0, matrix[tokens[:, 0], column : column + columns], 0)
    np.testing.assert_array_equal(as_tensor_cores_read(memory.ravel(), rows, columns), want)
    assert (writes == 1).all()


def test_the_last_row_of_the_largest_matrix_is_within_int32(monkeypatch):
    width, zero = 1 << 14, np.int32(0)
    last = np.full(128, gather.MOST_ELEMENTS // width - 1, np.int32)
    corner = zero, np.int32(width - 64)
    found = gather.copies(np.arange(128, dtype=np.int32), corner, (128, 64), width, last.take, np.where)
    assert max(int(copy.source.max()) for copy in found) == 2**31 - 1

    monkeypatch.setattr(products, "MOST_ELEMENTS", 255)
    with pytest.raises(UsageError, match=r"at most 255 elements, got \[2, 128\]"):
        products.gathered(jnp.ones((2, 100)), jnp.zeros(128, int))


@given(cuts=st.lists(st.integers(0, 700), min_size=6, max_size=6))
def test_each_group_starts_a_tile_of_its_own(cuts):
    sizes = np.diff([0, *sorted(cuts)])
    layout = Layout.of(jnp.asarray(sizes), 700)
    rows, groups = [], []
    for group, size in enumerate(sizes):
        rows += [*range(sum(sizes[:group]), sum(sizes[: group + 1])), *[-1] * (-size % 128)]
        groups += [group] * -(-size // 128)
    padded_rows, _ = padded_shape((700, 1), 6)
    assert layout.source_row.tolist() == rows + [-1] * (padded_rows - len(rows))
    assert layout.group_of_tile[: len(groups)].tolist() == groups
    assert layout.padded_row(jnp.arange(700))[: sum(sizes)].tolist() == np.flatnonzero(np.array(rows) >= 0).tolist()


def test_a_few_rows_among_many_groups_take_few_tiles():
    assert padded_shape((3, 130), 128) == (3 * 128, 256)
