"""A pre-norm decoder: RMSNorm, rotary grouped-query attention, and a dense or MoE feed-forward network."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from moe.errors import UsageError, check_counts, check_flags, check_positive
from moe.layers import parts
from moe.layers.experts import MLP
from moe.layers.moe import MoE
from moe.model import forward
from moe.model.attention import Attention, BaseAttention, default_head_dim
from moe.model.block import Block
from moe.model.latent_attention import Latent, LatentAttention
from moe.model.rotary import Rotary
from moe.model.vocabulary import Embedding, Head
from moe.ops.remat import Remat
from moe.routing.capacity import Capacity, factors_by_layer
from moe.routing.stats import Stats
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
      rope_fraction: The share of each head's features that turn. `rope_interleaved` pairs each with its neighbour.
      latent_attention: `kv_rank` and `rope_dim`, and optionally `query_rank` and `value_dim`, for DeepSeek's attention.
      attention_scale: Multiplies the scores; by default one over the root of `head_dim`.
      attention_bias: "qkv" leaves the output projection without one.
      sliding_window: How many tokens a query sees, itself included. A list repeats over the blocks; `None` sees all.
      qk_norm: RMSNorm of queries and keys, "per_head" or "across_heads".
      attention_sinks: A learned logit per head that joins each softmax and carries no value.
      tie_embeddings: The embedding also makes the logits.
      embedding_scale: Multiplies the embedded tokens, as `residual_scale` does what attention and networks add.
      logit_temperature: Divides the logits.
      attention: "native", "cudnn", "triton", "blockwise" or "strips"; by default chosen by platform, type and length.
      remat: Recompute each block during the backward pass, to save memory. "selective" keeps the routing, the rows
        that came from other devices and what the fused experts save.
      scan_blocks: Compile repeating blocks once, as a loop. That costs a copy of their weights, and suits `remat`.
      sequence_parallel: Between blocks, split activations along the sequence over the mesh's `tensor` axis.
      dtype: The type of the activations; by default float32. Parameters, routing and logits are float32.
      init_scale: Multiplies the initial embedding and every initial `kernel`.

    Attributes:
      context: The longest sequence that the weights were made for. Loading sets it, as it does `trained_length`.
      trained_length: The `train.seq_len` of the run that they come from.
    """

    context: int | None = None
    trained_length: int | None = None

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
        rope_fraction: float = 1.0,
        rope_interleaved: bool = False,
        latent_attention: Mapping[str, int | None] | None = None,
        attention_scale: float | None = None,
        sliding_window: int | Sequence[int | None] | None = None,
        qk_norm: str | None = None,
        attention_bias: bool | Literal["qkv"] = False,
        attention_sinks: bool = False,
        tie_embeddings: bool = False,
        embedding_scale: float = 1.0,
        residual_scale: float = 1.0,
        logit_temperature: float = 1.0,
        norm_epsilon: float = 1e-6,
        attention: str | None = None,
        remat: Remat = False,
        scan_blocks: bool = False,
        sequence_parallel: bool = False,
        dtype: DTypeLike | None = None,
        init_scale: float = 1.0,
        rngs: nnx.Rngs,
    ) -> None:
        d_hidden = 4 * d_model if d_hidden is None else d_hidden
        check_counts(vocab_size=vocab_size, d_model=d_model, num_layers=num_layers)
        check_counts(moe_every=moe_every, d_hidden=d_hidden)
        if not isinstance(remat, bool) and remat != "selective":
            raise UsageError(f"remat must be true, false or 'selective', got {remat!r}.")
        check_flags(scan_blocks=scan_blocks, sequence_parallel=sequence_parallel)
        check_flags(dense_bias=dense_bias, tie_embeddings=tie_embeddings)
        check_positive(norm_epsilon=norm_epsilon, init_scale=init_scale)
        check_positive(
            embedding_scale=embedding_scale, residual_scale=residual_scale, logit_temperature=logit_temperature
        )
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
        self.vocab_size = vocab_size
        self.dtype = parts.compute_type(dtype) or "float32"
        self.embedding_scale = embedding_scale
        self.logit_temperature = logit_temperature
        self.remat = remat
        self.scan_blocks = scan_blocks
        self.sequence_parallel = sequence_parallel

        # A stream per part, so that models which differ in one part start from the same weights in the others.
        root = rngs.params()

        def stream(index: int) -> nnx.Rngs:
            return nnx.Rngs(jax.random.fold_in(root, index))

        norm = functools.partial(nnx.RMSNorm, d_model, epsilon=norm_epsilon, dtype=self.dtype, rngs=stream(0))
        head_dim = default_head_dim(d_model, num_heads) if head_dim is None else head_dim
        make_attention: Callable[..., BaseAttention] = functools.partial(
            Attention,
            d_model,
            num_heads,
            num_kv_heads=num_kv_heads,
            qk_norm=qk_norm,
            norm_epsilon=norm_epsilon,
            use_bias=attention_bias,
            use_sinks=attention_sinks,
        )
        if latent_attention is not None:
            if (
                num_kv_heads not in (None, num_heads)
                or qk_norm
                or attention_bias
                or attention_sinks
                or rope_fraction != 1
            ):
                raise UsageError(
                    "latent_attention takes none of num_kv_heads, qk_norm, attention_bias, attention_sinks and "
                    "rope_fraction."
                )
            latent = Latent.checked(latent_attention, head_dim)
            make_attention = functools.partial(LatentAttention, d_model, num_heads, latent)
        rotary = Rotary.checked(rope_theta, rope_scaling, rope_fraction, rope_interleaved)
        make_attention = functools.partial(
            make_attention, head_dim=head_dim, rotary=rotary, scale=attention_scale, implementation=attention
        )
        self.embed = Embedding(vocab_size, d_model, tied=tie_embeddings, rngs=stream(1))
        self.norm = norm()
        self.head = None if tie_embeddings else Head(d_model, vocab_size, rngs=stream(2))
        self.blocks: nnx.List[Block] = nnx.List()
        for index in range(num_layers):
            mixer = make_attention(window=windows[index % len(windows)], rngs=stream(2 * index + 3))
            network: MoE | MLP
            if moe is not None and (index + 1) % moe_every == 0 and index not in dense_layers:
                network = moe(d_model=d_model, rngs=stream(2 * index + 4))
                network.sequence_parallel = sequence_parallel
            else:
                network = MLP(d_model, d_hidden, use_bias=dense_bias, rngs=stream(2 * index + 4))
            self.blocks.append(Block(mixer, network, norm, sequence_parallel, residual_scale))
        if init_scale != 1:
            for path, node in nnx.iter_graph(self):
                if isinstance(node, nnx.Param) and path[-1] in ("kernel", "embedding"):
                    node[...] *= init_scale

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
        routing: Sequence[Routing | None] | None = None,
    ) -> tuple[Float[Array, "batch seq vocab"], Stats]:
        """Logits for each next token. No token attends to padding, where `mask` is false.

        Args:
          segment_ids: Each run of equal ids is a document, which sees no other and whose positions start at 0.
          right_padded: Promises that no real token follows padding. Attention then needs no mask, and can use cuDNN.
          routing: What `route` gave, to be replayed. A layer whose entry is `None` routes by itself.
        """
        batch = forward.make_batch(
            self, tokens, mask=mask, segment_ids=segment_ids, right_padded=right_padded, routing=routing
        )
        return forward.predict(self, batch)

    def token_losses(
        self,
        tokens: Int[ArrayLike, "batch seq"],
        targets: Int[ArrayLike, "batch seq"],
        mask: Bool[ArrayLike, "batch seq"] | None = None,
        *,
        segment_ids: Int[ArrayLike, "batch seq"] | None = None,
        right_padded: bool = False,
        routing: Sequence[Routing | None] | None = None,
    ) -> tuple[Float[Array, "batch seq"], Stats]:
        """The cross-entropy of each target in nats, zero at padding. Never holds the whole batch's logits."""
        batch = forward.make_batch(
            self, tokens, targets, mask=mask, segment_ids=segment_ids, right_padded=right_padded, routing=routing
        )
        return forward.predict(self, batch)

    def route(
        self,
        tokens: Int[ArrayLike, "batch seq"],
        mask: Bool[ArrayLike, "batch seq"] | None = None,
        *,
        segment_ids: Int[ArrayLike, "batch seq"] | None = None,
    ) -> list[Routing]:
        """The routing in each MoE layer."""
        return forward.route(self, forward.make_batch(self, tokens, mask=mask, segment_ids=segment_ids))

    def set_capacity(self, capacity_factor: Capacity) -> None:
        """Puts a factor in force, in training and in evaluation: one for all MoE layers, or a list of one for each."""
        layers = self.moe_layers
        if not layers and capacity_factor is not None:
            raise UsageError("The model is dense, so it has no capacity.")
        factors = factors_by_layer("capacity_factor", capacity_factor, len(layers))
        for layer, factor in zip(layers, factors, strict=True):
            layer.set_capacity(factor)

    def update_balance(self, stats: Stats) -> None:
        """`MoE.update_balance` for every layer."""
        for index, layer in enumerate(self.moe_layers):
            layer.update_balance(jax.tree.map(lambda x, index=index: x[index] if x.ndim else x, stats))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("capacity_factor", "eval_capacity_factor", "drop", "capacity_pool", "count_padding"):
            is_factor = name.endswith("capacity_factor")
            fix = f"Call model.set_capacity({value!r})" if is_factor else "Set it on each of model.moe_layers"
            warnings.warn(f"A model has no {name} of its own, so this changes nothing. {fix}.", stacklevel=2)
        super().__setattr__(name, value)
