"""Compiling a model's repeating blocks once, as a loop."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from moe.model.block import Block, ForTheLayer, Hidden, Tokens
from moe.routing.stats import Stats

Call = Callable[[Block, Hidden, Tokens, ForTheLayer], tuple[Hidden, list[Stats]]]
Stage = Callable[[Hidden, Tokens], tuple[Hidden, list[Stats]]]
_Blocks = Sequence[tuple[Block, ForTheLayer]]


class _Repeats(NamedTuple):
    start: int
    end: int
    period: int

    @property
    def saved(self) -> int:
        """The blocks that a loop need not compile."""
        return max(0, self.end - self.start - self.period)


def stages(call: Call, blocks: _Blocks, *, scan: bool) -> list[Stage]:
    """One for each block. With `scan`, those that repeat are one."""
    found: list[Stage] = [functools.partial(call, block, own=own) for block, own in blocks]  # type: ignore[call-arg]
    if scan and (repeats := _repeats(blocks)).saved:
        looped = slice(repeats.start, repeats.end)
        found[looped] = [functools.partial(_in_a_loop, call, blocks[looped], repeats.period)]
    return found


def _in_a_loop(call: Call, blocks: _Blocks, period: int, x: Hidden, tokens: Tokens) -> tuple[Hidden, list[Stats]]:
    """Stacking the blocks' weights costs a copy of those."""

    def one_round(x: Hidden, blocks: _Blocks) -> tuple[Hidden, list[Stats]]:
        stats = []
        for block, own in blocks:
            x, new = call(block, x, tokens, own)
            stats += new
        return x, stats

    rounds = [blocks[first : first + period] for first in range(0, len(blocks), period)]
    x, stats = jax.lax.scan(one_round, x, jax.tree.map(lambda *leaves: jnp.stack(leaves), *rounds))
    return x, [jax.tree.map(operator.itemgetter(index), own) for index in range(len(rounds)) for own in stats]


def _repeats(blocks: _Blocks) -> _Repeats:
    """The run of repeating blocks that leaves the fewest to compile."""
    forms = [(jax.tree.structure(block), [jnp.shape(x) for x in jax.tree.leaves(block)]) for block in blocks]
    kinds = [forms.index(form) for form in forms]
    best = _Repeats(0, 0, 1)
    for period in range(1, len(kinds) // 2 + 1):
        start = 0
        for end in range(period + 1, len(kinds) + 1):
            if kinds[end - 1] != kinds[end - 1 - period]:
                start = end - period
            found = _Repeats(start, end, period)
            if (end - start) % period == 0 and found.saved > best.saved:
                best = found
    return best
