"""A source of pairs and an objective: direct preference optimisation (Rafailov et al., arXiv 2305.18290), on bytes."""

import json
from pathlib import Path
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

import moe


def pairs(split: str, seq_len: int, path: str) -> list[dict[str, np.ndarray]] | None:
    """Reads records with a `prompt`, and a `chosen` and a `rejected` answer. The runner holds some of them out."""

    def example(prompt: bytes, chosen: bytes, rejected: bytes) -> dict[str, np.ndarray]:
        padded = (prompt + rejected).ljust(seq_len + 1, b"\0")  # Further arrays have one shape in all examples.
        return {
            "tokens": np.frombuffer(prompt + chosen, np.uint8),
            "weights": np.repeat([0, 1 / len(chosen)], [len(prompt), len(chosen)]),  # So every pair weighs the same.
            "rejected": np.frombuffer(padded, np.uint8).astype(np.int32),
            "rejected_span": np.array([len(prompt), len(prompt + rejected)]),
        }

    records = map(json.loads, Path(path).read_bytes().splitlines() if split == "train" else ())
    return [example(*(record[key].encode() for key in ("prompt", "chosen", "rejected"))) for record in records] or None


class DPO:
    """`reference` is the run that training starts from, and `beta` how strongly the model is tied to it."""

    def __init__(self, reference: str, beta: float = 0.1) -> None:
        self.reference = cast(moe.Transformer, moe.load(reference))
        self.beta = beta

    def __call__(self, model: moe.Transformer, batch: moe.Batch) -> tuple[Float[Array, ""], moe.Stats, dict]:
        def reward(
            tokens: Int[Array, "b s"], targets: Int[Array, "b s"], mask: Array | None, is_answer: Bool[Array, "b s"]
        ) -> tuple[Float[Array, " b"], moe.Stats]:
            losses, stats = model.token_losses(tokens, targets, mask)
            before, _ = self.reference.token_losses(tokens, targets, mask)
            return self.beta * ((before - losses) * is_answer).sum(1), stats

        ids, span = batch.extras["rejected"], batch.extras["rejected_span"]
        place = jnp.arange(1, ids.shape[1])  # Of each target.
        is_real = place < span[:, 1:]
        chosen, first = reward(batch.tokens, batch.targets, batch.mask, batch.weights > 0)
        rejected, second = reward(ids[:, :-1], ids[:, 1:], is_real, is_real & (place >= span[:, :1]))
        loss = -jax.nn.log_sigmoid(chosen - rejected).mean()
        return loss, moe.stack_stats([first, second]), {"preferred": (chosen > rejected).mean()}
