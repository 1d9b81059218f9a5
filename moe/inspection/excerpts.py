"""The first tokens of a set, put back together from the windows that cut them apart."""

from collections.abc import Iterator, Sequence

import numpy as np

from moe.data import roles
from moe.data.documents import Rows
from moe.data.sampler import Tokens
from moe.inspection import spelling
from moe.inspection.counts import Choices, Excerpt
from moe.inspection.sets import TokenSet
from moe.sources.text import TextFormat


def _ids_between(tokens: Tokens, start: int, stop: int) -> list[int]:
    return roles.ids_of(tokens[np.arange(max(start, 0), min(stop, len(tokens)))].astype(np.int64)).tolist()


def of_set(
    name: str, token_set: TokenSet, routed: Sequence[tuple[Rows, Choices]], text: TextFormat, count: int
) -> Iterator[Excerpt]:
    """Yields an excerpt for each unbroken passage among the first `count` tokens of `routed`, in the set's order."""
    batches, choices = zip(*routed, strict=True)
    rows = Rows(*map(np.concatenate, zip(*batches, strict=True)))
    choices = Choices(*(np.concatenate(field, axis=1) for field in zip(*choices, strict=True)))
    # Those of the targets, since the input that begins a document is not among the set's tokens.
    offsets = np.concatenate([own.targets for _, own in zip(batches, token_set.offsets(), strict=False)])

    shown = np.argwhere(rows.segment_ids)[:count]
    shown = shown[offsets[*shown.T].argsort()]
    earlier, later = tuple(shown[:-1].T), tuple(shown[1:].T)
    is_gap = (offsets[earlier] + 1 != offsets[later]) | (rows.targets[earlier] != rows.inputs[later])
    context = spelling.LONGEST_CHARACTER - 1
    for passage in np.split(shown, np.flatnonzero(is_gap) + 1):
        row, position = passage.T
        ids = rows.inputs[row, position].tolist()
        start, stop = offsets[*passage[0]] - 1, offsets[*passage[-1]]
        tokens = spelling.of_passage(
            text,
            ids,
            before=_ids_between(token_set.tokens, start - context, start),
            after=_ids_between(token_set.tokens, stop, stop + context),
        )
        yield Excerpt(name, tokens, choices.at(row, position), ids, position.tolist())
