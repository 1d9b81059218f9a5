"""A pre-norm decoder: RMSNorm, rotary grouped-query attention, and a dense or MoE feed-forward network."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from moe import sharding
from moe.errors import UsageError, check_counts, check_flags, check_positive
from moe.layers import parts
from moe.layers.experts import MLP
from moe.layers.moe import MoE
from moe.model.attention import Attention
from moe.model.block import Batch, Block
from moe.model.rotary import Rotary
from moe.model.vocabulary import Embedding, Head
from moe.ops.remat import Remat, recomputed
from moe.routing.stats import Stats, stack_layers
from moe.routing.types import Routing


class Transformer(nnx.Module):
    """A causal language model with an MoE layer in every `moe_every`-th block.

    Args:
      moe: Makes one MoE layer when called with `d_model=` and `rngs=`, such as
        `functools.partial(moe.MoE, d_hidden=256, num_experts=8, top_k=2)`. `None` gives a dense model.
      dense_layers: Blocks that stay dense whatever `moe_every` says, counted from 0.
      d_hidden: The width of the dense SwiGLU networks; by default `4 * d_model`. `dense_bias` gives them biases.
      num_kv_heads: By default `num_heads`.
      head_dim: By default `d_model / num_heads`.
      rope_scaling: A `type` of "yarn", "llama3" or "linear" with its options, such as `factor` and `original_length`.
      sliding_window: How many tokens a query sees, itself included. A list repeats over the blocks; `None` sees all.
      qk_norm: RMSNorm of queries and keys, "per_head" or "across_heads".
      attention_sinks: A learned logit per head that joins each softmax and carries no value.
      tie_embeddings: The embedding also makes the logits.
      attention: "native", "cudnn", "triton", "blockwise" or "strips"; by default chosen by platform, type and length.
      remat: Recompute each block during the backward pass, to save memory. "selective" keeps the routing, the rows
        that came from other devices and what the kernels save, so that no exchange or expert runs twice.
      scan_blocks: Compile repeating blocks once, as a loop. That costs a copy of their weights, and suits `remat`.
      sequence_parallel: Between blocks, split activations along the sequence over the mesh's `tensor` axis.
      dtype: The type of the activations; by default float32. Parameters, routing and logits are float32.
    """

    def __init__(
        self,
        vocab_size: int,
        d_model: int,
        num_layers: int,
        num_heads: int,
        *,
        moe: Callable[..., MoE] | None = None,
        moe_every: int = 1,
        dense_layers: Sequence[int] = (),
        d_hidden: int | None = None,
        dense_bias: bool = False,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        rope_theta: float = 10_000.0,
        rope_scaling: Mapping[str, Any] | None = None,
        sliding_window: int | Sequence[int | None] | None = None,
        qk_norm: str | None = None,
        attention_bias: bool = False,
        attention_sinks: bool = False,
        tie_embeddings: bool = False,
        norm_epsilon: float = 1e-6,
        attention: str | None = None,
        remat: Remat = False,
        scan_blocks: bool = False,
        sequence_parallel: bool = False,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        d_hidden = 4 * d_model if d_hidden is None else d_hidden
        check_counts(vocab_size=vocab_size, d_model=d_model, num_layers=num_layers)
        check_counts(moe_every=moe_every, d_hidden=d_hidden)
        if not isinstance(remat, bool) and remat != "selective":
            raise UsageError(f"remat must be true, false or 'selective', got {remat!r}.")
        check_flags(scan_blocks=scan_blocks, sequence_parallel=sequence_parallel)
        check_flags(dense_bias=dense_bias, tie_embeddings=tie_embeddings)
        check_positive(norm_epsilon=norm_epsilon)
        if isinstance(moe, MoE):
            raise UsageError("moe= takes a function that makes a layer, such as functools.partial(moe.MoE, ...).")
        if moe is not None and moe_every > num_layers:
            raise UsageError(f"moe_every={moe_every} exceeds num_layers={num_layers}, so no block would have experts.")
        for index in dense_layers:
            if index not in range(num_layers):
                raise UsageError(f"dense_layers holds {index!r}, and the blocks count from 0 to {num_layers - 1}.")
        windows = list(sliding_window) if isinstance(sliding_window, Sequence) else [sliding_window]
        if not 0 < len(windows) <= num_layers:
            raise UsageError(f"sliding_window has {len(windows)} entries, and there are {num_layers} blocks.")
        self.vocab_size, self.remat, self.dtype = vocab_size, remat, parts.compute_type(dtype) or "float32"
        self.scan_blocks, self.sequence_parallel = scan_blocks, sequence_parallel

        # A stream per part, so that models which differ in one part start from the same weights in the others.
        root = rngs.params()

        def stream(index: int) -> nnx.Rngs:
            return nnx.Rngs(jax.random.fold_in(root, index))

        norm = functools.partial(nnx.RMSNorm, d_model, epsilon=norm_epsilon, dtype=self.dtype, rngs=stream(0))
        make_attention = functools.partial(
            Attention,
            d_model,
            num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            rotary=Rotary.checked(rope_theta, rope_scaling),
            qk_norm=qk_norm,
            norm_epsilon=norm_epsilon,
            use_bias=attention_bias,
            use_sinks=attention_sinks,
            implementation=attention,
        )
        self.embed = Embedding(vocab_size, d_model, tied=tie_embeddings, rngs=stream(1))
        self.norm, self.head = norm(), None if tie_embeddings else Head(d_model, vocab_size, rngs=stream(2))
        self.blocks: nnx.List[Block] = nnx.List()
        for index in range(num_layers):
            mixer = make_attention(window=windows[index % len(windows)], rngs=stream(2 * index + 3))
            network: MoE | MLP
            if moe is not None and (index + 1) % moe_every == 0 and index not in dense_layers:
                network = moe(d_model=d_model, rngs=stream(2 * index + 4))
                network.sequence_parallel = sequence_parallel
            else:
                network = MLP(d_model, d_hidden, use_bias=dense_bias, rngs=stream(2 * index + 4))
            self.blocks.append(Block(mixer, network, norm, sequence_parallel))

    @property
    def moe_layers(self) -> list[MoE]:
        """In the order of the layer axis of `Stats`."""
        return [block.feed_forward for block in self.blocks if not isinstance(block.feed_forward, MLP)]

    def __call__(
        self,
        tokens: Int[ArrayLike, "batch seq"],
        mask: Bool[ArrayLike, "batch seq"] | None = None,
        *,
        segment_ids: Int[ArrayLike, "batch seq"] | None = None,
        right_padded: bool = False,
    ) -> tuple[Float[Array, "batch seq vocab"], Stats]:
        """Logits for each next token. No token attends to padding, where `mask` is false.

        Args:
          segment_ids: Each run of equal ids is a document, which sees no other and whose positions start at 0.
          right_padded: Promises that no real token follows padding. Attention then needs no mask, and can use cuDNN.
        """
        return _run(self, prepare(self, tokens, mask, segment_ids, None, right_padded), "logits")

    def token_losses(
        self,
        tokens: Int[ArrayLike, "batch seq"],
        targets: Int[ArrayLike, "batch seq"],
        mask: Bool[ArrayLike, "batch seq"] | None = None,
        *,
        segment_ids: Int[ArrayLike, "batch seq"] | None = None,
        right_padded: bool = False,
    ) -> tuple[Float[Array, "batch seq"], Stats]:
        """The cross-entropy of each target in nats, zero at padding. Never holds the whole batch's logits."""
        return _run(self, prepare(self, tokens, mask, segment_ids, targets, right_padded), "losses")

    def route(
        self,
        tokens: Int[ArrayLike, "batch seq"],
        mask: Bool[ArrayLike, "batch seq"] | None = None,
        *,
        segment_ids: Int[ArrayLike, "batch seq"] | None = None,
    ) -> list[Routing]:
        """The routing in each MoE layer."""
        return _run(self, prepare(self, tokens, mask, segment_ids), "routing")[0]

    def update_balance(self, stats: Stats) -> None:
        """`MoE.update_balance` for every layer."""
        for index, layer in enumerate(self.moe_layers):
            layer.update_balance(jax.tree.map(lambda x, index=index: x[index] if x.ndim else x, stats))


