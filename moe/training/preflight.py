"""The mistakes in a config, and what it should be warned of, found before its first step."""

from collections.abc import Iterator

from moe import sharding
from moe.config import models
from moe.config.capacity import capacities, is_overruled
from moe.config.schema import Config, LoRAConfig, MoEConfig, OptimizerConfig
from moe.data import sampler
from moe.data.corpus import Corpus
from moe.errors import UsageError
from moe.files import writable_path
from moe.layers.experts.networks import traits_of
from moe.layers.finding import moe_layers
from moe.model import interface
from moe.model.interface import Model
from moe.routing.capacity import factors_by_layer

MAX_CAPACITIES = 64  # In one run, since each is compiled.


def check_keys(config: Config) -> None:
    """Those that contradict each other."""
    writable_path("run_dir", config.run_dir or "")
    if config.model.lora.rank and not config.init_from:
        raise UsageError("model.lora.rank freezes the weights, so it needs init_from to say which.")
    if not config.model.lora.rank and config.model.lora != LoRAConfig():
        raise UsageError("model.lora has settings, and no model.lora.rank to switch it on.")
    if (window := config.train.profile_steps) and not window[0] <= window[1] <= config.train.steps:
        raise UsageError(f"train.profile_steps must be [first, last] within train.steps, got {list(window)}.")


def _microbatch_name(config: Config) -> str:
    return "train.batch_size / train.microbatches" if config.train.microbatches > 1 else "train.batch_size"


def check_microbatches(config: Config) -> None:
    train, moe = config.train, config.model.moe
    microbatch, left = divmod(train.batch_size, train.microbatches)
    if left:
        raise UsageError(
            f"train.microbatches={train.microbatches} does not divide train.batch_size={train.batch_size}."
        )
    if moe and moe.sequences_per_group != "batch" and microbatch % moe.sequences_per_group:
        raise UsageError(
            f"model.moe.sequences_per_group={moe.sequences_per_group} does not divide {_microbatch_name(config)}, "
            f"which is {microbatch}."
        )


def check_batch(config: Config) -> None:
    """Under the mesh."""
    check_microbatches(config)
    train = config.train
    sharding.check_divides(_microbatch_name(config), train.batch_size // train.microbatches, "batch")
    if config.mesh.sequence_parallel:
        sharding.check_divides("With mesh.sequence_parallel, train.seq_len", train.seq_len, "seq")


def check_capacities(config: Config, model: Model) -> None:
    """`model` needs no weights."""
    layers = moe_layers(model)
    schedule = config.train.capacity_schedule or {}
    if schedule and not layers:
        raise UsageError("train.capacity_schedule is set, and the model is dense. Set it to null.")
    for step, capacity in schedule.items():
        name = f"train.capacity_schedule at {step}"
        if None in factors_by_layer(name, capacity, len(layers)) and layers[0].router_traits.experts_choose:
            raise UsageError(f"{name} is dropless, and router=expert_choice fills a capacity.")
    if (count := len(capacities(config))) > MAX_CAPACITIES:
        raise UsageError(
            f"train.capacity_schedule has {count} capacities. Each is compiled, so the limit is {MAX_CAPACITIES}."
        )


def check_model(config: Config, model: Model) -> None:
    """Under the mesh. `model` needs no weights."""
    check_batch(config)
    check_capacities(config, model)
    if name := interface.own_code(model):
        train = config.train
        logits, _ = interface.output_shapes(model, train.batch_size // train.microbatches, train.seq_len)
        if logits.shape[-1] != config.model.vocab_size:
            raise UsageError(
                f"{name} gives {logits.shape[-1]} logits, and model.vocab_size is {config.model.vocab_size}."
            )


def check_data(corpus: Corpus, config: Config) -> None:
    seq_len, vocab_size = config.train.seq_len, config.model.vocab_size or 0
    if corpus.vocab_size > vocab_size:
        raise UsageError(
            f"The data has token ids up to {corpus.vocab_size - 1:,}, beyond the model's vocabulary of {vocab_size:,}. "
            "Raise model.vocab_size, or for token files name their data.tokenizer and check data.token_dtype."
        )
    fewer = "lower train.seq_len"
    needs = [(source.key, "training", source.tokens, 1, fewer) for source in corpus.sources if config.data.mix]
    if not config.data.mix:
        needs.append(
            ("data.path", "training", len(corpus.train), config.train.batch_size, f"{fewer} or train.batch_size")
        )
    needs.append(("the data", "held-out", len(corpus.held_out.tokens), 1, f"raise data.val_fraction or {fewer}"))
    needs += [(f"data.val_sets.{name}", "held-out", len(own.tokens), 1, fewer) for name, own in corpus.val_sets.items()]
    for key, part, tokens, windows, fix in needs:
        if sampler.count_windows(tokens, seq_len) < windows:
            raise UsageError(
                f"Too little data: {key} gives {tokens:,} {part} tokens, and {windows * seq_len + 1:,} are needed. "
                f"Add text, or {fix}."
            )


def warnings_about(config: Config, model: Model) -> Iterator[str]:
    """Settings that will not do what they seem to."""
    steps, moe, optimizer = config.train.steps, config.model.moe, config.optimizer
    yield from models.warnings_about(config.model)
    for layer in moe_layers(model)[:1]:
        yield from filter(None, (warning_for(steps) for warning_for in layer.hooks("warning_for")))
        if config.mesh.tensor > 1 and not traits_of(layer.experts).splits:
            name = type(layer.experts).__name__
            yield f"{name} does not declare that it splits, so each device of mesh.tensor runs all of it."
    if late := [step for step in config.train.capacity_schedule or {} if step >= steps]:
        yield f"train.capacity_schedule changes after step {late[0]}, which train.steps={steps} does not pass."
    if moe and moe.capacity_factor != MoEConfig().capacity_factor and is_overruled(config):
        yield f"model.moe.capacity_factor={moe.capacity_factor} never applies: train.capacity_schedule begins at 0."
    if optimizer.schedule != "wsd" and optimizer.decay_fraction != OptimizerConfig().decay_fraction:
        yield f"optimizer.decay_fraction is for optimizer.schedule=wsd, and the schedule is {optimizer.schedule}."
