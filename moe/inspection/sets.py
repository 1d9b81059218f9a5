"""The sets of an inspection: their batches, and the tokens around any of them."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from moe.data import roles
from moe.data.batch import Batch
from moe.data.dataset import HeldOut
from moe.data.documents import Documents


class TokenSet(NamedTuple):
    """The batches have the extra `offsets`: each target's place in the set, as `ids_between` counts."""

    batches: Callable[[], Iterator[Batch]]
    ids_between: Callable[[int, int], list[int]]


def of_documents(documents: Documents, batches: Callable[[Documents], Iterator[Batch]]) -> TokenSet:
    def ids_between(start: int, stop: int) -> list[int]:
        return roles.ids_of(documents.tokens()[start:stop].astype(np.int64)).tolist()

    return TokenSet(functools.partial(batches, documents), ids_between)


def of_held_out(held_out: HeldOut, batch_size: int, most_tokens: int | None) -> TokenSet:
    seq_len = held_out.collate.seq_len

    def batches() -> Iterator[Batch]:
        indices = held_out.indices(most_tokens)
        by_batch = np.pad(indices, (0, -len(indices) % batch_size)).reshape(-1, batch_size, 1)
        for batch, own in zip(held_out.batches(batch_size, most_tokens), by_batch, strict=True):
            yield batch._replace(extras={"offsets": own * seq_len + np.arange(1, seq_len + 1)})

    def ids_between(start: int, stop: int) -> list[int]:
        places = (divmod(offset, seq_len) for offset in range(start, min(stop, len(held_out.examples) * seq_len)))
        return [
            id_ for index, place in places for id_ in held_out.examples[index]["tokens"][place : place + 1].tolist()
        ]

    return TokenSet(batches, ids_between)