# The stages of a call, for code that walks through the blocks itself. `enter` and `leave` need Auto axes.


def prepare(
    model: Transformer,
    tokens: Any,
    mask: Any = None,
    segment_ids: Any = None,
    targets: Any = None,
    right_padded: bool = False,
) -> Batch:
    """Checks the inputs, and draws from the layers' random streams."""
    given = tokens, mask, segment_ids, targets
    tokens, mask, segment_ids, targets = (None if x is None else jnp.asarray(x) for x in given)
    if tokens.ndim != 2 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise UsageError(f"tokens must be integers of shape [batch, seq], got {tokens.dtype}{list(tokens.shape)}.")
    for name, value in (("mask", mask), ("segment_ids", segment_ids), ("targets", targets)):
        parts.check_per_token(name, value, tokens.shape)
    sharding.check_mesh_is_set(model.embed)
    sharding.check_activations(tokens.shape, model.sequence_parallel)
    for name, ids in (("tokens", tokens), ("targets", targets)):
        if ids is not None:
            _check_ids(name, ids, mask, model.vocab_size)
    keys = [None if isinstance(b.feed_forward, MLP) else b.feed_forward.draw_key() for b in model.blocks]
    mask = None if mask is None else mask.astype(bool)
    return Batch(tokens, mask, None if right_padded else mask, segment_ids, targets, keys)


