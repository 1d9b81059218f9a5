"""An experiment that shows whether later tokens can change earlier outputs."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int, Shaped

from moe import sharding
from moe.errors import UsageError, check_counts
from moe.layers.finding import moe_layers
from moe.layers.moe import MoE
from moe.model import interface
from moe.model.interface import Model
from moe.routing.types import Routing

_FEATURES = 512


@dataclasses.dataclass(frozen=True)
class CausalityReport:
    """The result of `check_causality`. In an `if`, it is true when no leak was found.

    A leak that is found is real. Finding none is only evidence that there is none.

    Attributes:
      causal: Whether no earlier output moved by more than rounding.
      largest_change: The most that an earlier output moved, divided by the root mean square of the outputs.
      position: The position of that output, if there is a leak.
      changed_from: The first position whose token was changed in that trial.
      drop_rate: The highest drop rate of any trial. At zero, the drop rule may not have been put to the test.

    Example:
      report = moe.check_causality(layer)
      print("causal" if report else f"position {report.position} sees position {report.changed_from}")
    """

    causal: bool
    largest_change: float
    position: int | None
    changed_from: int | None
    drop_rate: float

    def __bool__(self) -> bool:
        return self.causal

    def __str__(self) -> str:
        if not self.causal:
            return (
                f"Not causal: changing the tokens from position {self.changed_from} on moved the output at position "
                f"{self.position} by {self.largest_change:.2g} times its typical size."
            )
        drops = f"Up to {self.drop_rate:.0%} of assignments were dropped." if self.drop_rate else "Nothing was dropped."
        return f"Causal: no earlier output moved. {drops}"


@jax.jit
def _of_model(model: Model, tokens: Array, segment_ids: Array | None, routing: object) -> tuple[Array, Array]:
    def run(model: Any, tokens: Array, segment_ids: Array | None, routing: object) -> tuple[Array, Array]:
        model = nnx.clone(model)
        logits, stats = (
            model(tokens, routing=routing) if routing else interface.predict(model, tokens, None, segment_ids)
        )
        logits = jnp.where(logits == -jnp.inf, 0, logits)
        if logits.shape[-1] > _FEATURES:  # Sums of a few move when any does, and fit on the host.
            logits = jnp.pad(logits, ((0, 0), (0, 0), (0, -logits.shape[-1] % _FEATURES)))
            logits = logits.reshape(*tokens.shape, -1, _FEATURES).sum(2)
        return sharding.replicate((logits, stats.drop_rate))

    return sharding.with_auto_axes(run, jax.P())(model, tokens, segment_ids, routing)


def outputs_of(
    model: Model, tokens: Int[np.ndarray, "b s"], segment_ids: np.ndarray | None = None, routing: object = None
) -> tuple[Float[np.ndarray, "b s _"], float]:
    """Returns the model's logits, or sums of them, and its drop rate. Its random streams stay as they are."""
    outputs, drop_rate = _of_model(model, tokens, segment_ids, routing)
    return np.asarray(outputs), float(drop_rate)


def tolerance(module: Model, dtype: np.dtype | str = "float32") -> float:
    """Returns how far rounding may move an output, relative to their size, as when rows move to other tiles."""
    types = [getattr(part, "dtype", None) or dtype for part in (module, *moe_layers(module))]
    return max(1e-4, *(8 * float(jnp.finfo(own).eps) for own in types))


def check_causality(
    module: MoE | Model,
    inputs: Shaped[ArrayLike, "batch seq ..."] | None = None,
    *,
    trials: int = 16,
    seed: int = 0,
    routing: Routing | Sequence[Routing | None] | None = None,
) -> CausalityReport:
    """Changes the later tokens of every sequence, and reports whether earlier outputs move.

    The module is checked in its present mode, training or evaluation, with its random draws held fixed, and is left
    as it was.

    Args:
      module: A layer, or any language model.
      inputs: Activations for a layer, token ids for a model. By default, random sequences of 32 tokens.
      routing: A routing to replay in every trial. A leak within that recorded routing is then not detected.

    Returns:
      A `CausalityReport`, which is true if no leak was found.

    Example:
      assert moe.check_causality(layer)
    """
    if not isinstance(module, MoE):
        interface.check_model(module, "Unless it is a moe.MoE, what check_causality takes")
    check_counts(trials=trials)
    rng = np.random.default_rng(seed)
    vocab_size = 1 << 15 if isinstance(module, MoE) else interface.vocab_size(module)
    batch = math.lcm(4, interface.batch_unit(module))
    shape = (batch, 32) if inputs is None else np.shape(inputs)[:2]
    if len(shape) < 2 or shape[1] < 2:
        raise UsageError(f"inputs must be [batch, seq, ...] with at least 2 positions, got {list(shape)}.")

    def draw() -> list[np.ndarray]:
        if isinstance(module, MoE):
            return [rng.standard_normal((*shape, module.d_model), np.float32), rng.integers(0, vocab_size, shape)]
        return [rng.integers(0, vocab_size, shape)]

    def run(x: np.ndarray, token_ids: np.ndarray | None = None) -> tuple[np.ndarray, float]:
        if not isinstance(module, MoE):
            return outputs_of(module, x, routing=routing)
        y, stats = nnx.clone(module)(x, token_ids=token_ids, routing=routing)  # type: ignore[arg-type]
        return np.asarray(y).astype(np.float32), float(stats.drop_rate)

    original = draw()
    original[0] = original[0] if inputs is None else np.asarray(inputs)
    before, drop_rate = run(*original)
    if not np.isfinite(before).all():
        raise UsageError("The outputs are not finite, so they cannot be compared.")
    worst = (0.0, 0, 0)
    for trial in range(trials):
        cut = int(rng.integers(1, shape[1]))
        # Copies of one earlier token crowd its experts, where fresh tokens might not.
        later = [x[:, rng.integers(cut), None] for x in original] if trial % 2 else [x[:, cut:] for x in draw()]
        changed = [x.copy() for x in original]
        for x, tail in zip(changed, later, strict=True):
            x[:, cut:] = tail
        after, rate = run(*changed)
        moved = np.nan_to_num(np.abs(after - before)[:, :cut], nan=np.inf).max((0, 2))
        worst, drop_rate = max(worst, (float(moved.max()), int(moved.argmax()), cut)), max(drop_rate, rate)

    change = worst[0] / max(float(np.sqrt(np.mean(before**2))), 1e-30)
    causal = change <= tolerance(module, original[0].dtype if isinstance(module, MoE) else "float32")
    return CausalityReport(causal, change, None if causal else worst[1], None if causal else worst[2], drop_rate)
