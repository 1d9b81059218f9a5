"""The mistakes in a config, and what it should be warned of, found before its first step."""

from collections.abc import Iterator

from moe import sharding
from moe.config import models
from moe.config.capacity import capacities, is_overruled
from moe.config.schema import Config, LoRAConfig, MoEConfig
from moe.errors import UsageError
from moe.layers.experts.networks import traits_of
from moe.layers.finding import moe_layers
from moe.layers.moe import MoE
from moe.model import interface
from moe.model.interface import Model
from moe.routing.capacity import factors_by_layer
from moe.training.schedule import check_rates

MAX_CAPACITIES = 64  # In one run, since each is compiled.


def check_keys(config: Config) -> None:
    """Refuses keys that contradict each other."""
    if config.model.lora.rank and not config.init_from:
        raise UsageError("model.lora.rank freezes the weights, so it needs init_from to say which.")
    if not config.model.lora.rank and config.model.lora != LoRAConfig():
        raise UsageError("model.lora has settings, and no model.lora.rank to switch it on.")
    if (window := config.train.profile_steps) and not window[0] <= window[1] <= config.train.steps:
        raise UsageError(f"train.profile_steps must be [first, last] within train.steps, got {list(window)}.")
    check_rates(config)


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


def _check_batch(config: Config) -> None:
    check_microbatches(config)
    train = config.train
    sharding.check_divides(_microbatch_name(config), train.batch_size // train.microbatches, "batch")
    if config.mesh.sequence_parallel:
        sharding.check_divides("With mesh.sequence_parallel, train.seq_len", train.seq_len, "seq")


def check_capacities(config: Config, model: Model) -> None:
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
    """Refuses sizes and capacities that do not suit the current mesh or the model, which needs no weights."""
    _check_batch(config)
    check_capacities(config, model)
    if name := interface.own_code(model):
        train = config.train
        logits, _ = interface.output_shapes(model, train.batch_size // train.microbatches, train.seq_len)
        if logits.shape[-1] != config.model.vocab_size:
            raise UsageError(
                f"{name} gives {logits.shape[-1]} logits, and model.vocab_size is {config.model.vocab_size}."
            )


def _about_layer(config: Config, layer: MoE) -> Iterator[str]:
    yield from filter(None, (warning_for(config.train.steps) for warning_for in layer.hooks("warning_for")))
    if config.mesh.tensor > 1 and not traits_of(layer.experts).splits:
        name = type(layer.experts).__name__
        yield f"{name} does not declare that it splits, so each device of mesh.tensor runs all of it."


def warnings_about(config: Config, model: Model) -> Iterator[str]:
    """Yields a warning for each setting that will not do what it seems to."""
    steps, moe = config.train.steps, config.model.moe
    yield from models.warnings_about(config.model)
    yield from dict.fromkeys(warning for layer in moe_layers(model) for warning in _about_layer(config, layer))
    if late := [step for step in config.train.capacity_schedule or {} if step >= steps]:
        yield f"train.capacity_schedule changes after step {late[0]}, which train.steps={steps} does not pass."
    if moe and moe.capacity_factor != MoEConfig().capacity_factor and is_overruled(config):
        yield f"model.moe.capacity_factor={moe.capacity_factor} never applies: train.capacity_schedule begins at 0."
