"""A run's data as examples to train on and to evaluate, and as batches of them."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from moe.data import sampler
from moe.data.batch import Batch, Collator, Examples
from moe.data.corpus import Corpus


class Source(NamedTuple):
    """One part of the training data, and its share of the examples that are drawn.

    Attributes:
      tokens: How many it holds, any padding included.
      offset: How many examples it is ahead of where the step and its share would put it.
    """

    key: str
    examples: Examples
    tokens: int
    share: Fraction
    sha256: str
    offset: int = 0


class HeldOut(NamedTuple):
    """A set to evaluate on.

    Attributes:
      tokens: How many it holds, any padding included.
      bytes_per_target: The bytes of its text for each token that is scored, if it has a text.
    """

    examples: Examples
    collate: Collator
    tokens: int
    sha256: str
    bytes_per_target: float | None = None

    def indices(self, most_tokens: int | None) -> Int[np.ndarray, " examples"]:
        """Returns the examples to evaluate, evenly spread."""
        count = available = len(self.examples)
        if most_tokens:
            count = min(available, max(1, most_tokens // self.collate.seq_len))
        return np.arange(count) * available // max(count, 1)

    def batches(self, batch_size: int, most_tokens: int | None) -> Iterator[Batch]:
        """Yields the same batches every time, on the host. The last is filled up with padding."""
        indices = self.indices(most_tokens).tolist()
        for first in range(0, len(indices), batch_size):
            yield self.collate([self.examples[index] for index in indices[first : first + batch_size]], batch_size)


@dataclasses.dataclass(frozen=True)
class Dataset:
    """All the data of a run.

    Attributes:
      collate: Makes the training batches, and knows their shapes.
      sha256: Identifies the sources and their shares.
      corpus: The files among them, if any.
    """

    sources: Sequence[Source]
    collate: Collator
    held_out: HeldOut
    val_sets: dict[str, HeldOut]
    sha256: str
    tokenizer_file: Path | None = None
    corpus: Corpus | None = None

    @property
    def hashes(self) -> dict[str, str]:
        return {"sha256": self.sha256, "held_out_sha256": self.held_out.sha256}

    @property
    def tokens(self) -> int:
        return sum(source.tokens for source in self.sources)

    @property
    def packings(self) -> set[bool]:
        """Whether attention gets segments, in training and in each evaluation."""
        return {self.collate.is_packed, *(own.collate.is_packed for own in (self.held_out, *self.val_sets.values()))}

    def batch(self, step: int, seed: int, shapes: Batch) -> Batch:
        """Returns a step's microbatches, laid out as `shapes` are. A process reads only what its own devices get."""
        microbatches, size = shapes.tokens.shape[:2]
        shares = [source.share for source in self.sources]
        draws = np.reshape(sampler.turns(shares, (step - 1) * microbatches * size, microbatches * size), (-1, size, 2))

        @functools.cache
        def read(first: int, end: int) -> list[np.ndarray]:
            examples = []
            for number, drawn in draws[:, first:end].reshape(-1, 2).tolist():
                source = self.sources[number]
                examples.append(
                    source.examples[sampler.shuffled_index(drawn + source.offset, len(source.examples), seed)]
                )
            return [x.reshape(microbatches, end - first, *x.shape[1:]) for x in jax.tree.leaves(self.collate(examples))]

        def place(leaf: int, like: jax.ShapeDtypeStruct) -> jax.Array:
            def rows(part: tuple[slice, ...] | None) -> np.ndarray:
                assert part is not None
                return read(*part[1].indices(size)[:2])[leaf]

            return jax.make_array_from_callback(like.shape, like.sharding, rows)

        leaves, structure = jax.tree.flatten(shapes)
        return jax.tree.unflatten(structure, [place(*numbered) for numbered in enumerate(leaves)])
