"""The sets of an inspection: their batches, and where in the set each token of a batch comes from."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from moe.config.schema import Config
from moe.data.corpus import HeldOut
from moe.data.documents import Documents, Rows
from moe.data.sampler import Tokens
from moe.evaluation.held_out import held_out_batches


class TokenSet(NamedTuple):
    """`offsets` gives the same batches as `batches`, with each token's index in `tokens` in place of its id."""

    tokens: Tokens
    batches: Callable[[], Iterator[Rows]]
    offsets: Callable[[], Iterator[Rows]]


class _Offsets:
    """`np.arange(length)`, without its memory."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: slice | Int[np.ndarray, "..."]) -> Int[np.ndarray, "..."] | range:
        return range(self._length)[index] if isinstance(index, slice) else index


class _DocumentOffsets(Documents):
    def tokens(self) -> _Offsets:  # type: ignore[override]
        return _Offsets(int(self.lengths.sum()))


def of_documents(documents: Documents, batches: Callable[[Documents], Iterator[Rows]]) -> TokenSet:
    offsets = _DocumentOffsets(*documents)
    return TokenSet(documents.tokens(), functools.partial(batches, documents), functools.partial(batches, offsets))


def of_held_out(held_out: HeldOut, config: Config) -> TokenSet:
    offsets = held_out._replace(tokens=_Offsets(len(held_out.tokens)))  # type: ignore[arg-type]
    return TokenSet(
        held_out.tokens,
        functools.partial(held_out_batches, held_out, config),
        functools.partial(held_out_batches, offsets, config),
    )
