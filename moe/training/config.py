"""The keys of a training config. Defaults equal `configs/tiny.yaml`; descriptions feed `--help` and the manual."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeFloat, PositiveFloat, model_validator


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


_Number = BeforeValidator(_not_a_flag)
Count = Annotated[int, Field(ge=1, lt=2**31), _Number]
Natural = Annotated[int, Field(ge=0, lt=2**31), _Number]
Positive = Annotated[PositiveFloat, _Number]
NonNegative = Annotated[NonNegativeFloat, _Number]
Share = Annotated[float, Field(ge=0, lt=1), _Number]
Text = Annotated[str, Field(min_length=1)]
Paths = Text | Annotated[list[Text], Field(min_length=1)]
Options = dict[str, Any]


def key(default: Any, description: str) -> Any:
    return Field(default, description=description)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _heading_alone(cls, value: Any) -> Any:
        """A heading whose keys are all commented out keeps its defaults. Only `null` switches a section off."""
        return {} if value == "" else value


class DataConfig(Section):
    path: Paths | None = key(
        None, "A file, folder or pattern, or a list of them. null: the State of the Union addresses."
    )
    val_path: Paths | None = key(None, "Files to hold out, in place of val_fraction.")
    val_fraction: Annotated[Share, Field(gt=0)] = key(0.05, "The share of documents, or of a lone text, held out.")
    column: Text = key("text", "The field of JSON Lines, or the column of Parquet, that holds the text.")
    tokenizer: Text | None = key(
        None, "bytes, bpe, a tokenizer.json or a hub id. null: bytes, or none for token files."
    )
    bpe_size: Annotated[Count, Field(ge=257, le=1 << 20)] = key(4096, "The vocabulary that tokenizer=bpe trains.")


class MoEConfig(Section):
    num_experts: Count = key(8, "Experts per layer.")
    top_k: Count = key(2, "Experts per token.")
    d_hidden: Count = key(128, "The width of one expert.")
    capacity_factor: Positive | None = key(1.25, "Slots per expert over an even share. null: dropless.")
    eval_capacity_factor: Positive | None = key(None, "The same in evaluation.")
    sequences_per_group: Count | Literal["batch"] = key(
        1, "Sequences that compete for slots, or batch for a whole microbatch."
    )
    drop: Text = key("position", "position, first_choice, priority, random, reroute, or module:name.")
    drop_options: Options = key({}, "Keyword arguments for your own drop rule.")
    renormalize_kept: bool = key(False, "Scale the kept gates back up after dropping.")
    router: Text = key("top_k", "top_k, sinkhorn, expert_choice, hash, or module:name.")
    router_options: Options = key({}, "The router's keyword arguments, such as score, noise or bias_update_rate.")
    experts: Text | None = key(None, "tensor_train, or your own expert module as module:name.")
    experts_options: Options = key({}, "Its keyword arguments.")
    shared_experts: Natural = key(0, "Further experts that see every token.")
    activation: Text = key("swiglu", "swiglu, clamped_swiglu, geglu, gelu or relu.")
    activation_options: Options = key({}, "The limit and alpha of clamped_swiglu.")
    use_bias: bool = key(False, "Biases in the experts.")
    balance_weight: NonNegative = key(0.01, "The weight of the balance loss.")
    balance_scope: Text = key("batch", "Balance over the batch (one microbatch) or each sequence.")
    z_weight: NonNegative = key(0.001, "The weight of the router z-loss.")
    implementation: Text | None = key(
        None, "Kernels: native, tiled, triton, triton_separate, mosaic or xla. null: by platform."
    )
    transport: Text = key("ragged", "The all-to-all between devices: ragged, padded, or rounds for a small buffer.")


class LoRAConfig(Section):
    rank: Count | None = key(None, "Train only adapters of this rank, on the frozen weights of init_from.")
    alpha: Positive | None = key(None, "An adapter's term is multiplied by alpha / rank. null: rank.")
    targets: list[Text] = key(["attention", "experts", "dense"], "Which matrices get adapters.")


class ModelConfig(Section):
    vocab_size: Count | None = key(None, "null: the tokenizer's, rounded up to a multiple of 128.")
    d_model: Count = key(96, "The width of the residual stream.")
    num_layers: Annotated[Count, Field(le=4096)] = key(2, "Blocks.")
    num_heads: Count = key(4, "Query heads.")
    num_kv_heads: Count | None = key(None, "Key and value heads. null: num_heads.")
    head_dim: Count | None = key(None, "null: d_model / num_heads.")
    d_hidden: Count | None = key(None, "The width of dense feed-forward blocks. null: 4 * d_model.")
    dense_bias: bool = key(False, "Biases in dense feed-forward blocks.")
    rope_theta: Positive = key(10_000.0, "The base of the rotary positions.")
    rope_scaling: Options | None = key(None, "A type of yarn, llama3 or linear, with its factor and other options.")
    sliding_window: Count | list[Count | None] | None = key(
        None, "Tokens that a query sees. A list repeats over the blocks. null: all."
    )
    qk_norm: Text | None = key(None, "RMSNorm of queries and keys: per_head or across_heads.")
    attention_bias: bool = key(False, "Biases in attention's projections.")
    attention_sinks: bool = key(False, "A learned logit per head that joins each softmax.")
    tie_embeddings: bool = key(False, "The embedding also makes the logits.")
    norm_epsilon: Positive = key(1e-6, "Of every RMSNorm.")
    attention: Text | None = key(None, "native, cudnn, triton, blockwise or strips. null: by platform and input.")
    remat: bool | Literal["selective"] = key(
        False, "Recompute each block in the backward pass. selective: keep its routing, exchanges and experts."
    )
    scan_blocks: bool | None = key(
        None, "Compile the blocks once, as a loop. null: on GPUs with remat, from 16 blocks on."
    )
    dtype: Literal["float32", "bfloat16"] = key("float32", "Activations: float32 or bfloat16. Weights stay float32.")
    moe_every: Count = key(1, "Every n-th block has experts.")
    dense_layers: list[Natural] = key([], "Blocks that stay dense all the same, counted from 0.")
    moe: MoEConfig | None = key(MoEConfig(), "null: a dense model.")
    lora: LoRAConfig = LoRAConfig()


class TrainConfig(Section):
    steps: Count = key(900, "Optimizer steps.")
    batch_size: Count = key(16, "Sequences per step, over all devices and microbatches.")
    seq_len: Count = key(128, "Tokens per sequence.")
    document_end: Natural | Literal["tokenizer"] | None = key(
        None, "A token id after which attention starts anew, or tokenizer for its end of text."
    )
    microbatches: Count = key(1, "Parts of the batch whose gradients are accumulated.")
    log_every: Count = key(20, "Steps between rows of metrics.")
    eval_every: Count | None = key(300, "Steps between evaluations. The last step always has one.")
    eval_tokens: Count | None = key(262_144, "The most held-out tokens to evaluate on. null: all.")
    sample_tokens: Natural = key(200, "The length of the text sample at the end.")
    max_skips_in_a_row: Natural = key(4, "How many steps in a row may be skipped as not finite, before the run stops.")
    profile_steps: tuple[Count, Count] | None = key(None, "[first, last]: steps to write a profiler trace of.")
    check_kernels: bool | None = key(None, "Run the short moe doctor before training. null: on GPUs.")
    compilation_cache: bool = key(True, "Keep compiled programs on disk for later runs.")


class OptimizerConfig(Section):
    name: Literal["adamw", "adafactor", "came", "muon", "sgd", "lomo"] = key(
        "adamw", "adamw, adafactor, came, muon, sgd or lomo."
    )
    learning_rate: Positive = key(0.006, "The peak rate.")
    warmup_steps: Natural = key(40, "Steps of linear warm-up, before the cosine decay.")
    final_fraction: Annotated[NonNegative, Field(le=1)] = key(
        0.05, "Where the decay ends, at the last step, over the peak."
    )
    weight_decay: NonNegative = key(0.1, "On weight matrices; not on embeddings, norms or biases.")
    b1: Share = key(0.9, "The decay of the momentum, in Adam and CAME.")
    b2: Share = key(0.95, "That of the squared gradient.")
    b3: Share = key(0.9999, "That of CAME's instability.")
    clip_norm: Positive | None = key(1.0, "The largest global gradient norm. null: no clipping.")


class CheckpointConfig(Section):
    every: Count | None = key(300, "Steps between checkpoints. The last step always has one.")
    keep: Count | None = key(3, "How many of the newest to keep. null: all.")
    keep_best: bool = key(True, "Also save and keep the step of the lowest held-out loss.")


class MeshConfig(Section):
    data: Count | None = key(None, "Copies of the whole model. null: the devices left over.")
    fsdp: Count = key(1, "Devices that each store a part of every weight, and gather it for use.")
    expert: Count = key(1, "Devices that share the experts between them.")
    tensor: Count = key(1, "Devices that share the heads, the hidden units and the vocabulary.")
    sequence_parallel: bool = key(False, "Between blocks, split activations along the sequence over the tensor axis.")

    @property
    def fewest_devices(self) -> int:
        return (self.data or 1) * self.fsdp * self.expert * self.tensor


class Config(Section):
    run_dir: Text | None = key(None, "Where results go. null: runs/ and the config file's name.")
    init_from: Text | None = key(
        None, "A run, a step in its checkpoints, or a Hugging Face model, to take weights and model keys from."
    )
    seed: Natural = key(0, "Sets the initial weights, the data order and any noise.")
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    mesh: MeshConfig = MeshConfig()


def describe_keys(section: type[Section] = Config, prefix: str = "") -> dict[str, tuple[Any, str]]:
    """Each dotted key, with its default and description."""
    keys: dict[str, tuple[Any, str]] = {}
    for name, field in section.model_fields.items():
        is_section = isinstance(field.default, Section)
        if field.description:
            keys[prefix + name] = ("..." if is_section else field.default, field.description)
        if is_section:
            keys |= describe_keys(type(field.default), f"{prefix}{name}.")
    return keys


def flatten(section: Section, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in section:
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Section) else {prefix + name: value}
    return flat
