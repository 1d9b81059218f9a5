"""The first tokens of a set, put back together from the windows that cut them apart."""

from collections.abc import Iterator, Sequence

import numpy as np

from moe.data.batch import Batch
from moe.inspection import spelling
from moe.inspection.counts import Choices, Excerpt
from moe.inspection.sets import TokenSet
from moe.sources.text import TextFormat


def of_set(
    name: str, token_set: TokenSet, routed: Sequence[tuple[Batch, Choices]], text: TextFormat, count: int
) -> Iterator[Excerpt]:
    """Yields an excerpt for each unbroken passage among the first `count` tokens of `routed`, in the set's order."""
    batches, choices = zip(*routed, strict=True)
    fields = ((own.tokens, own.targets, own.mask, own.extras["offsets"]) for own in batches)
    inputs, targets, mask, offsets = map(np.concatenate, zip(*fields, strict=True))
    choices = Choices(*(np.concatenate(field, axis=1) for field in zip(*choices, strict=True)))

    shown = np.argwhere(mask)[:count]
    shown = shown[offsets[*shown.T].argsort()]
    earlier, later = tuple(shown[:-1].T), tuple(shown[1:].T)
    is_gap = (offsets[earlier] + 1 != offsets[later]) | (targets[earlier] != inputs[later])
    context = spelling.LONGEST_CHARACTER - 1
    for passage in np.split(shown, np.flatnonzero(is_gap) + 1):
        row, position = passage.T
        ids = inputs[row, position].tolist()
        start, stop = offsets[*passage[0]] - 1, offsets[*passage[-1]]
        tokens = spelling.of_passage(
            text,
            ids,
            before=token_set.ids_between(max(start - context, 0), max(start, 0)),
            after=token_set.ids_between(stop, stop + context),
        )
        yield Excerpt(name, tokens, choices.at(row, position), ids, position.tolist())
