"""Sequences of examples: the windows of a corpus, what a user's function returns, and parts and joins of either."""

import bisect
import hashlib
import itertools
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jaxtyping import Int

from moe.data import roles
from moe.data.batch import PER_TOKEN, Example, Examples
from moe.data.prepared import Tokens
from moe.errors import UsageError

HASHED = 256  # Examples of a user's, evenly spread. Reading all could take hours.
_DRAWN_AT_ONCE = 1 << 22


class Windows:
    """A corpus's tokens as examples of `seq_len + 1`. Each begins with the last token of the one before.

    Args:
      unscored: An id that does not count as a target.
    """

    def __init__(self, tokens: Tokens, seq_len: int, unscored: int | None = None) -> None:
        self._tokens = tokens
        self._seq_len = seq_len
        self._unscored = unscored

    def __len__(self) -> int:
        return max(0, (len(self._tokens) - 1) // self._seq_len)

    def __getitem__(self, index: int) -> Example:
        first = index * self._seq_len
        window = self._tokens[np.arange(first, first + self._seq_len + 1)].astype(np.int32)
        return roles.as_example(window, self._unscored)


class Checked:
    """What a user's function returned, with each example checked as it is read.

    Attributes:
      extras: The shape and type of each further array of an example. Text is left behind.
      has_segments: The examples bring `segment_ids`.
    """

    def __init__(self, given: object, name: str, seq_len: int, vocab_size: int) -> None:
        if isinstance(given, Mapping | str) or not (hasattr(given, "__len__") and hasattr(given, "__getitem__")):
            raise UsageError(f"{name} must be examples with a length and an index, such as a list; got {given!r:.60}.")
        self._given: Sequence[object] = given  # type: ignore[assignment]
        self._name = name
        self._seq_len = seq_len
        self._vocab_size = vocab_size
        if not len(self):
            raise UsageError(f"{name} has no examples.")
        first = self._arrays(0)
        self.has_segments = "segment_ids" in first
        self.extras = _extras_of(first)

    def __len__(self) -> int:
        return len(self._given)

    def __getitem__(self, index: int) -> Example:
        example = self._arrays(index)
        if ("segment_ids" in example) != self.has_segments:
            raise self._error(index, "differs from example 0 in whether it has segment_ids. Give them to all or none")
        found = _extras_of(example)
        for name in sorted(found.keys() | self.extras.keys()):
            if found.get(name) != self.extras.get(name):
                here, there = (_in_words(own.get(name)) for own in (found, self.extras))
                raise self._error(index, f"has {here} as {name!r}, and example 0 {there}. Give all one shape and type")
        return example

    def _error(self, index: int, fault: str) -> UsageError:
        return UsageError(f"Example {index:,} of {self._name} {fault}.")

    def _arrays(self, index: int) -> dict[str, np.ndarray]:
        given = self._given[index]
        fields = given if isinstance(given, Mapping) else {"tokens": given}
        if "tokens" not in fields:
            raise self._error(index, f"has no 'tokens', only {list(fields)}")
        arrays = {name: self._array(index, name, value) for name, value in fields.items() if value is not None}
        example = {name: array for name, array in arrays.items() if array.dtype.kind not in "US" or name in PER_TOKEN}
        self._check_tokens(index, example)
        return example

    def _array(self, index: int, name: str, value: object) -> np.ndarray:
        """Returns the value in the type that JAX would give it."""
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise self._error(index, f"has rows of different lengths as {name!r}. Pad them") from error
        if array.dtype.kind in "US":
            return array
        if array.dtype.kind in "OMm":
            raise self._error(index, f"has {value!r:.60} as {name!r}, which is no array of numbers. Leave it out")
        narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        if array.dtype.kind in "iu" and (narrow != array).any():
            raise self._error(index, f"has integers beyond 32 bits as {name!r}")
        return narrow

    def _check_tokens(self, index: int, example: Example) -> None:
        tokens = example.get("tokens", np.array(None))
        if tokens.ndim == 1 and not 2 <= len(tokens) <= self._seq_len + 1:
            limit = f"from 2 to train.seq_len + 1 = {self._seq_len + 1:,}"
            raise self._error(index, f"has a length of {len(tokens):,}, and an example has {limit} tokens")
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
            raise self._error(index, f"must have one row of integers as its tokens, and has {_in_words(tokens)}")
        if (outside := tokens[(tokens < 0) | (tokens >= self._vocab_size)]).size:
            raise self._error(index, f"has the id {outside[0]}, outside model.vocab_size={self._vocab_size}")
        for name, kinds in {"weights": "biuf", "segment_ids": "iu"}.items():
            if name in example and (example[name].shape != tokens.shape or example[name].dtype.kind not in kinds):
                raise self._error(index, f"has {len(tokens):,} tokens, and {_in_words(example[name])} as their {name}")
        if "weights" in example and not (np.isfinite(example["weights"]) & (example["weights"] >= 0)).all():
            raise self._error(index, "has a weight that is negative or not finite")


def _extras_of(example: Example) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in example.items() if name not in PER_TOKEN}


def _in_words(array: np.ndarray | jax.ShapeDtypeStruct | None) -> str:
    return "nothing" if array is None else f"{array.dtype.name}{list(array.shape)}"


class Subset:
    def __init__(self, whole: Examples, indices: range | Int[np.ndarray, " kept"]) -> None:
        self._whole = whole
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Example:
        return self._whole[int(self._indices[index])]


class Chain:
    """Sequences of examples, one after another."""

    def __init__(self, parts: Sequence[Examples]) -> None:
        self._parts = parts
        self._firsts = [0, *itertools.accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Example:
        part = bisect.bisect_right(self._firsts, index) - 1
        return self._parts[part][index - self._firsts[part]]


def split(examples: Examples, fraction: float) -> tuple[Subset, Subset]:
    """Returns the examples to train on, and a `fraction` to hold out. An index keeps its split as more are added."""
    draws = np.random.RandomState(0)  # NumPy keeps this generator's stream fixed across versions.
    sizes = np.diff([*range(0, len(examples), _DRAWN_AT_ONCE), len(examples)])
    is_held_out = np.concatenate([draws.random_sample(size) < fraction for size in sizes])
    is_held_out[-1] |= not is_held_out.any()
    return Subset(examples, np.flatnonzero(~is_held_out)), Subset(examples, np.flatnonzero(is_held_out))


def digest(examples: Examples) -> str:
    """Returns a hash of the number of examples, and of up to `HASHED` of them."""
    found = hashlib.sha256(str(len(examples)).encode())
    for index in np.linspace(0, len(examples) - 1, min(len(examples), HASHED)).round():
        for name, array in sorted(examples[int(index)].items()):
            found.update(f"{name} {array.shape}".encode() + array.astype("<f8").tobytes())
    return found.hexdigest()
