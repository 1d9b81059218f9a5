"""A source of data: associative recall (Arora et al., arXiv 2312.04927), with an objective that also counts hits."""

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

import moe


class Recall:
    """Each example lists pairs of a key and a value, then asks for the keys in another order. It is made when read."""

    def __init__(self, split: str, seq_len: int, symbols: int = 64, examples: int = 100_000) -> None:
        self.is_held_out = split == "validation"
        self.pairs = seq_len // 4
        self.symbols = symbols
        self.examples = 1000 if self.is_held_out else examples

    def __len__(self) -> int:
        return self.examples

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        rng = np.random.default_rng([self.is_held_out, index])
        keys = rng.choice(self.symbols, self.pairs, replace=False)
        values = self.symbols + rng.integers(self.symbols, size=self.pairs)
        listed = np.stack([keys, values], 1)
        is_answer = np.concatenate([np.zeros(2 * self.pairs), np.tile([0, 1], self.pairs)])
        return {"tokens": np.concatenate([listed, rng.permutation(listed)]).ravel(), "weights": is_answer}


def with_accuracy(model: moe.Transformer, batch: moe.Batch) -> tuple[Float[Array, ""], moe.Stats, dict]:
    logits, stats = model(batch.tokens, batch.mask, segment_ids=batch.segment_ids)
    loss = jnp.average(optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets), weights=batch.weights)
    return loss, stats, {"accuracy": jnp.average(logits.argmax(-1) == batch.targets, weights=batch.weights)}
