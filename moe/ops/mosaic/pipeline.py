"""The one kernel behind every Hopper product: persistent, with a producer warpgroup and two consumers.

A block of threads stays on each multiprocessor and takes every n-th tile of the result. Its producer copies operands
into a ring of stages in shared memory, running ahead across tiles, and its consumers multiply them on tensor cores.
A consumer's registers hold 128 x 128 totals. So the two share a tile of 256 columns, which reads the least. Tiles of
128 they take in turns, and then one multiplies while the other writes its results.
"""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Ref, lax
from jax.custom_batching import sequential_vmap
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int, PyTree

from moe.ops import cards
from moe.ops.mosaic import gather
from moe.ops.mosaic.gather import SWIZZLED, Gathered
from moe.ops.mosaic.layout import TILE
from moe.ops.tiling import Index, loop
from moe.ops.varying import shaped_like

DEPTH = 64  # How many terms of the sum one stage holds.
BLOCK = 64  # Results leave in squares of this side.
_CONSUMERS = 2
_RING_BYTES = 192 << 10  # With two squares for each consumer, all but 3 KiB of a multiprocessor's shared memory.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232
_INTERPRETED_CORES = 2

Operand = Array | Gathered  # With three axes, it has a matrix for each group.


class Tile(NamedTuple):
    """A tile of the result, and the stretch of the operands that is summed over."""

    group: Index
    row: Index
    column: Index
    first: Index
    steps: Index


class Schedule(Protocol):
    """A pytree whose arrays become references in the kernel."""

    def count(self) -> Index: ...

    def tile(self, index: Int[Array, ""]) -> Tile: ...


class Term(NamedTuple):
    """`left` times each of `rights`. The terms of a product add up."""

    left: Operand
    rights: list[Operand]


@dataclasses.dataclass(frozen=True)
class Block:
    """A square of the result, in a consumer's registers: a total for each right operand."""

    totals: list[Float[Array, "BLOCK BLOCK"]]
    group: Index
    row: Index
    column: Index
    staging: Iterator[Ref]

    def _window(self, ref: Ref) -> Ref:
        group = [self.group] if ref.ndim == 3 else []
        return ref.at[*group, _span(self.row, BLOCK), _span(self.column, BLOCK)]

    def load(self, ref: Ref) -> Float[Array, "BLOCK BLOCK"]:
        return _read(self._window(ref), plgpu.Layout.WGMMA)

    def per_row(self, ref: Ref) -> Float[Array, "BLOCK BLOCK"]:
        return _broadcast(ref.at[_span(self.row, BLOCK)], axis=0)

    def per_column(self, ref: Ref) -> Float[Array, "BLOCK BLOCK"]:
        """Returns the block's columns of its group's row in `ref`."""
        return _broadcast(ref.at[self.group, _span(self.column, BLOCK)], axis=1)

    def store(self, ref: Ref, value: Float[Array, "BLOCK BLOCK"]) -> None:
        buffer = next(self.staging)
        plgpu.wait_smem_to_gmem(1, wait_read_only=True)  # The other buffer may still be on its way.
        buffer[...] = value.astype(ref.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, self._window(ref))

    def store_row_sums(self, ref: Ref, value: Float[Array, "BLOCK BLOCK"]) -> None:
        """Stores the sums in this block of columns' own row of `ref`. Atomic sums would differ from run to run."""
        ref[lax.div(self.column, jnp.int32(BLOCK)), _span(self.row, BLOCK)] = value.sum(1)


def _span(start: Index, size: int) -> pl.Slice:
    return pl.Slice(start if isinstance(start, int) else pl.multiple_of(start, BLOCK), size)


def _read(ref: Ref, layout: plgpu.Layout) -> Float[Array, "..."]:
    """Reads from device memory straight into the registers that need it."""
    whole = [()] if jax.__version_info__ < (0, 11) else []  # Its `load` still takes an index.
    return plgpu.load(ref, *whole, layout=layout, optimized=False).astype(jnp.float32)


def _broadcast(vector: Ref, axis: int) -> Float[Array, "BLOCK BLOCK"]:
    return lax.broadcast_in_dim(_read(vector, plgpu.Layout.WGMMA.reduce(1 - axis)), (BLOCK, BLOCK), (axis,))


@dataclasses.dataclass(frozen=True)
class Product:
    """What a kernel computes, apart from its arrays.

    Attributes:
      columns: Of a tile, for each right operand. Together they have 128 or 256.
      finish: `(block, *options, extras, results)`, which stores what becomes of the totals.
    """

    name: str
    columns: int
    transpose_left: bool
    transpose_right: bool
    finish: Callable[..., None]
    options: tuple[object, ...] = ()