def enter(model: Transformer, batch: Batch) -> Float[Array, "batch seq d_model"]:
    tokens = batch.tokens if batch.mask is None else jnp.where(batch.mask, batch.tokens, 0)
    return model.embed(tokens, model.dtype, sequence_parallel=model.sequence_parallel)


def leave(model: Transformer, x: Float[Array, "batch seq d_model"], batch: Batch) -> Float[Array, "batch seq ..."]:
    """The logits, or if the batch has targets their losses."""
    readout = model.embed if model.head is None else model.head
    if batch.targets is None:
        return readout.logits(model.norm(x), sequence_parallel=model.sequence_parallel)
    losses = readout.losses(model.norm(x), batch.targets, sequence_parallel=model.sequence_parallel)
    return losses if batch.mask is None else jnp.where(batch.mask, losses, 0)


def _check_ids(name: str, ids: Array, mask: Array | None, vocab_size: int) -> None:
    """Outside jit, where values can be read."""
    if not any(isinstance(x, jax.core.Tracer) or not x.is_fully_addressable for x in (ids, mask) if x is not None):
        real = np.asarray(ids) if mask is None else np.asarray(ids)[np.asarray(mask, bool)]
        if (outside := real[(real < 0) | (real >= vocab_size)]).size:
            raise UsageError(f"{name} holds the id {outside[0]}, outside the vocabulary of {vocab_size}.")


def _repeats(blocks: Sequence[Block]) -> tuple[int, int, int]:
    """The start, end and period of the repeating blocks that leave the fewest to compile."""
    structures = [jax.tree.structure(block) for block in blocks]
    kinds, best = [structures.index(structure) for structure in structures], (0, 0, 1)
    for period in range(1, len(kinds) // 2 + 1):
        start = 0
        for end in range(period + 1, len(kinds) + 1):
            start = start if kinds[end - 1] == kinds[end - 1 - period] else end - period
            if (end - start) % period == 0 and end - start - period > max(0, best[1] - best[0] - best[2]):
                best = start, end, period
    return best


def _scanned(apply: Callable[..., Any], blocks: Sequence[Block], x: Array, keys: Sequence[Any], period: int) -> Any:
    """One compiled copy of each `period` blocks. Stacking their weights costs a copy of those."""
    repeats = [(blocks[i : i + period], keys[i : i + period]) for i in range(0, len(blocks), period)]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *repeats)
    x, reports = jax.lax.scan(lambda x, repeat: _in_turn(apply, repeat[0], x, repeat[1]), x, stacked)
    return x, [jax.tree.map(operator.itemgetter(i), report) for i in range(len(repeats)) for report in reports]


def _in_turn(apply: Callable[..., Any], blocks: Sequence[Block], x: Array, keys: Sequence[Any]) -> Any:
    reports = []
    for block, key in zip(blocks, keys, strict=True):
        x, report = apply(block, x, key)
        reports += [] if report is None else [report]
    return x, reports


@functools.partial(jax.jit, static_argnums=2)
def _run(model: Transformer, batch: Batch, want: str) -> tuple[Any, Any]:
    def run(model: Transformer, batch: Batch) -> tuple[Any, Any]:
        def apply(block: Block, x: Array, key: Array | None) -> Any:
            return block(x, batch, key, want == "routing")

        apply = recomputed(apply, model.remat)
        blocks, keys = list(model.blocks), batch.keys
        start, end, period = _repeats(blocks) if model.scan_blocks else (0, 0, 1)
        x, first = _in_turn(apply, blocks[:start], enter(model, batch), keys[:start])
        x, middle = _scanned(apply, blocks[start:end], x, keys[start:end], period) if end else (x, [])
        x, last = _in_turn(apply, blocks[end:], x, keys[end:])
        reports = first + middle + last
        return (reports, None) if want == "routing" else (leave(model, x, batch), stack_layers(reports))

    return sharding.with_auto_axes(run, (sharding.spec("batch"), P()))(model, batch)
