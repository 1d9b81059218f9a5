"""The one value that data hands to training and evaluation, and how examples become one."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped

# Up to seq_len + 1 `tokens`, and optionally as many `weights` and `segment_ids`. Any other array is an extra.
Example = Mapping[str, np.ndarray]
PER_TOKEN = ("tokens", "weights", "segment_ids")


class Examples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Example: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """What an objective is given: one microbatch, over all devices. It unpacks into its first five arrays.

    Attributes:
      tokens: The input ids.
      targets: The token after each of `tokens`.
      weights: How much each target counts. It is zero at padding, and where a chat is not scored. Return a mean by
        these weights, and the trainer weighs each microbatch by their sum.
      segment_ids: The conversations or documents within each row, or None if rows are not packed.
      mask: False at padding, which comes last, or None if there never is any. It keeps padding from the experts.
      extras: The further arrays of the examples of a `data.source`, by name.

    Example:
      def objective(model, batch):
          losses, stats = model.token_losses(batch.tokens, batch.targets, batch.mask, segment_ids=batch.segment_ids)
          return jnp.average(losses, weights=batch.weights), stats, {}
    """

    tokens: Int[Array, "batch seq"]
    targets: Int[Array, "batch seq"]
    weights: Float[Array, "batch seq"]
    segment_ids: Int[Array, "batch seq"] | None
    mask: Bool[Array, "batch seq"] | None = None
    extras: Mapping[str, Shaped[Array, "batch ..."]] = dataclasses.field(default_factory=dict)

    def __iter__(self) -> Iterator[Shaped[Array, "batch seq"] | None]:
        return iter((self.tokens, self.targets, self.weights, self.segment_ids, self.mask))

    def _replace(self, **changes: PyTree) -> "Batch":
        return dataclasses.replace(self, **changes)


def count_tokens(batch: Batch) -> int:
    """Returns how many inputs of a batch on the host are no padding."""
    return batch.tokens.size if batch.mask is None else int(np.count_nonzero(batch.mask))


class Boundary(NamedTuple):
    """The token at which attention starts anew. As an input it `opens` the next document, or else closes its own."""

    token: int
    opens: bool

    def segment_ids(self, tokens: Int[np.ndarray, " seq"]) -> Int[np.ndarray, " seq"]:
        is_boundary = tokens == self.token
        return is_boundary.cumsum() if self.opens else is_boundary.cumsum() - is_boundary


@dataclasses.dataclass(frozen=True)
class Collator:
    """Pads examples into batches that all have the same arrays, so that one program takes them all.

    Attributes:
      has_segments: Some examples bring `segment_ids`. A `boundary` cuts the others into documents.
      is_padded: Some examples are shorter than a row.
      extras: The shape and type of each further array of one example. An example without it gets zeros.
    """

    seq_len: int
    boundary: Boundary | None = None
    has_segments: bool = False
    is_padded: bool = False
    extras: Mapping[str, jax.ShapeDtypeStruct] = dataclasses.field(default_factory=dict)

    @property
    def is_packed(self) -> bool:
        return self.has_segments or self.boundary is not None

    def shapes(self, *batch: int, sharding: jax.sharding.Sharding | None = None) -> Batch:
        """Returns a batch without values, whose arrays have these leading axes."""
        ids, weights, mask = (jax.ShapeDtypeStruct((self.seq_len,), dtype) for dtype in (np.int32, np.float32, bool))
        row = ids, ids, weights, ids if self.is_packed else None, mask if self.is_padded else None, dict(self.extras)
        return Batch(*jax.tree.map(lambda x: jax.ShapeDtypeStruct((*batch, *x.shape), x.dtype, sharding=sharding), row))

    def __call__(self, examples: Sequence[Example], batch_size: int | None = None) -> Batch:
        """Returns a batch on the host. Rows past the examples, up to `batch_size`, are all padding."""
        batch = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self.shapes(batch_size or len(examples)))
        for row, example in enumerate(examples):
            tokens = example["tokens"]
            length = len(tokens) - 1
            batch.tokens[row, :length] = tokens[:-1]
            batch.targets[row, :length] = tokens[1:]
            batch.weights[row, :length] = example["weights"][1:] if "weights" in example else 1
            if self.is_padded:
                batch.mask[row, :length] = True
            if self.is_packed:
                batch.segment_ids[row, :length] = segments = self._segment_ids(example)[:-1]
                batch.segment_ids[row, length:] = segments.max() + 1
            for name in example.keys() & self.extras.keys():
                batch.extras[name][row] = example[name]
        return batch

    def _segment_ids(self, example: Example) -> Int[np.ndarray, " tokens"]:
        if "segment_ids" in example:
            return example["segment_ids"]
        return self.boundary.segment_ids(example["tokens"]) if self.boundary else np.zeros_like(example["tokens"])