class _Shared(NamedTuple):
    """What lies in shared memory."""

    left: Ref
    rights: list[Ref]
    staging: Ref
    full: Ref  # A barrier for each team and stage: whoever waits on one must see every use of it.
    empty: Ref


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """The kernel's body. A team is the consumers that work on one tile. A step is the filling or use of one stage."""

    product: Product
    schedule: Schedule
    terms: list[Term]
    cores: int
    interpret: bool

    @property
    def width(self) -> int:
        return self.product.columns * len(self.terms[0].rights)

    @property
    def team_size(self) -> int:
        return self.width // TILE

    @property
    def teams(self) -> int:
        return _CONSUMERS // self.team_size

    @property
    def stages(self) -> int:
        return _RING_BYTES // ((TILE + self.width) * DEPTH * self.terms[0].left.dtype.itemsize)

    @property
    def gathered(self) -> list[bool]:
        left, rights = self.terms[0]
        return [isinstance(operand, Gathered) for operand in (left, *rights)]

    @property
    def lag(self) -> int:
        """How many later steps start before a step's gather is waited for. From `stages - 1` on it would deadlock."""
        return self.stages // 2 - 1

    def shared_types(self) -> _Shared:
        buffers = functools.partial(plgpu.SMEM, dtype=self.terms[0].left.dtype, transforms=SWIZZLED)
        left = (DEPTH, TILE) if self.product.transpose_left else (TILE, DEPTH)
        right = (self.product.columns, DEPTH) if self.product.transpose_right else (DEPTH, self.product.columns)
        # The copy engine arrives for each operand that it brings, and the producer once for all that it gathers.
        arrivals = self.gathered.count(False) + any(self.gathered)
        return _Shared(
            left=buffers((self.stages, *left)),
            rights=[buffers((self.stages, *right)) for _ in self.terms[0].rights],
            staging=buffers((_CONSUMERS, 2, BLOCK, BLOCK)),
            full=plgpu.Barrier(num_arrivals=arrivals, num_barriers=self.teams * self.stages),
            empty=plgpu.Barrier(num_arrivals=self.team_size, num_barriers=self.stages),
        )

    def _stage(self, step: Index) -> Int[Array, ""]:
        return lax.rem(step, jnp.int32(self.stages))

    def _full(self, shared: _Shared, team: Index, step: Index) -> Ref:
        return shared.full.at[team * self.stages + self._stage(step)]

    def _empty(self, shared: _Shared, step: Index) -> Ref:
        return shared.empty.at[self._stage(step)]

    def _fold_tiles(self, visit: Callable[[Tile, Array, PyTree], PyTree], carry: PyTree) -> PyTree:
        """Folds `visit` over this core's tiles, with the team that each belongs to."""
        core = lax.axis_index("core")
        count = lax.div(self.schedule.count() - core + self.cores - 1, jnp.int32(self.cores))

        def one(turn: Array, carry: PyTree) -> PyTree:
            return visit(self.schedule.tile(core + turn * self.cores), lax.rem(turn, jnp.int32(self.teams)), carry)

        return loop(count, one, carry)

    def _load(self, operand: Operand, tile: Tile, corner: tuple[Index, Index], buffer: Ref, full: Ref) -> None:
        if isinstance(operand, Gathered):
            gather.start(operand, corner, buffer, self.interpret)
        else:
            group = [tile.group] if operand.ndim == 3 else []
            plgpu.copy_gmem_to_smem(operand.at[*group, *map(_span, corner, buffer.shape)], buffer, full)

    def _announce_gather(self, shared: _Shared, step: Array, history: Array, back: int) -> None:
        """Signals the gather of step `step - back`. Bit i of `history` is the team of step `step - i`."""

        @pl.when(step >= back)
        def _() -> None:
            plgpu.barrier_arrive(self._full(shared, (history >> back) & 1, step - back))

    def produce(self, shared: _Shared) -> None:
        plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")

        def fill(term: Term, tile: Tile, team: Array, index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            step, history = carry
            stage, full = self._stage(step), self._full(shared, team, step)
            depth = tile.first + index * DEPTH
            left = (depth, tile.row) if self.product.transpose_left else (tile.row, depth)
            right = (tile.column, depth) if self.product.transpose_right else (depth, tile.column)
            pl.when(step >= self.stages)(lambda: plgpu.barrier_wait(self._empty(shared, step)))
            for operand, buffers in zip(term.rights, shared.rights, strict=True):
                self._load(operand, tile, right, buffers.at[stage], full)
            self._load(term.left, tile, left, shared.left.at[stage], full)
            history = (history << 1) | team
            if any(self.gathered):
                gather.finish_all_but(self.lag, self.interpret)
                self._announce_gather(shared, step, history, self.lag)
            return step + 1, history

        def fill_tile(tile: Tile, team: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            for term in self.terms:
                carry = loop(tile.steps, functools.partial(fill, term, tile, team), carry)
            return carry

        steps, history = self._fold_tiles(fill_tile, (jnp.int32(0), jnp.int32(0)))
        if any(self.gathered):
            gather.finish_all_but(0, self.interpret)
            for back in reversed(range(self.lag)):
                self._announce_gather(shared, steps - 1, history, back)
        # No barrier may be left with an arrival that nobody saw.
        pl.loop(jnp.maximum(steps - self.stages, 0), steps)(lambda step: plgpu.barrier_wait(self._empty(shared, step)))

    def _multiply(self, shared: _Shared, team: Array, rows: pl.Slice, start: Array, steps: Index) -> list[Array]:
        def accumulate(*totals: Ref) -> list[Array]:
            def one(index: Array, _: None) -> None:
                step = start + index
                stage = self._stage(step)
                left = shared.left.at[stage]
                left = left.at[:, rows].transpose((1, 0)) if self.product.transpose_left else left.at[rows]
                plgpu.barrier_wait(self._full(shared, team, step))
                for total, buffers in zip(totals, shared.rights, strict=True):
                    right = buffers.at[stage]
                    plgpu.wgmma(total, left, right.transpose((1, 0)) if self.product.transpose_right else right)
                # This step's products stay in flight, so it is the stage before that is free.
                plgpu.wgmma_wait(len(totals))
                pl.when(index > 0)(lambda: plgpu.barrier_arrive(self._empty(shared, step - 1)))

            loop(steps, one, None)
            return [total[...] for total in totals]

        totals = pl.run_scoped(accumulate, *(plgpu.ACC((rows.size, self.product.columns)) for _ in shared.rights))
        pl.when(steps > 0)(lambda: plgpu.barrier_arrive(self._empty(shared, start + steps - 1)))
        return totals

    def consume(self, shared: _Shared, finish: Callable[[Block], None]) -> None:
        plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
        consumer = lax.axis_index("warpgroup")
        height = TILE // self.team_size
        my_team, my_row = (jnp.int32(0), consumer * height) if self.teams == 1 else (consumer, 0)

        def take_tile(tile: Tile, team: Array, start: Array) -> Array:
            steps = tile.steps * len(self.terms)

            @pl.when(team == my_team)
            def _() -> None:
                totals = self._multiply(shared, team, _span(my_row, height), start, steps)
                # The blocks are even in number, so the next tile starts with the right buffer too.
                staging = itertools.cycle(shared.staging.at[consumer, turn] for turn in range(2))
                for row, column in itertools.product(range(0, height, BLOCK), range(0, self.product.columns, BLOCK)):
                    squares = [total[row : row + BLOCK, column : column + BLOCK] for total in totals]
                    finish(Block(squares, tile.group, tile.row + my_row + row, tile.column + column, staging))

            return start + steps

        self._fold_tiles(take_tile, jnp.int32(0))
        plgpu.wait_smem_to_gmem(0)


Shapes = tuple[tuple[tuple[int, ...], jnp.dtype], ...]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _launch(product: Product, shapes: Shapes, cores: int, interpret: bool, operands: PyTree) -> list[Array]:
    leaves, structure = jax.tree.flatten(operands)
    schedule, terms, _ = operands

    def body(*refs: PyTree) -> None:
        schedule, terms, extras = jax.tree.unflatten(structure, refs[: len(leaves)])
        *results, shared = refs[len(leaves) :]
        kernel = _Kernel(product, schedule, terms, cores, interpret)

        def finish(block: Block) -> None:
            product.finish(block, *product.options, extras, results)

        is_consumer = lax.axis_index("warpgroup") < _CONSUMERS
        lax.cond(is_consumer, lambda: kernel.consume(shared, finish), lambda: kernel.produce(shared))

    call = plgpu.kernel(
        body,
        out_type=[shaped_like(leaves[0], shape, dtype) for shape, dtype in shapes],
        scratch_types=[_Kernel(product, schedule, terms, cores, interpret).shared_types()],
        grid=(cores,),
        grid_names=("core",),
        num_threads=_CONSUMERS + 1,
        thread_name="warpgroup",
        kernel_name=product.name,
        compiler_params=plgpu.CompilerParams(
            approx_math=True, reduction_scratch_bytes=0, lowering_semantics=plgpu.LoweringSemantics.Warpgroup
        ),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
    )
    return list(call(*leaves))


_interpreter = threading.Lock()  # Its state is global.


def _interpret(product: Product, shapes: Shapes, operands: PyTree) -> list[Array]:
    with _interpreter:
        return jax.block_until_ready(_launch(product, shapes, _INTERPRETED_CORES, True, operands))


def run(
    product: Product, schedule: Schedule, terms: list[Term], extras: PyTree, shapes: Shapes, interpret: bool
) -> list[Array]:
    """Launches the kernel for results of `shapes`. Whatever no tile covers may hold anything."""
    operands = schedule, terms, extras
    if not interpret:
        return sequential_vmap(functools.partial(_launch, product, shapes, cards.multiprocessors(), False))(operands)
    # The interpreter has ordered effects, which remat and meshes refuse. Behind a callback it is a pure function.
    results = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
    return jax.pure_callback(
        functools.partial(_interpret, product, shapes), results, operands, vmap_method="sequential"
    )
